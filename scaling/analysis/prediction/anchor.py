"""One measured curve, and its times moved to another number of ranks and nodes.

The algorithms give only the change from one scale to another. So the bends of the measured curve,
which no line of latency and bandwidth follows, are kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from scaling.analysis.prediction.algorithms import BASE_S, Estimate, Route, Shape, routes, sharing
from scaling.analysis.prediction.measured import Curve

# What no measurement at a small scale shows, for each doubling away from it. Congestion and
# stragglers only ever add time, so the range is wider above.
_DOUBT = 1.08
_FASTER, _SLOWER = 1.03, 1.05
_UNSEEN_DRIFT = 0.15  # the power of the ranks by which bandwidth may fall, where one curve is all


@dataclass(frozen=True)
class Anchor:
    curve: Curve
    base_s: float = BASE_S
    hop_scale: float = 1  # of NCCL's own figures
    drift: float | None = None  # a byte's time grows with this power of the ranks
    drift_holds: bool = False
    crowding: float | None = None  # and with this power of the ranks in a node

    @property
    def shape(self) -> Shape:
        return self.curve.shape

    def routes(self, shape: Shape) -> list[Route]:
        return list(routes(self.curve.op, shape, self.curve.runs[0].backend))

    def latency_s(self, route: Route) -> float:
        return self.base_s + self.hop_scale * route.hops_s

    @cached_property
    def s_per_byte(self) -> float:
        """Of the slowest link: what makes the fastest route take as long as the largest sizes."""
        largest = [
            max(
                # Something is left for the wire, even where a sweep ends before bandwidth shows.
                max(route.wire_s(self.latency_s(route), time_s), time_s / 100) / (size * route.load)
                for route in self.routes(self.shape)
            )
            for size, time_s in zip(self.curve.sizes, self.curve.times_s, strict=True)
            if size >= self.curve.sizes[-1] / 4.5
        ]
        return median(largest)

    def ideal_s(self, size: float, shape: Shape, slowed: float = 1) -> float:
        return min(
            route.time_s(self.latency_s(route), size * route.load * self.s_per_byte * slowed)
            for route in self.routes(shape)
        )

    def measured_s(self, size: float) -> float:
        """Beyond the measured sizes the curve goes on as the fastest route does."""
        beyond = self.ideal_s(size, self.shape) / self.ideal_s(self._nearest(size), self.shape)
        return self.curve.within(size) * beyond

    def _nearest(self, size: float) -> float:
        return min(max(size, self.curve.sizes[0]), self.curve.sizes[-1])

    def moved_s(self, size: float, shape: Shape, slowed: float) -> float:
        measured_s, here_s = self.measured_s(size), self.ideal_s(size, self.shape)
        there_s = self.ideal_s(size, shape, slowed)
        if there_s < here_s:
            return measured_s * there_s / here_s
        # A small message is not pipelined, so over a network every hop repeats whatever it takes
        # beyond the ideal. A large one pays that once.
        repeated = self.ideal_s(0, self.shape) / here_s if shape.nodes > 1 else 0
        return measured_s + (there_s - here_s) * (measured_s / here_s) ** repeated

    def estimate(self, size: float, shape: Shape) -> Estimate:
        least, likely, most = self._slowed(shape)
        time_s = self.moved_s(size, shape, likely)
        away = self.shape.doublings_to(shape)
        # A bend that comes from a switch of algorithm may lie elsewhere at another scale.
        unbent_s = time_s * (self.ideal_s(size, shape, likely) / time_s) ** min(1, away / 4)
        low_s = min(self.moved_s(size, shape, least), unbent_s)
        high_s = max(self.moved_s(size, shape, most), unbent_s)
        if shape.nodes == 1 and self.curve.runs[0].backend != "gloo":
            # More GPUs bring more links, or a switch that reduces: the time may not move at all.
            low_s, high_s = min(low_s, self.measured_s(size)), max(high_s, self.measured_s(size))
        doubt = _DOUBT * _SLOWER ** abs(math.log2(max(size, 1) / self._nearest(size)))
        if self.drift is None:  # one curve does not show how much of its latency is hops
            latency_s = self.ideal_s(0, shape)
            grown = abs(math.log(latency_s / self.ideal_s(0, self.shape)))
            doubt *= math.exp(grown / 4 * min(1, latency_s / time_s))
        return Estimate(time_s, low_s / doubt / _FASTER**away, high_s * doubt * _SLOWER**away)

    def _slowed(self, shape: Shape) -> tuple[float, float, float]:
        """How many times longer a byte takes there than here: at least, likely and at most."""
        across = self.shape.nodes > 1
        growth = max(
            1, shape.nodes / self.shape.nodes if across else shape.ranks / self.shape.ranks
        )
        drift = _UNSEEN_DRIFT if self.drift is None else self.drift
        fuller = shape.per_node / self.shape.per_node if across else 1
        own, shared = sharing(self.curve.op)
        likely = shared if self.crowding is None else self.crowding
        leeway = 1 if self.crowding is None else 0.5
        ends = fuller ** max(own, likely - leeway), fuller ** min(shared, likely + leeway)
        # Halfway between a loss of bandwidth that stops here and one that goes on.
        lost = growth ** (drift / 2) if self.drift_holds else 1
        return min(ends), fuller**likely * lost, max(ends) * growth**drift


def anchor(curve: Curve, others: Sequence[Curve]) -> Anchor:
    """`others` are the curves on the same kind of links, from which the trends are taken."""
    others = sorted(others, key=lambda other: curve.shape.doublings_to(other.shape))
    alike = [each for each in others if each.shape.nodes == 1 or _as_full(each, curve)]
    own = _with_latency(curve, alike or others)

    def slower(other: Curve) -> float:
        return math.log(own.s_per_byte / _with_latency(other, [curve]).s_per_byte)

    drift, holds, crowding = None, False, None
    if alike:
        drift = max(0, slower(alike[0]) / math.log(curve.shape.ranks / alike[0].shape.ranks))
        # On two nodes NCCL's tree sends each byte once where a ring sends it twice. So bandwidth
        # falls after two nodes even on a perfect network.
        holds = curve.runs[0].backend == "gloo" or 2 not in (
            curve.shape.nodes,
            alike[0].shape.nodes,
        )
    if unlike := [each for each in others if each.shape.nodes > 1 and not _as_full(each, curve)]:
        power = slower(unlike[0]) / math.log(curve.shape.per_node / unlike[0].shape.per_node)
        least, most = sharing(curve.op)
        crowding = min(max(power, least), most)
    return replace(own, drift=drift and min(drift, 1), drift_holds=holds, crowding=crowding)


def _as_full(one: Curve, other: Curve) -> bool:
    return one.shape.per_node == other.shape.per_node


def _with_latency(curve: Curve, others: Sequence[Curve]) -> Anchor:
    """A second curve tells a call's own cost from that of its hops."""
    plain = Anchor(curve)
    if curve.latency_s is None:
        return plain
    hops_s = min(route.hops_s for route in plain.routes(curve.shape))
    scale = curve.latency_s / (BASE_S + hops_s)
    for other in others:
        other_hops_s = min(route.hops_s for route in plain.routes(other.shape))
        # Between scales that are close, noise would set the slope.
        if other.latency_s and not 0.8 < other_hops_s / hops_s < 1.25:
            slope = (curve.latency_s - other.latency_s) / (hops_s - other_hops_s)
            scale = min(max(slope, scale / 4), curve.latency_s / hops_s)
            break
    return Anchor(curve, max(0, curve.latency_s - scale * hops_s), scale)
