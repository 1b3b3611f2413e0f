"""One look for every figure: colour is the fabric, and line style the origin."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

from scaling.records.units import format_size

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    "nvlink": "#009E73",
    "pcie": "#E69F00",
    "host-staged": "#D55E00",
    "infiniband": "#0072B2",
    "roce": "#56B4E9",
    "ethernet": "#CC79A7",
    "tcp": "#CC79A7",
}
_OTHER = "#444444"
_LINES = {"measured": "-", "emulated": "--", "imported": "-.", "predicted": ":"}
MARKERS = "osD^vP*X"
_COLUMNS = 3
MOST_PANELS = 6  # of one figure: the tables hold the rest
IDEAL: dict[str, Any] = {"color": "#999999", "linewidth": 1, "zorder": 1}  # or any other reference

RC: Any = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 3,
    "savefig.dpi": 150,
    "text.parse_math": False,  # a $ in a name is a $
}


def line(fabric: str | None, origin: str) -> dict[str, Any]:
    return {"color": _COLOURS.get(fabric or "", _OTHER), "linestyle": _LINES[origin]}


def label(fabric: str | None, origin: str) -> str:
    return f"{fabric or 'unknown fabric'}, {origin}"


def band(
    axes: Axes, x: Sequence[float], bounds: Sequence[tuple[float, float]], colour: str, name: str
) -> None:
    """The legend names a kind of band once, however many curves have one."""
    low, high = zip(*bounds, strict=True)
    named = name in axes.get_legend_handles_labels()[1]
    axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0, label=None if named else name)


def ranks_axis(axes: Axes, ranks: Iterable[int]) -> None:
    ticks = sorted(set(ranks))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="ranks", xmargin=0.1)


def size_axis(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
    axes.set_xlabel("message size")


def unit(name: str) -> EngFormatter:
    """Ticks such as 20 GB/s, for set_major_formatter."""
    return EngFormatter(unit=name, useMathText=False)


def panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2 if count == 4 else _COLUMNS)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(6.4, 5 * columns), 4.2 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def set_title(axes: Axes, origin: str, text: str, width: int = 52) -> None:
    axes.set_title(textwrap.fill(f"{origin.upper()}: {text}", width), loc="left")


def empty(message: str) -> Figure:
    figure = Figure(figsize=(6.4, 1))
    figure.text(0.5, 0.5, message, ha="center", va="center")
    return figure
