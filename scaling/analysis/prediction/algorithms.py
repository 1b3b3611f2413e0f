"""How a collective's bytes and hops grow with ranks and nodes, by ring and by tree.

The figures are those that NCCL chooses an algorithm with (src/graph/tuning.cc, 2.30). They give
only proportions: the measured curves set the scale.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from scaling.records.bandwidth import BUS_FACTORS

_RINGS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
BASE_S = 6.6e-6
USUAL_NODE = 8  # GPUs, where no measurement shows how many a node holds
_TREE = "a tree"
_TREE_SHARE = 0.92  # of a ring's bandwidth


class Estimate(NamedTuple):
    time_s: float
    low_s: float
    high_s: float


class Shape(NamedTuple):
    ranks: int
    nodes: int

    @property
    def per_node(self) -> int:
        return math.ceil(self.ranks / self.nodes)

    def doublings_to(self, other: "Shape") -> float:
        ratios = other.nodes / self.nodes, other.ranks * self.nodes / (self.ranks * other.nodes)
        return sum(abs(math.log2(ratio)) for ratio in ratios)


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
        """A tree is a pipeline that has to fill. In k chunks it takes about (1 + k / depth) times
        the latency plus (1 + depth / k) times the wire time, and the best k gives this."""
        if self.name == _TREE:
            return (math.sqrt(latency_s) + math.sqrt(wire_s)) ** 2
        return latency_s + wire_s

    def wire_s(self, latency_s: float, time_s: float) -> float:
        """The inverse of time_s."""
        if self.name == _TREE:
            return max(0, math.sqrt(time_s) - math.sqrt(latency_s)) ** 2
        return max(0, time_s - latency_s)


def _load(op: str, shape: Shape) -> float:
    """Bytes that one rank's slowest link carries, for each byte of the message."""
    if op in _RINGS or op == "sendrecv" or shape.nodes == 1:
        return BUS_FACTORS[op](shape.ranks)
    return 1 - 1 / shape.nodes  # what goes to the same node needs no network


def routes(op: str, shape: Shape, backend: str | None) -> Iterator[Route]:
    ranks, nodes = shape
    if (backend, op) == ("gloo", "broadcast"):
        # A binomial tree: the root sends the whole message once for each doubling.
        copies = math.ceil(math.log2(nodes if nodes > 1 else ranks))
        yield Route("a binomial tree", math.ceil(math.log2(ranks)) * BASE_S, copies)
        return
    for protocol in _GLOO if backend == "gloo" else _NCCL:
        inside_s, between_s = protocol.ring_hop_s
        carried = _load(op, shape) / protocol.share
        if op not in _RINGS:
            peers = 1 if op == "sendrecv" else ranks - 1
            yield Route("direct sends", peers * inside_s + (nodes > 1) * between_s, carried)
            continue
        laps = 2 if op == "all_reduce" else 1
        lap_s = (ranks - nodes) * inside_s + (nodes - 1) * between_s
        yield Route("a ring", laps * lap_s, carried)
        if op == "all_reduce" and protocol.tree_hop_s and nodes > 1:
            inside_s, between_s = protocol.tree_hop_s
            up_s = (shape.per_node - 1) * inside_s + math.ceil(math.log2(nodes)) * between_s
            yield Route(_TREE, 2 * up_s, 2 / (_TREE_SHARE * protocol.share))


def sharing(op: str) -> tuple[float, float]:
    """The power of the ranks in a node that a network's time grows with: where each rank brings
    a port, and where they share the node's. Rings spread over ports; all_to_all has every rank
    send its own bytes; the rest go through one rank."""
    return (-1, 0) if op in _RINGS else (0, 1) if op == "all_to_all" else (0, 0)
