"""An all-reduce's time over links that nobody measured, from the catalogue's figures."""

import math
from dataclasses import dataclass

from scaling.analysis.prediction.algorithms import BASE_S, USUAL_NODE, Estimate, Shape, routes
from scaling.analysis.prediction.question import WhatIf
from scaling.errors import UsageError
from scaling.hardware import catalogue
from scaling.hardware.catalogue import GpuSpec, LinkSpec
from scaling.records.bandwidth import BUS_FACTORS
from scaling.records.units import format_bandwidth

# A working machine reaches between these shares of the figure. They are rules of thumb.
_BEST, _WORST = 1.3, {"nvlink": 0.7, "pcie": 1 / 3}
_EMULATED = 1.1  # an emulated link keeps its rate to within a tenth
_NETWORK_OF = {"pcie3": "edr", "pcie4": "hdr"}  # the fastest port that the slot can feed


@dataclass(frozen=True)
class Published:
    gpu: GpuSpec
    inside: str  # nvlink or pcie
    network: LinkSpec
    nics: int
    split: bool  # ranks that one node could hold are put on two, so that they use the network
    stretch: float | None  # of emulated links, which are that much slower and have no latency

    @property
    def warnings(self) -> list[str]:
        return []

    def nodes_for(self, ranks: int, ranks_per_node: int | None = None) -> int:
        usual = min(USUAL_NODE, math.ceil(ranks / 2)) if self.split else USUAL_NODE
        return math.ceil(ranks / (ranks_per_node or usual))

    def fabric(self, nodes: int) -> str:
        if nodes == 1:
            return self.inside
        passed_over = self.inside == "pcie" and self.gpu.nvlink_busbw_bytes_per_s
        return "pcie + infiniband" if passed_over else "infiniband"

    def time_s(self, size_bytes: int, ranks: int, nodes: int) -> Estimate:
        inside = self._inside()[1] if ranks > nodes else math.inf
        between = self._between(ranks, nodes) if nodes > 1 else math.inf
        busbw = min(inside, between)
        if self.stretch:
            slow_s = self.stretch * size_bytes * BUS_FACTORS["all_reduce"](ranks) / busbw
            return Estimate(slow_s, slow_s / _EMULATED, slow_s * _EMULATED)
        time_s = min(
            route.time_s(BASE_S + route.hops_s, size_bytes * route.load / busbw)
            for route in routes("all_reduce", Shape(ranks, nodes), "nccl")
        )
        return Estimate(time_s, time_s / _BEST, time_s / _WORST[self.inside])

    def rests_on(self) -> list[str]:
        return [
            f"the catalogue's links for the {self.gpu.name}: `scaling.allreduce` measures yours"
        ]

    def assumed(self, ranks: int, nodes: int) -> list[str]:
        name, busbw = self._inside()
        found = [f"{name} inside a node, at {format_bandwidth(busbw)} of bus bandwidth"]
        if nodes > 1:
            rate = format_bandwidth(self._between(ranks, nodes))
            ports = f"{self._ports(ranks, nodes)} x {self.network.name}"
            found.append(f"{ports} a node, at {rate} with no congestion")
        return found

    def _inside(self) -> tuple[str, float]:
        if self.inside == "nvlink" and self.gpu.nvlink_busbw_bytes_per_s:
            return "NVLink", self.gpu.nvlink_busbw_bytes_per_s
        if not self.gpu.pcie:
            raise UsageError(f"the catalogue has no PCIe figure for the {self.gpu.name}")
        pcie = catalogue.link(self.gpu.pcie)
        return pcie.name, pcie.busbw_bytes_per_s

    def _ports(self, ranks: int, nodes: int) -> int:
        """A GPU fills one port, so a node that is partly used leaves the others idle."""
        return self.nics if self.stretch else min(self.nics, math.ceil(ranks / nodes))

    def _between(self, ranks: int, nodes: int) -> float:
        return self.network.busbw_bytes_per_s * self._ports(ranks, nodes)


def published(gpu: GpuSpec, asked: WhatIf, stretch: float | None = None) -> Published:
    """By default a board with NVLink has a port for each GPU, and a box of cards has one."""
    board = bool(gpu.nvlink_busbw_bytes_per_s)
    if asked.fabric == "nvlink" and not board:
        raise UsageError(
            f"the catalogue has no NVLink for a node of the {gpu.name}: use --fabric pcie, or "
            "add a curve from `scaling.allreduce`"
        )
    return Published(
        gpu,
        inside="nvlink" if board and asked.fabric != "pcie" else "pcie",
        network=catalogue.link(asked.network or _NETWORK_OF.get(gpu.pcie or "", "ndr")),
        nics=asked.nics or (USUAL_NODE if board else 1),
        split=asked.fabric == "infiniband",
        stretch=stretch,
    )
