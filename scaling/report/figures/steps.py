"""Where a step's time goes."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from scaling.analysis.efficiency import Curve
from scaling.analysis.losses import Loss
from scaling.messages import counted
from scaling.report.figures import style
from scaling.report.tables import name_of
from scaling.report.text.causes import CAUSES, spoken

_OTHER_PARTS = {"copies": "#999933", "idle": "#555555"}  # of a profiler's trace
_COLOURS = {name: cause.colour for name, cause in CAUSES.items()} | _OTHER_PARTS


def losses(explained: Sequence[tuple[Curve, list[Loss]]]) -> Figure:
    panels = explained
    if len(panels) > style.MOST_PANELS:
        panels = sorted(panels, key=lambda each: -each[1][-1].total)[: style.MOST_PANELS]
    figure, all_axes = style.panels(len(panels), columns=3 if len(panels) in (3, 5, 6) else 2)
    style.say_left_out(figure, len(explained), "those that lose most")
    for axes, (curve, found) in zip(all_axes, panels, strict=True):
        places = range(len(found))
        above, below = [0.0] * len(found), [0.0] * len(found)
        for name, cause in CAUSES.items():
            shares = [loss.by_cause.get(name, 0) for loss in found]
            axes.bar(
                places,
                shares,
                width=0.6,
                bottom=[(above if shares[at] > 0 else below)[at] for at in places],
                color=cause.colour,
                edgecolor="white",
                hatch=style.hatch(curve.origin),
            )
            above = [top + max(0, share) for top, share in zip(above, shares, strict=True)]
            below = [low + min(0, share) for low, share in zip(below, shares, strict=True)]
        for place, loss in enumerate(found):
            axes.text(place, above[place], f"{loss.total:z.2f}", ha="center", va="bottom")
        axes.axhline(0, **style.IDEAL)
        axes.set_xticks(places, [str(loss.scale.ranks) for loss in found])
        axes.grid(visible=False, axis="x")
        lost = f"efficiency lost against {counted(curve.baseline_ranks, 'rank')}"
        axes.set(xlabel="ranks", ylabel=lost, xlim=(-0.8, len(found) - 0.2))
        style.set_title(axes, curve.origin, f"{curve.fabric or 'unknown fabric'}, {name_of(curve)}")
    # One scale, so that fabrics and strategies can be compared by eye.
    bottom = min(axes.get_ylim()[0] for axes in all_axes)
    top = max(0.1, *(axes.get_ylim()[1] for axes in all_axes))
    for axes in all_axes:
        axes.set_ylim(bottom - 0.02 * top, top * 1.08)
    _legend(figure, [loss.by_cause for _, found in panels for loss in found])
    return figure


def steps(rows: Sequence[tuple[str, str, dict[str, float]]]) -> Figure:
    """Each row is a run's name, its origin, and the shares of its step."""
    figure, (axes,) = style.panels(1, height=1.4 + 0.5 * len(rows), columns=1)
    for place, (_, origin, shares) in enumerate(rows):
        left = 0.0
        for name, share in shares.items():
            if share > 0:
                colour, hatch = _COLOURS.get(name, "black"), style.hatch(origin)
                axes.barh(place, share, 0.6, left, color=colour, edgecolor="white", hatch=hatch)
                left += share
    names = [style.wrapped(f"{origin.upper()}: {name}", 50, 2) for name, origin, _ in rows]
    axes.set_yticks(range(len(rows)), names, size=9)
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("share of the step")
    _legend(figure, [shares for *_, shares in rows])
    return figure


def _legend(figure: Figure, bars: list[dict[str, float]]) -> None:
    """Of the parts that are large enough to be seen."""
    names = dict.fromkeys(name for bar in bars for name, share in bar.items() if abs(share) > 0.002)
    keys = [Patch(color=_COLOURS.get(name, "black"), label=spoken(name)) for name in names]
    columns = 4 if figure.get_figwidth() == style.WIDTH else 3
    figure.legend(handles=keys, loc="outside lower center", ncols=columns, handlelength=1.5)
