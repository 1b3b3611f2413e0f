"""Efficiency lost by cause, drawn. It stands apart so that `show` never loads matplotlib."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from scaling.analysis.efficiency import Curve
from scaling.messages import counted
from scaling.report import style
from scaling.report.causes import CAUSES, explained, spoken


def figure(curves: Sequence[Curve]) -> Figure:
    panels = explained(curves)
    if not panels:
        return style.empty(
            "No breakdown: run `scaling study experiment=weak train.breakdown=true`."
        )
    drawn, all_axes = style.panels(len(panels))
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
                hatch=None if curve.origin == "measured" else "/",
                label=spoken(name) if axes is all_axes[0] else None,
            )
            above = [top + max(0, share) for top, share in zip(above, shares, strict=True)]
            below = [low + min(0, share) for low, share in zip(below, shares, strict=True)]
        for place, loss in enumerate(found):
            axes.text(place, above[place], f"{loss.total:z.2f}", ha="center", va="bottom")
        axes.axhline(0, color="#999999", linewidth=1)
        axes.set_xticks(places, [str(loss.scale.ranks) for loss in found])
        axes.grid(visible=False, axis="x")
        lost = f"efficiency lost against {counted(curve.baseline_ranks, 'rank')}"
        axes.set(xlabel="ranks", ylabel=lost, xlim=(-0.8, len(found) - 0.2))
        names = [curve.fabric or "unknown fabric", curve.workload, curve.variant]
        style.set_title(axes, curve.origin, ", ".join(filter(None, names)))
    # One scale, so that fabrics and strategies can be compared by eye.
    bottom = min(axes.get_ylim()[0] for axes in all_axes)
    top = max(0.1, *(axes.get_ylim()[1] for axes in all_axes))
    for axes in all_axes:
        axes.set_ylim(bottom - 0.02 * top, top * 1.06)
    drawn.legend(loc="outside lower center", ncols=3 if len(panels) == 1 else 4, handlelength=1.5)
    return drawn
