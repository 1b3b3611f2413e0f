"""One look for every figure: colour is the fabric, and line style the origin."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
