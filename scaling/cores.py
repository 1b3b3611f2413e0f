"""The cores that this process may use."""

import os
import socket
from contextlib import suppress
from pathlib import Path


def allowed_cores() -> list[int]:
    """Hardware threads of one physical core are neighbours in the list, so shares keep them."""
    if not hasattr(os, "sched_getaffinity"):  # macOS
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))


def cpu_quota() -> float | None:
    """A container's CPU limit in cores, which the list of allowed cores does not show."""
    with suppress(OSError, ValueError):  # no cgroup v2, or "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return None


def usable_cores() -> int:
    cores = len(allowed_cores())
    return max(1, int(min(cores, cpu_quota() or cores)))


def machine_id() -> str:
    """The same for hosts that share a kernel, and so its cores, as containers do."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _first_sibling(core: int) -> int:
    with suppress(OSError):
        text = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(text.replace("-", ",").split(",")[0])
    return core
