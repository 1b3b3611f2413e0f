"""Published figures for GPUs and links, from the YAML files beside this one."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from scaling.errors import UsageError

GIGA = 1e9
TERA = 1e12
_GIB = 2**30


@dataclass(frozen=True)
class GpuSpec:
    key: str
    name: str
    names: str
    tflops: dict[str, float]
    memory_bytes_per_s: float
    capacity_bytes: int
    mig_profiles: dict[str, int]  # each one's memory in bytes, smallest first
    sm_count: int
    pcie: str | None
    nvlink_bytes_per_s: float | None
    nvlink_busbw_bytes_per_s: float | None
    nvls_busbw_bytes_per_s: float | None
    nvlinks: int | None
    mesh: int | None
    least_network_gbps: float | None
    multi_node_nvlink: bool
    sources: dict[str, str]

    def peak_flops_per_s(self, precision: str) -> float | None:
        """The dense peak of the whole card, or None if it has no hardware for `precision`."""
        return self.tflops[precision] * TERA if precision in self.tflops else None


@dataclass(frozen=True)
class LinkSpec:
    key: str
    name: str
    kind: Literal["pcie", "infiniband"]
    rate_bytes_per_s: float
    busbw_bytes_per_s: float
    sources: dict[str, str]


def find_gpu(device_name: str) -> GpuSpec | None:
    """The card that CUDA or NVML calls `device_name`. A MIG slice gives its whole card."""
    # Only the whole name may match: an L4 is no L40S, and an A10G or an A10-4Q no A10.
    card = re.sub(r"^(NVIDIA|Tesla|AMD) | MIG .*", "", device_name.strip())
    return next((spec for spec in gpus().values() if re.fullmatch(spec.names, card, re.I)), None)


def recognise(device: str) -> GpuSpec | None:
    """The card that a workload names: as CUDA does, or by the catalogue's own name or key."""
    name = device.removeprefix("emulated ").lower()
    own = (spec for spec in gpus().values() if name in (spec.key, spec.name.lower()))
    return find_gpu(device) or next(own, None)


def gpu(key: str) -> GpuSpec:
    if key.lower() not in gpus():
        raise UsageError(f"the catalogue has no GPU '{key}': choose from {', '.join(gpus())}")
    return gpus()[key.lower()]


def link(key: str) -> LinkSpec:
    if key.lower() not in links():
        raise UsageError(f"the catalogue has no link '{key}': choose from {', '.join(links())}")
    return links()[key.lower()]


@cache
def gpus() -> dict[str, GpuSpec]:
    return {
        key: GpuSpec(
            key=key,
            name=row["name"],
            names=row["names"],
            tflops=row["tflops"],
            memory_bytes_per_s=row["memory"] * GIGA,
            capacity_bytes=row["capacity"] * _GIB,
            mig_profiles={name: int(name[3:-2]) * _GIB for name in row.get("mig", [])},
            sm_count=row["sm_count"],
            pcie=row.get("pcie"),
            nvlink_bytes_per_s=row["nvlink"] * GIGA if "nvlink" in row else None,
            nvlink_busbw_bytes_per_s=row["nvlink_busbw"] * GIGA if "nvlink_busbw" in row else None,
            nvls_busbw_bytes_per_s=row["nvls_busbw"] * GIGA if "nvls_busbw" in row else None,
            nvlinks=row.get("nvlinks"),
            mesh=row.get("mesh"),
            least_network_gbps=row.get("least_network"),
            multi_node_nvlink=row.get("multi_node_nvlink", False),
            sources=row["sources"],
        )
        for key, row in _rows("gpus").items()
    }


@cache
def links() -> dict[str, LinkSpec]:
    return {
        key: LinkSpec(
            key=key,
            name=row["name"],
            kind=row["kind"],
            rate_bytes_per_s=row["rate"] * GIGA,
            busbw_bytes_per_s=row["busbw"] * GIGA,
            sources=row["sources"],
        )
        for key, row in _rows("links").items()
    }


def _rows(table: str) -> dict[str, dict[str, Any]]:
    """The file's rows, with `sources` turned into each figure's citation."""
    data = yaml.safe_load(Path(__file__).with_name(f"{table}.yaml").read_bytes())
    for row in data[table].values():
        row["sources"] = {
            figure: data["sources"][source]
            for source, figures in row["sources"].items()
            for figure in figures
        }
    return data[table]
