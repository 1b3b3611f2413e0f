"""A collective's time at any scale: the nearest measured curve, moved by what an algorithm adds.

The algorithms give only the change from one scale to another, so the bends of the measured curve,
which no single line follows, are kept.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from scaling.analysis.prediction.algorithms import BASE_S, RINGS, Route, Shape, load, routes
from scaling.analysis.prediction.measured import Curve, families
from scaling.errors import UsageError
from scaling.records.bandwidth import bandwidths
from scaling.records.base import Record
from scaling.records.prediction import Prediction
from scaling.records.runs import Collective, Point

_USUAL_NODE = 8


class Estimate(NamedTuple):
    time_s: float
    low_s: float
    high_s: float


@dataclass(frozen=True)
class Model:
    curves: list[Curve]
    warnings: list[str]

    @property
    def run(self) -> Collective:
        return self.curves[-1].runs[0]

    def nodes_for(self, ranks: int, ranks_per_node: int | None = None) -> int:
        across = [each.shape for each in self.curves if each.shape.nodes > 1]
        if not ranks_per_node and across:
            ranks_per_node = across[-1].per_node
        elif not ranks_per_node:
            usual = ranks if self.run.backend == "gloo" else _USUAL_NODE
            ranks_per_node = max(usual, self.curves[-1].shape.ranks)
        return math.ceil(ranks / ranks_per_node)

    def _like(self, nodes: int) -> list[Curve]:
        like = [each for each in self.curves if (each.shape.nodes > 1) == (nodes > 1)]
        if not like:
            where = "two nodes or more" if nodes > 1 else "one node"
            raise UsageError(f"add a measurement of {self.run.op} on {where}")
        return like

    def fabric(self, nodes: int) -> str | None:
        return self._like(nodes)[-1].runs[0].fabric

    def time_s(self, size_bytes: float, ranks: int, nodes: int | None = None) -> Estimate:
        if ranks == 1:
            return Estimate(0, 0, 0)
        shape = Shape(ranks, nodes or self.nodes_for(ranks))
        curve = min(self._like(shape.nodes), key=lambda c: abs(math.log(ranks / c.shape.ranks)))
        op = self.run.op or ""
        per_byte = curve.times_s[-1] / curve.sizes[-1] / load(op, curve.shape)
        ways: list[Route] = list(routes(op, curve.shape, self.run.backend))
        floor = median(curve.times_s[:3]) if curve.sizes[0] < 1 << 16 else 0
        scale = floor / (BASE_S + min(way.hops_s for way in ways)) or 1

        def ideal(at: Shape) -> float:
            return min(
                way.time_s(scale * (BASE_S + way.hops_s), size_bytes * way.load * per_byte)
                for way in routes(op, at, self.run.backend)
            )

        beyond = size_bytes / curve.sizes[-1]
        time_s = curve.within(size_bytes) * max(1, beyond) * ideal(shape) / ideal(curve.shape)
        spread = 1.1 ** (1 + abs(math.log2(ranks / curve.shape.ranks)))
        return Estimate(time_s, time_s / spread, time_s * spread)

    def rests_on(self) -> list[str]:
        return [curve.described() for curve in self.curves]

    def assumed(self, ranks: int, nodes: int) -> list[str]:
        how = "a ring or a tree" if self.run.op in RINGS else "direct sends"
        return [f"{how}, over links like those measured"]


def fit_each(records: Iterable[Record], op: str | None = None) -> list[Model]:
    found, warnings = families(records, op)
    return [Model(curves, warnings) for curves in found]


def fit(records: Iterable[Record], op: str = "all_reduce") -> Model:
    models = fit_each(records, op)
    if len(models) != 1:
        raise UsageError(f"give one {op} curve's runs: scaling.collectives op={op} measures one")
    return models[0]


def predict(
    records: Iterable[Record], ranks: Sequence[int], ranks_per_node: int | None = None
) -> list[Collective]:
    return [
        _record(model, Shape(count, model.nodes_for(count, ranks_per_node)))
        for model in fit_each(records)
        for count in ranks
        if count > 1
    ]


def _record(model: Model, shape: Shape) -> Collective:
    run, points = model.run, []
    for size in model.curves[-1].sizes:
        time_s, low_s, high_s = model.time_s(size, *shape)
        algbw, busbw = bandwidths(run.op or "", shape.ranks, size, time_s)
        points.append(
            Point(
                size_bytes=size,
                time_s=time_s,
                time_range_s=(low_s, high_s),
                algbw_bytes_per_s=algbw,
                busbw_bytes_per_s=busbw,
            )
        )
    return Collective(
        origin="predicted",
        op=run.op,
        workload=run.workload,
        world_size=shape.ranks,
        nodes=shape.nodes,
        fabric=model.fabric(shape.nodes),
        points=points,
        warnings=model.warnings,
        prediction=Prediction(rests_on=model.rests_on(), assumed=model.assumed(*shape)),
    )
