"""Size sweeps: repeats joined into curves, and the three numbers that sum one up."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean, median

from scaling.analysis.grouping import grouped
from scaling.records.base import Record
from scaling.records.runs import Collective, Point

_SMALL_BYTES = 1024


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
    parts = [
        (
            point.group,
            {True: "in place", False: "out of place", None: None}[point.in_place],
            point.dtype,
            point.reduction,
            None if point.root is None else f"root {point.root}",
        )
        for point in points
    ]
    differs = [len(set(values)) > 1 for values in zip(*parts, strict=True)]
    found: dict[str, list[Point]] = {}
    for point, own in zip(points, parts, strict=True):
        found.setdefault(", ".join(filter(None, compress(own, differs))), []).append(point)
    return found


@dataclass(frozen=True)
class Sweep:
    run: Collective  # the first of the repeats
    name: str  # empty unless the run has several curves
    repeats: int
    points: list[Point]  # means over the repeats


def sweeps(records: Iterable[Record]) -> list[Sweep]:
    """From every point that verified, in runs that ended well or were cut short."""
    runs = [each for each in records if isinstance(each, Collective) and each.status != "failed"]
    runs.sort(key=lambda run: (run.origin != "measured", run.workload, run.world_size or 0))
    found = []
    for repeats in grouped(runs, _setting):
        points = [each for run in repeats for each in run.points if each.time_s and not each.wrong]
        points.sort(key=lambda point: point.size_bytes)
        for name, own in series(points).items():
            means = [_mean(same) for same in grouped(own, lambda point: point.size_bytes)]
            found.append(Sweep(repeats[0], name, len(repeats), means))
    return found


def _setting(run: Collective) -> tuple[object, ...]:
    # Nothing says that two files, or two sets of hosts in one, are of the same cluster.
    where = run.source and (run.source, frozenset(rank.host for rank in run.ranks or []))
    return run.workload, run.varied(), run.origin, run.fabric, run.world_size, run.nodes, where


def _mean(points: list[Point]) -> Point:
    """Times are averaged, and the bandwidths follow from the mean time."""
    first, time_s = points[0], fmean(point.time_s or 0 for point in points)
    scale = (first.time_s or 0) / time_s
    return first.model_copy(
        update={
            "time_s": time_s,
            "algbw_bytes_per_s": first.algbw_bytes_per_s and first.algbw_bytes_per_s * scale,
            "busbw_bytes_per_s": first.busbw_bytes_per_s and first.busbw_bytes_per_s * scale,
        }
    )
