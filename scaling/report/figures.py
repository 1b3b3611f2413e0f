"""The figures. Each workload has a panel of its own."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

from scaling.analysis.efficiency import Curve, Scale
from scaling.analysis.grouping import grouped
from scaling.analysis.sweep import Sweep
from scaling.messages import counted
from scaling.records.units import format_size
from scaling.report import style
from scaling.report.tables import CROWDED, titled


def efficiency(curves: Sequence[Curve]) -> Figure:
    if not curves:
        return style.empty("No training results: run `scaling study experiment=weak`.")
    figure, panels = _against_ranks(curves, lambda scale: scale.efficiency)
    top = max(1.0, *(scale.efficiency for curve in curves for scale in curve.scales)) * 1.12
    for axes, family in panels:
        for curve in family:
            colour = style.line(curve.fabric, curve.origin)["color"]
            if any(scale.interval for scale in curve.scales):
                bounds = [scale.interval or (scale.efficiency,) * 2 for scale in curve.scales]
                ranks = [scale.ranks for scale in curve.scales]
                low, high = zip(*bounds, strict=True)
                label = "95% interval" if curve is family[-1] else None
                axes.fill_between(ranks, low, high, color=colour, alpha=0.15, lw=0, label=label)
            last = curve.scales[-1]
            axes.annotate(
                f"{last.efficiency:.2f}",
                (last.ranks, last.efficiency),
                xytext=(7, -3),
                textcoords="offset points",
                color=colour,
            )
        axes.axhline(1, color="#999999", linewidth=1, zorder=1, label="ideal")
        baseline = counted(family[0].baseline_ranks, "rank")
        axes.set(ylim=(0, top), ylabel=f"{family[0].scaling} scaling efficiency against {baseline}")
        axes.legend(loc="best")
    return figure


def throughput(curves: Sequence[Curve]) -> Figure:
    if not curves:
        return style.empty("No training results: run `scaling study experiment=weak`.")
    figure, panels = _against_ranks(curves, lambda scale: scale.samples_per_s)
    for axes, family in panels:
        base = family[0].scales[0]
        ranks = sorted({scale.ranks for curve in family for scale in curve.scales})
        ideal = [base.samples_per_s * each / base.ranks for each in ranks]
        axes.plot(ranks, ideal, color="#999999", linewidth=1, zorder=1, label="ideal")
        stretched = family[0].emulation and family[0].emulation.stretch
        axes.set_ylabel("samples/s" + (", in stretched time" if stretched else ""))
        axes.legend(loc="best")
    # One scale for each origin, so that workloads can be compared by eye. Tables count anything.
    for same in grouped(
        panels, lambda p: id(p) if p[1][0].origin == "imported" else p[1][0].origin
    ):
        top = max(axes.get_ylim()[1] for axes, _ in same)
        for axes, _ in same:
            axes.set_ylim(0, top * 1.05)
    return figure


def _against_ranks(
    curves: Sequence[Curve], value: Callable[[Scale], float]
) -> tuple[Figure, list[tuple[Axes, list[Curve]]]]:
    families = grouped(curves, lambda curve: (curve.workload, curve.variant, curve.origin))
    figure, all_axes = style.panels(len(families))
    for axes, family in zip(all_axes, families, strict=True):
        for curve in family:
            look = style.line(curve.fabric, curve.origin)
            points = [(scale.ranks, value(scale)) for scale in curve.scales]
            label = textwrap.fill(f"{curve.fabric or 'unknown fabric'}, {curve.origin}", 40)
            axes.plot(*zip(*points, strict=True), marker="o", label=label, **look)
            for point, scale in zip(points, curve.scales, strict=True):
                if scale.oversubscribed:
                    axes.plot(*point, "o", color=look["color"], markerfacecolor="white")
        scales = [scale for curve in family for scale in curve.scales]
        if any(scale.oversubscribed for scale in scales):
            axes.plot([], [], "o", color="#777777", markerfacecolor="white", label=CROWDED)
        ranks = sorted({scale.ranks for scale in scales})
        axes.set_xscale("log", base=2)
        axes.set_xticks(ranks, map(str, ranks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="ranks", xmargin=0.1)
        style.set_title(axes, family[0].origin, titled(family[0].workload, family[0].variant))
    return figure, list(zip(all_axes, families, strict=True))


def bandwidth(sweeps: Sequence[Sweep]) -> Figure:
    linked = [each for each in sweeps if any(point.busbw_bytes_per_s for point in each.points)]
    if not linked:
        return style.empty("No collective on two or more ranks: run `scaling.allreduce`.")
    families = grouped(linked, lambda each: (each.run.workload, each.run.varied(), each.run.origin))
    figure, all_axes = style.panels(len(families))
    if below := max(len(family) * bool(family[0].run.source) for family in families):
        figure.set_figheight(figure.get_figheight() * (1 + 0.03 * below))
    for axes, family in zip(all_axes, families, strict=True):
        kinds = sorted({(sweep.run.world_size or 0, sweep.name) for sweep in family})
        for index, sweep in enumerate(family):
            run = sweep.run
            points = [point for point in sweep.points if point.busbw_bytes_per_s]
            fabric = titled(run.fabric or "unknown fabric", sweep.name)
            label = f"{fabric}, {run.world_size} ranks, {run.origin}"
            look = style.line(run.fabric, run.origin)
            if run.source:  # several files may share a fabric, or not know theirs
                ranks = f"{run.world_size} ranks, " if run.world_size else ""
                label = f"{ranks}{f'{run.fabric}, ' if run.fabric else ''}{Path(run.source).name}"
                look["color"] = f"C{index}"
            axes.plot(
                [point.size_bytes for point in points],
                [point.busbw_bytes_per_s or 0 for point in points],
                marker=style.MARKERS[
                    kinds.index((run.world_size or 0, sweep.name)) % len(style.MARKERS)
                ],
                markersize=5,
                markerfacecolor="white" if run.oversubscribed else None,
                label=label + f" ({CROWDED})" * bool(run.oversubscribed),
                **look,
            )
        first = family[0].run
        stretched = first.emulation and first.emulation.stretch
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
        axes.yaxis.set_major_formatter(EngFormatter(unit="B/s", useMathText=False))
        axes.set_ylim(0, axes.dataLim.ymax * 1.05)
        axes.set_xlabel("message size")
        axes.set_ylabel("bus bandwidth" + (", in stretched time" if stretched else ""))
        if first.source:  # files' names are long enough to hide the curves
            axes.legend(loc="upper left", bbox_to_anchor=(-0.15, -0.17), fontsize=7)
        else:
            axes.legend(loc="best", fontsize=8)
        style.set_title(axes, first.origin, titled(first.workload, first.varied()))
    return figure
