"""Training against the number of ranks. Each workload and origin has a panel of its own."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from scaling.analysis.efficiency import Curve, Scale
from scaling.analysis.grouping import grouped
from scaling.messages import counted
from scaling.report.console import samples_cell
from scaling.report.figures import style
from scaling.report.tables import CROWDED, families, name_of, worst_first
from scaling.report.wording import in_stretched_time

_MOST_BARS = 12


def efficiency(curves: Sequence[Curve]) -> Figure:
    figure, panels = _against_ranks(curves, lambda scale: scale.efficiency, 8)
    top = max(1.0, *(scale.efficiency for curve in curves for scale in curve.scales)) * 1.12
    for axes, family in panels:
        above = (0, 0.0)
        for index, curve in enumerate(family):  # the most efficient comes first
            last = curve.scales[-1]
            close = last.ranks == above[0]
            above = last.ranks, min(last.efficiency, above[1] - 0.06 * top if close else top)
            axes.annotate(
                f"{last.efficiency:.2f}",
                above,
                xytext=(7, -3),
                textcoords="offset points",
                color=style.colour(curve.fabric, index),
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            )
        axes.axhline(1, label="ideal", **style.IDEAL)
        baseline = counted(family[0].baseline_ranks, "rank")
        axes.set(
            ylim=(0, top), ylabel=f"{family[0].scaling} scaling efficiency\nagainst {baseline}"
        )
        axes.legend(loc="best")
    return figure


def speedup(curves: Sequence[Curve]) -> Figure:
    figure, panels = _against_ranks(curves, lambda scale: scale.speedup, 4)
    for axes, family in panels:
        fewest = family[0].baseline_ranks
        scales = [scale for curve in family for scale in curve.scales]
        most = max(scale.ranks for scale in scales)
        axes.plot([fewest, most], [1, most / fewest], label="ideal", **style.IDEAL)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda times, _: f"{times:g}x"))
        axes.yaxis.set_minor_locator(NullLocator())
        speedups = [most / fewest, *(scale.speedup for scale in scales)]
        axes.set_ylim(min(speedups) / 1.25, max(speedups) * 1.25)
        axes.set_ylabel(f"speed-up against {counted(fewest, 'rank')}")
        axes.legend(loc="upper left")
    return figure


def throughput(curves: Sequence[Curve]) -> Figure:
    """Of each curve's largest run, on one scale for each origin."""
    origins = [
        sorted(same, key=lambda curve: -curve.scales[-1].samples_per_s)
        for same in grouped(curves, lambda curve: curve.origin)
    ]
    bars = min(_MOST_BARS, max(map(len, origins)))
    figure, all_axes = style.panels(len(origins), height=1 + 0.45 * bars, columns=1)
    for axes, same in zip(all_axes, origins, strict=True):
        shown, first = same[:_MOST_BARS], same[0]
        several = len(families(same)) > 1
        drawn = axes.barh(
            range(len(shown)),
            [curve.scales[-1].samples_per_s for curve in shown],
            height=0.6,
            color=[style.colour(curve.fabric) for curve in shown],
            edgecolor="white",
            hatch=style.hatch(first.origin),
        )
        names = [
            f"{curve.fabric or 'unknown fabric'}, {counted(curve.scales[-1].ranks, 'rank')}"
            + f": {name_of(curve)}" * several
            for curve in shown
        ]
        axes.set_yticks(range(len(shown)), [style.wrapped(name, 64, 2) for name in names], size=9)
        axes.bar_label(drawn, fmt=samples_cell, padding=3)
        axes.set(xlabel="samples/s" + in_stretched_time(first.scales[0].run), xmargin=0.12)
        axes.invert_yaxis()
        axes.grid(visible=False, axis="y")
        some = f", the fastest {len(shown)} of {len(same)}" * (shown != same)
        what = "throughput of the largest run" if several else name_of(first)
        style.set_title(axes, first.origin, what + some, width=60 if several else None)
    return figure


def _against_ranks(
    curves: Sequence[Curve], value: Callable[[Scale], float], most: int
) -> tuple[Figure, list[tuple[Axes, list[Curve]]]]:
    found = families(curves)
    shown = found if len(found) <= most else worst_first(curves)[:most]
    figure, all_axes = style.panels(len(shown), height=3.8 if len(shown) <= 4 else 3.1)
    style.say_left_out(figure, len(found), "those that scale worst")
    for axes, family in zip(all_axes, shown, strict=True):
        for index, curve in enumerate(family):
            _draw(axes, curve, value, index)
        scales = [scale for curve in family for scale in curve.scales]
        if any(scale.oversubscribed for scale in scales):
            axes.plot([], [], "o", color="#777777", markerfacecolor="white", label=CROWDED)
        style.ranks_axis(axes, (scale.ranks for scale in scales))
        style.set_title(axes, family[0].origin, name_of(family[0]))
    return figure, list(zip(all_axes, shown, strict=True))


def _draw(axes: Axes, curve: Curve, value: Callable[[Scale], float], index: int) -> None:
    look = style.line(curve.fabric, curve.origin, index)
    ranks = [scale.ranks for scale in curve.scales]
    label = style.wrapped(style.label(curve.fabric, curve.origin), 44, 2)
    axes.plot(ranks, list(map(value, curve.scales)), marker="o", label=label, **look)
    if crowded := [(scale.ranks, value(scale)) for scale in curve.scales if scale.oversubscribed]:
        axes.plot(*zip(*crowded, strict=True), "o", color=look["color"], markerfacecolor="white")
    if any(scale.interval for scale in curve.scales):
        bounds = []
        # The interval is the efficiency's, and speed-up a multiple of it.
        for scale in curve.scales:
            low, high = scale.interval or (scale.efficiency,) * 2
            times = value(scale) / scale.efficiency
            bounds.append((low * times, high * times))
        style.band(axes, ranks, bounds, look["color"], "95% interval")
