"""Tables on standard output. Cells are plain text: nothing in them is read as markup."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

UNKNOWN = "n/a"


def cell(value: float | None, spec: str = "", scale: float = 1) -> str:
    return UNKNOWN if value is None else format(value * scale, spec)


def plain(text: str) -> str:
    """Without the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are text and the rest are numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*map(plain, row))
    # Wide enough that no number is ever cut short to fit a terminal or a log.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
