"""Pieces of a report's sentences."""

from collections.abc import Sequence

# What a sentence about numbers of each origin begins with.
ORIGINS = {
    "measured": "Measured",
    "imported": "Imported",
    "emulated": "Emulated, not measured",
}


def listed(parts: Sequence[str], most: int = 4) -> str:
    """a, b and c; or a, b, c, d and 9 more."""
    shown = [*parts[:most], f"{len(parts) - most:,} more"] if len(parts) > most else list(parts)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def some(lines: Sequence[str], most: int) -> list[str]:
    return [*lines[:most]] + [f"and {len(lines) - most:,} more"] * (len(lines) > most)


def brief(workload: str) -> str:
    """The model and the device, with none of the settings between them."""
    what, *rest = workload.split(", ")
    return " ".join([what, *(each for each in rest[-1:] if each.startswith("on "))])


def on_fabric(fabric: str | None) -> str:
    return "" if fabric == "none" else f" over {fabric or 'an unknown fabric'}"
