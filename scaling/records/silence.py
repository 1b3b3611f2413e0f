"""How an `error` names the ranks that fell silent, and how that is read back."""

import re
from collections.abc import Iterable
from itertools import groupby

_OPENING = "no word from "
_NAMED = re.compile(_OPENING + r"rank (\d{1,7}(?:(?:-|, )\d{1,7})*)")
_MOST_SPANS = 16


def ranks_named(ranks: Iterable[int]) -> str:
    """As in "rank 1, 2, 8-15"."""
    spans = []
    for _, neighbours in groupby(enumerate(sorted(ranks)), lambda each: each[1] - each[0]):
        span = [str(rank) for _, rank in neighbours]
        spans += span if len(span) < 3 else [f"{span[0]}-{span[-1]}"]
    return f"rank {', '.join(spans[:_MOST_SPANS])}" + " and more" * (len(spans) > _MOST_SPANS)


def no_word_from(ranks: Iterable[int]) -> str:
    return _OPENING + ranks_named(ranks)


def silent_in(error: str) -> list[int]:
    found = _NAMED.search(error)
    spans = [each.split("-") for each in found[1].split(", ")] if found else []
    return [rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)]
