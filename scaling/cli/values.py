"""The values that flags take: large counts, shares and lists."""

from collections.abc import Callable
from typing import Any

import click

from scaling.records.counts import parse_count


class Parsed(click.ParamType):
    """By a function that raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(f"{value}: {error}", param, ctx)


def several(name: str, each: click.ParamType) -> Parsed:
    """Separated by commas, and in brackets if you like, as in an override."""
    return Parsed(
        f"{name},...",
        lambda text: list(
            dict.fromkeys(each(part.strip()) for part in text.strip("[]").split(","))
        ),
    )


def _share(text: str) -> float:
    share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < share <= 1:
        raise ValueError("a share is above 0 and at most 1, as in 0.8 or 80%")
    return share


COUNT, SHARE = Parsed("count", parse_count), Parsed("share", _share)
