"""One row of nccl-tests' table. A large log has a million, so this is written for speed."""

import re
from functools import lru_cache

from scaling.readers.nccl_tests.ops import DTYPES, Row

TYPE = "|".join(DTYPES)
CELL = r"(?:-?[0-9]{1,20}+(?:\.[0-9]++)?+(?:e[+-][0-9][0-9])?+|N/A|-?nan|inf)"
# A pattern that begins with a set of characters is sought much faster than one that looks behind.
_HEAD = (
    rf"([0-9](?<![\w.].)[0-9]{{0,19}}+)\s++([0-9]{{1,20}}+)\s++({TYPE})\b"
    r"(?:\s++(sum|prod|max|min|avg|mulsum|none))?"
)
# The cells as far as they go: another program's line may be glued on.
START = re.compile(rf"{_HEAD}((?:\s++{CELL}(?!\S))*+)")


def row_of(start: re.Match[str], cells: list[str], columns: list[str]) -> Row | None:
    root = "-1"
    if cells and ("root" in columns if columns else len(cells) % 4 == 1):
        root, cells = cells[0], cells[1:]
    if len(cells) < 4 or not root.lstrip("-").isdigit():
        return None
    if not (cells[0][0] + cells[1][0] + cells[2][0]).isdigit():
        return None
    _, count, dtype, reduction, _ = start.groups()
    size, time_s, algbw = int(start[1]), float(cells[0]) / 1e6, float(cells[1]) * 1e9
    if "cputime" in columns:  # the time to enqueue; the bandwidth still tells the real one
        time_s = size / algbw if algbw else 0
    elif algbw >= 1e8 and not size / 3 < algbw * time_s < size * 3:
        return None  # the cells are not this row's, or the time is not in microseconds
    second = 11 if len(cells) >= 16 or "i_min" in columns else 7
    checks = _checks(cells[3], cells[second] if len(cells) > second else None, "error" in columns)
    return Row(
        size,
        int(count),
        dtype,
        None if reduction == "none" else reduction,
        None if root[0] == "-" else int(root),
        time_s or None,
        algbw,
        float(cells[2]) * 1e9,
        *checks,
    )


@lru_cache
def _checks(
    first: str, second: str | None, old: bool
) -> tuple[int | None, int | None, bool, bool | None]:
    """Each half's count of wrong elements, and whether each was checked."""
    counts = not old and not any(re.search(r"^0e|e-", each or "") for each in (first, second))

    def wrong(cell: str | None) -> int | None:
        return int(float(cell)) if counts and cell and cell[0].isdigit() else None

    return wrong(first), wrong(second), first != "N/A", second != "N/A" if second else None
