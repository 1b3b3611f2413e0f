"""How a collective's bytes and hops grow with ranks and nodes, by ring and by tree.

The figures are those that NCCL chooses an algorithm with (src/graph/tuning.cc, 2.30). They give
only proportions: the measured curves set the scale.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from scaling.records.bandwidth import BUS_FACTORS

RINGS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
BASE_S = 6.6e-6
_TREE_SHARE = 0.92  # of a ring's bandwidth


class Shape(NamedTuple):
    ranks: int
    nodes: int

    @property
    def per_node(self) -> int:
        return math.ceil(self.ranks / self.nodes)


class _Protocol(NamedTuple):
    share: float  # of the links' bandwidth
    ring_hop_s: tuple[float, float]  # inside a node, and between nodes
    tree_hop_s: tuple[float, float] | None


_NCCL = (
    _Protocol(0.5, (0.6e-6, 2.7e-6), (0.6e-6, 5e-6)),  # LL
    _Protocol(0.92, (1.9e-6, 4e-6), (1.25e-6, 8.5e-6)),  # LL128
    _Protocol(1, (3.4e-6, 14e-6), (4e-6, 14e-6)),  # Simple
)
# Gloo's all-reduce has no tree, and each hop is a socket, which costs about as much as a call.
_GLOO = (_Protocol(1, (BASE_S, BASE_S), None),)


class Route(NamedTuple):
    """One way to run a collective."""

    name: str
    hops_s: float
    load: float  # bytes through the slowest link, for each byte of the message

    def time_s(self, latency_s: float, wire_s: float) -> float:
        """A tree is a pipeline that has to fill. With the best chunk size, that adds twice the
        geometric mean of the two times (Sanders, Speck and Traeff's two-tree bound)."""
        filling_s = 2 * math.sqrt(latency_s * wire_s) if self.name == "tree" else 0
        return latency_s + wire_s + filling_s


def load(op: str, shape: Shape) -> float:
    """Bytes that one rank's slowest link carries, for each byte of the message."""
    if op in RINGS or op == "sendrecv" or shape.nodes == 1:
        return BUS_FACTORS[op](shape.ranks)
    return 1 - 1 / shape.nodes  # what goes to the same node needs no network


def routes(op: str, shape: Shape, backend: str | None) -> Iterator[Route]:
    ranks, nodes = shape
    for protocol in _GLOO if backend == "gloo" else _NCCL:
        inside_s, between_s = protocol.ring_hop_s
        carried = load(op, shape) / protocol.share
        if op not in RINGS:
            peers = 1 if op == "sendrecv" else ranks - 1
            yield Route("direct", peers * inside_s + (nodes > 1) * between_s, carried)
            continue
        laps = 2 if op == "all_reduce" else 1
        yield Route("ring", laps * ((ranks - nodes) * inside_s + (nodes - 1) * between_s), carried)
        if op == "all_reduce" and protocol.tree_hop_s and nodes > 1:
            inside_s, between_s = protocol.tree_hop_s
            up_s = (shape.per_node - 1) * inside_s + math.ceil(math.log2(nodes)) * between_s
            yield Route("tree", 2 * up_s, 2 / (_TREE_SHARE * protocol.share))
