"""What the added ranks buy."""

from collections.abc import Sequence

from scaling.analysis.efficiency import Curve
from scaling.analysis.grouping import grouped
from scaling.records.base import Record
from scaling.report import figures, tables
from scaling.report.console import Table
from scaling.report.section import Section

_GUIDE = (
    "Speed-up is throughput against that of the smallest run: the gap to the ideal line is what "
    "is lost. Slower compute hides more communication, so the more efficient workload is not "
    "always the faster."
)


def section(records: Sequence[Record]) -> Section | None:
    curves = tables.timed_curves(records)
    scaled = [curve for curve in curves if curve.scales[1:]]
    if not scaled:
        return None
    drawn = {"speedup": figures.speedup(scaled)}
    # Imported tables count images, tokens or anything else, and cannot share an axis.
    own = grouped((c for c in curves if c.origin != "imported"), lambda curve: curve.origin)
    if rivals := [curve for same in own if same[1:] for curve in same]:
        drawn["throughput"] = figures.throughput(rivals)
    return Section("Speed-up", figures=drawn, tables=[_table(scaled)], guide=_GUIDE)


def _table(curves: list[Curve]) -> Table:
    rows = [
        [
            tables.name_of(curve),
            curve.fabric or "unknown",
            curve.origin,
            f"{curve.baseline_ranks} to {last.ranks}",
            f"{last.samples_per_s:,.1f}",
            f"{last.speedup:.2f}",
            f"{last.ranks / curve.baseline_ranks:g}",
        ]
        for curve in curves
        for last in curve.scales[-1:]
    ]
    headers = ["workload", "fabric", "origin", "ranks", "samples/s", "speed-up", "ideal"]
    notes = ["The tables under Efficiency have every rank count."]
    return Table("The largest run of each curve", headers, rows, notes, left=3)
