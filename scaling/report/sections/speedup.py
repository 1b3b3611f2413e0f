"""What the added ranks buy."""

from collections.abc import Sequence

from scaling.analysis.grouping import grouped
from scaling.records.base import Record
from scaling.report import tables
from scaling.report.figures import ranks, style
from scaling.report.sections.base import Section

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
    drawn = {"speedup": ranks.speedup(scaled)}
    # Imported tables count images, tokens or anything else, and cannot share an axis.
    own = grouped((c for c in curves if c.origin != "imported"), lambda curve: curve.origin)
    if rivals := [curve for same in own if same[1:] for curve in same]:
        drawn["throughput"] = ranks.throughput(rivals)
    table = tables.largest_runs_table(scaled)
    if len(tables.families(scaled)) > style.MOST_PANELS:  # Efficiency shows it already
        return Section("Speed-up", figures=drawn, guide=_GUIDE, details=[table])
    return Section("Speed-up", figures=drawn, tables=[table], guide=_GUIDE)
