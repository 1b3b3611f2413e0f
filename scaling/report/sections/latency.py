"""How long collectives take, small ones above all."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from scaling.analysis.sweep import sweeps
from scaling.records.base import Record
from scaling.records.runs import Point
from scaling.records.units import format_time
from scaling.report.figures import sizes
from scaling.report.sections.base import Section

_GUIDE = (
    "Where a curve is flat, a call takes the same time whatever its size: that is the latency, "
    "which the tables under Bandwidth give. Where it climbs, bandwidth sets the time."
)


def section(records: Sequence[Record]) -> Section | None:
    found = sizes.having(sweeps(records), _time)
    if not found:
        return None
    panels = sizes.panels_of(found)
    figure = sizes.draw(panels, _time, "time a call", 4, _finish)
    emulated = any(each.run.origin == "emulated" for each in found)
    return Section(
        "Latency",
        figures={"latency": figure},
        guide=_GUIDE + " An emulated latency is this machine's, and not the fabric's." * emulated,
        details=[sizes.by_size(lines, _time, format_time) for lines in panels],
    )


def _finish(axes: Axes, _: object) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=[1] if high > 100 * low else [1, 2, 5]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_time(seconds)))
    axes.yaxis.set_minor_locator(NullLocator())


def _time(point: Point) -> float | None:
    return point.time_s
