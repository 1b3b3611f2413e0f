"""What a process on this node is given beside the hardware: limits, and NCCL's settings."""

import os
import platform
import re
import resource
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from scaling.hardware.sysfs import text
from scaling.records.machine import UNLIMITED, System
from scaling.records.secrets import looks_secret, withheld

_SHM = Path("/dev/shm")


def survey(root: Path, gpu_addresses: Iterable[str | None]) -> System:
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    flags = re.search(r"^flags\s*:(.*)", text(root.parent / "proc/cpuinfo"), re.MULTILINE)
    return System(
        kernel=platform.release(),
        memlock_bytes=UNLIMITED if memlock == resource.RLIM_INFINITY else memlock,
        shm_bytes=shutil.disk_usage(_SHM).total if _SHM.is_dir() else None,
        iommu=_iommu([root / "bus/pci/devices" / each for each in gpu_addresses if each]),
        virtual="hypervisor" in flags[1].split() if flags else None,  # only x86 says
        nccl_settings=nccl_settings(root.parent / "etc/nccl.conf", os.environ),
    )


def nccl_settings(site_file: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """As NCCL reads them: the first value wins, in the environment, the user's file, the site's."""
    own_file = variables.get("NCCL_CONF_FILE") or f"{variables.get('HOME', '')}/.nccl.conf"
    written = f"{text(Path(own_file))}\n{text(site_file)}"
    settings = dict(re.findall(r"^(\w+)=(.*)", written, re.MULTILINE)[::-1]) | dict(variables)
    return {
        name: withheld(value)
        for name, value in sorted(settings.items())
        if name.startswith("NCCL_") and not looks_secret(name)
    }


def _iommu(gpus: list[Path]) -> Literal["off", "passthrough", "translating"] | None:
    if not gpus or not all(os.access(each, os.X_OK) for each in gpus):
        return None
    if not any((each / "iommu_group").exists() for each in gpus):
        return "off"
    kinds = {text(each / "iommu_group/type") for each in gpus}
    if any(kind.startswith("DMA") for kind in kinds):
        return "translating"
    return "passthrough" if kinds == {"identity"} else None
