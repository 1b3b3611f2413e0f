"""What a set of CPU cores has, as Linux shows it. Elsewhere nothing is known."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from scaling.hardware.sysfs import text
from scaling.records.units import parse_size

CPUS = Path("/sys/devices/system/cpu")

# The flags of x86 and Arm for multiplying in a precision. Without one, torch emulates it slowly.
_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "int8": {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"},
}


def precisions(cpuinfo: Path = Path("/proc/cpuinfo")) -> set[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)", text(cpuinfo), re.MULTILINE)
    flags = set(line[1].split()) if line else set()
    return {"fp32"} | {precision for precision, needed in _FLAGS.items() if needed & flags}


def physical(cores: Sequence[int], root: Path = CPUS) -> list[int]:
    """One hardware thread of each core: its siblings share its arithmetic units."""
    siblings = {text(root / f"cpu{n}/topology/thread_siblings_list") or n: n for n in cores[::-1]}
    return sorted(siblings.values())


def cache_bytes(cores: Sequence[int], root: Path = CPUS) -> dict[str, int]:
    """By level, all the data that these cores' caches hold. A shared one counts once."""
    caches = {
        (text(cache / "level"), text(cache / "shared_cpu_list")): text(cache / "size")
        for core in cores
        for cache in root.glob(f"cpu{core}/cache/index*")
        if text(cache / "type") != "Instruction"
    }
    totals: Counter[str] = Counter()
    for (level, _), size in sorted(caches.items()):
        if size.rstrip("0K"):  # a virtual machine may give none, or 0K
            totals[f"L{level}"] += parse_size(size)
    return dict(totals)


def others_seconds(cores: Sequence[int]) -> float:
    """A clock of the time that these cores have spent on other processes than this one."""
    times = psutil.cpu_times(percpu=True)
    busy = sum(times[n].user + times[n].nice + times[n].system for n in cores if n < len(times))
    return busy - sum(os.times()[:4])


def free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Past a container's limit a process is killed, with no error to catch."""
    free, limit = psutil.virtual_memory().available, text(cgroup / "memory.max")
    if not limit.isdigit():
        return free
    held = re.search(r"^anon (\d+)", text(cgroup / "memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(held[1] if held else 0))
