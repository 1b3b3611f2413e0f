"""Size sweeps: repeats joined into curves, and the three numbers that sum one up."""

import math
from array import array
from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter
from statistics import fmean, median

from scaling.records.base import Record
from scaling.records.intervals import relative_half_width
from scaling.records.runs import Collective, Point

_SMALL_BYTES = 1024
PLACES = {True: "in place", False: "out of place", None: None}
_curve_of = attrgetter("group", "in_place", "dtype", "reduction", "root")


@dataclass(frozen=True)
class Summary:
    """There is no mean over sizes: it would mix latency with bandwidth."""

    latency_s: float | None = None
    peak_busbw_bytes_per_s: float | None = None
    peak_size_bytes: int | None = None
    half_size_bytes: int | None = None


def summarise(points: Sequence[Point]) -> Summary:
    small = [each.time_s for each in points if each.time_s and 0 < each.size_bytes <= _SMALL_BYTES]
    latency = median(small) if small else None
    curve = sorted(
        (each.size_bytes, each.busbw_bytes_per_s) for each in points if each.busbw_bytes_per_s
    )
    if not curve:
        return Summary(latency)
    size, peak = max(curve, key=lambda each: each[1])
    half = next(size for size, busbw in curve if busbw >= peak / 2)
    # A sweep that begins above half of its peak does not show where that is reached.
    return Summary(latency, peak, size, half if half > curve[0][0] else None)


def scatter(points: Sequence[Point]) -> float:
    """The noise of a sweep, as a share: how far times lie from the line between neighbours."""
    misses = []
    for own in series(points).values():
        times = {each.size_bytes: each.time_s for each in own if each.size_bytes and each.time_s}
        logs = sorted((math.log(size), math.log(time_s)) for size, time_s in times.items())
        for (x0, y0), (x, y), (x1, y1) in zip(logs, logs[1:], logs[2:], strict=False):
            misses.append(abs(y - y0 - (y1 - y0) * (x - x0) / (x1 - x0)))
    # For normal noise the median miss is 0.83 standard deviations. A short sweep shows only bend.
    return median(misses) / 0.83 if len(misses) >= 8 else 0


def series(points: Sequence[Point]) -> dict[str, list[Point]]:
    """The curves in one run, named by what tells them apart: groups, for one, are not averaged."""
    curves = list(map(_curve_of, points))
    names = {
        (group, in_place, dtype, reduction, root): (
            group,
            PLACES[in_place],
            dtype,
            reduction,
            None if root is None else f"root {root}",
        )
        for group, in_place, dtype, reduction, root in set(curves)
    }
    differs = [len(set(values)) > 1 for values in zip(*names.values(), strict=True)]
    told = {curve: ", ".join(filter(None, compress(own, differs))) for curve, own in names.items()}
    found: dict[str, list[Point]] = {}
    for point, curve in zip(points, curves, strict=True):
        found.setdefault(told[curve], []).append(point)
    return found


@dataclass(frozen=True)
class Sweep:
    run: Collective  # the first of the repeats
    name: str  # empty unless the run has several curves
    repeats: int
    points: list[Point]  # means over the repeats


def sweeps(records: Iterable[Record]) -> list[Sweep]:
    tally = Tally()
    for record in records:
        tally.add(record)
    return tally.sweeps()


@dataclass(slots=True)
class _Timed:
    first: Point
    times_s: MutableSequence[float]

    def mean(self, interval: bool) -> Point:
        """Times are averaged, and the bandwidths follow from the mean time."""
        first, time_s = self.first, fmean(self.times_s)
        if len(self.times_s) == 1:
            return first
        scale = (first.time_s or 0) / time_s
        return first.model_copy(
            update={
                "time_s": time_s,
                "time_interval": relative_half_width(self.times_s) if interval else None,
                "algbw_bytes_per_s": first.algbw_bytes_per_s and first.algbw_bytes_per_s * scale,
                "busbw_bytes_per_s": first.busbw_bytes_per_s and first.busbw_bytes_per_s * scale,
            }
        )


@dataclass
class _Repeats:
    first: Collective
    count: int = 0
    timed: dict[tuple[object, ...], _Timed] = field(default_factory=dict)


class Tally:
    """Joins repeats as they come, and keeps only the first of each."""

    def __init__(self) -> None:
        self._settings: dict[tuple[object, ...], _Repeats] = {}

    def add(self, run: Record) -> None:
        """Every point that verified counts, in a run that ended well or was cut short."""
        if not isinstance(run, Collective) or run.status == "failed":
            return
        repeats = self._settings.setdefault(_setting(run), _Repeats(run))
        repeats.count += 1
        for point in run.points:
            if point.time_s and not point.wrong:
                key = point.size_bytes, _curve_of(point)
                if not (same := repeats.timed.get(key)):
                    same = repeats.timed[key] = _Timed(point, array("d"))
                same.times_s.append(point.time_s)

    def sweeps(self, intervals: bool = True) -> list[Sweep]:
        """Intervals over the repeats need scipy, whose import is a third of `show`'s time."""
        found = []
        for repeats in self._settings.values():
            means = [same.mean(intervals) for same in repeats.timed.values()]
            means.sort(key=lambda point: point.size_bytes)
            found += [
                Sweep(repeats.first, name, repeats.count, own)
                for name, own in series(means).items()
            ]
        found.sort(
            key=lambda s: (s.run.origin != "measured", s.run.workload, s.run.world_size or 0)
        )
        return found


def _setting(run: Collective) -> tuple[object, ...]:
    # Nothing says that two files, or two sets of hosts in one, are of the same cluster.
    where = run.source and (run.source, frozenset(rank.host for rank in run.ranks or []))
    return run.workload, run.varied(), run.origin, run.fabric, run.world_size, run.nodes, where
