"""A size sweep as text: nccl-tests' columns, then those that this run has more to say in."""

from collections.abc import Callable
from dataclasses import dataclass

from scaling.analysis.sweep import series, summarise
from scaling.records.runs import Collective, Point
from scaling.records.units import format_bandwidth, format_size, format_time
from scaling.report.console import UNKNOWN, cell

_LAUNCH_BOUND = "launch-bound"


@dataclass(frozen=True)
class _Column:
    name: str
    unit: str
    width: int
    text: Callable[[Point], str]


def _microseconds(seconds: float | None) -> str:
    return cell(seconds, ".2f", 1e6)


def _gigabytes(bytes_per_s: float | None) -> str:
    """Two decimals as in nccl-tests, and more where a slow link would show as zero."""
    return cell(bytes_per_s, ".2f" if (bytes_per_s or 0) >= 1e9 else ".5f", 1e-9)


def _spread(point: Point) -> str:
    fastest, slowest = point.fastest_rank_s, point.slowest_rank_s
    return f"{slowest / fastest - 1:.1%}" if fastest and slowest else UNKNOWN


def _slowed(point: Point, index: int) -> str:
    return f"x{point.interference.slowdowns()[index]:.2f}" if point.interference else UNKNOWN


_PLACES = {True: "in", False: "out", None: UNKNOWN}
_ALWAYS = [
    _Column("size", "(B)", 12, lambda point: str(point.size_bytes)),
    _Column("count", "(elements)", 11, lambda point: cell(point.count)),
    _Column("type", "", 8, lambda point: point.dtype or UNKNOWN),
    _Column("redop", "", 5, lambda point: point.reduction or "none"),
    _Column("root", "", 4, lambda point: str(-1 if point.root is None else point.root)),
    _Column("time", "(us)", 10, lambda point: _microseconds(point.time_s)),
    _Column("algbw", "(GB/s)", 8, lambda point: _gigabytes(point.algbw_bytes_per_s)),
    _Column("busbw", "(GB/s)", 8, lambda point: _gigabytes(point.busbw_bytes_per_s)),
    _Column("#wrong", "", 6, lambda point: cell(point.wrong)),
    _Column("place", "", 5, lambda point: _PLACES[point.in_place]),
]
_SAMPLED = [
    _Column("+-", "(95%)", 6, lambda point: cell(point.time_interval, ".1%")),
    _Column("p50", "(us)", 10, lambda point: _microseconds(point.time_p50_s)),
    _Column("p99", "(us)", 10, lambda point: _microseconds(point.time_p99_s)),
    _Column("rank", "spread", 7, _spread),
]
_GROUP = _Column("group", "", 12, lambda point: point.group or UNKNOWN)
_ALGORITHM = _Column(
    "algorithm",
    "/protocol",
    16,
    lambda point: f"{point.algorithm}/{point.protocol}" if point.algorithm else UNKNOWN,
)
_INTERFERENCE = [
    _Column("collective", "slowed", 10, lambda point: _slowed(point, 0)),
    _Column("matmul", "slowed", 7, lambda point: _slowed(point, 1)),
]


def rows_of(run: Collective) -> list[str]:
    if not run.points:
        return []
    first = run.points[0]  # rows are printed as they come, so the first settles the columns
    columns = _ALWAYS + _SAMPLED * bool(first.samples_s)
    columns += [_GROUP] * (first.group not in (None, "world"))
    columns += [_ALGORITHM] * bool(first.algorithm) + _INTERFERENCE * bool(first.interference)

    def line(texts: list[str]) -> str:
        return " ".join(text.rjust(each.width) for text, each in zip(texts, columns, strict=True))

    headings = [line([each.name for each in columns]), line([each.unit for each in columns])]
    return ["#" + heading[1:].rstrip() for heading in headings] + [
        line([each.text(point) for each in columns])
        + f"  {_LAUNCH_BOUND}" * bool(point.launch_bound)
        for point in run.points
    ]


def facts_of(run: Collective) -> dict[str, str]:
    found = series(run.points)
    facts = {}
    for name, points in found.items():
        summary = summarise(points)
        latency = format_time(summary.latency_s) if summary.latency_s else UNKNOWN
        half = format_size(summary.half_size_bytes) if summary.half_size_bytes else UNKNOWN
        peak = UNKNOWN + (": one rank uses no link" if run.world_size == 1 else "")
        if summary.peak_busbw_bytes_per_s and summary.peak_size_bytes:
            bandwidth = format_bandwidth(summary.peak_busbw_bytes_per_s)
            peak = f"{bandwidth} at {format_size(summary.peak_size_bytes)}"
        if len(found) > 1:
            facts[name] = f"latency {latency}, peak bus bandwidth {peak}, half of it from {half}"
        else:
            facts["Small-message latency"] = latency
            facts["Peak bus bandwidth"] = peak
            facts["Half of the peak from"] = half
    if any(point.launch_bound for point in run.points):
        facts[_LAUNCH_BOUND] = "these rows time Python's calls: mode=graph leaves those out"
    return facts
