"""A size sweep as text, in nccl-tests' columns."""

from scaling.analysis.sweep import summarise
from scaling.records.runs import Collective, Point
from scaling.records.units import format_bandwidth, format_size, format_time
from scaling.report.console import UNKNOWN, cell

_ROW = "{:>12} {:>12} {:>9} {:>6} {:>5} {:>11} {:>9} {:>9} {:>7}"


def rows_of(run: Collective) -> list[str]:
    if not run.points:
        return []
    names = ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")
    units = ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")
    header = ["#" + _ROW.format(*each)[1:].rstrip() for each in (names, units)]
    return header + [_row(point) for point in run.points]


def _row(point: Point) -> str:
    return _ROW.format(
        point.size_bytes,
        cell(point.count),
        point.dtype or UNKNOWN,
        point.reduction or "none",
        -1 if point.root is None else point.root,
        cell(point.time_s, ".2f", 1e6),
        _gigabytes(point.algbw_bytes_per_s),
        _gigabytes(point.busbw_bytes_per_s),
        cell(point.wrong),
    )


def _gigabytes(bytes_per_s: float | None) -> str:
    """Two decimals as in nccl-tests, and more where a slow link would show as zero."""
    return cell(bytes_per_s, ".2f" if (bytes_per_s or 0) >= 1e9 else ".5f", 1e-9)


def facts_of(run: Collective) -> dict[str, str]:
    summary = summarise(run.points)
    peak = UNKNOWN + (": one rank uses no link" if run.world_size == 1 else "")
    if summary.peak_busbw_bytes_per_s and summary.peak_size_bytes:
        bandwidth = format_bandwidth(summary.peak_busbw_bytes_per_s)
        peak = f"{bandwidth} at {format_size(summary.peak_size_bytes)}"
    return {
        "Small-message latency": format_time(summary.latency_s) if summary.latency_s else UNKNOWN,
        "Peak bus bandwidth": peak,
        "Half of the peak from": (
            format_size(summary.half_size_bytes) if summary.half_size_bytes else UNKNOWN
        ),
    }
