"""Which collective a table is of. Logs have named theirs only since June 2025."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scaling.records.bandwidth import BUS_FACTORS

# nccl-tests' name, then ours and the bytes of an element.
DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "half": ("float16", 2),
    "bfloat16": ("bfloat16", 2),
    "f8e4m3": ("float8_e4m3fn", 1),
    "f8e5m2": ("float8_e5m2", 1),
    **{f"{u}int{bits}": (f"{u}int{bits}", bits // 8) for u in ("", "u") for bits in (8, 32, 64)},
}
PROGRAM = re.compile(
    r"\b(all_reduce|all_gather|reduce_scatter|alltoallv?|broadcast|reduce|gather|scatter|sendrecv"
    r"|hypercube)_perf"
)
_ROUNDING = 0.005e9  # bandwidths are printed to two decimals


@dataclass(slots=True)
class Row:
    size: int
    count: int
    dtype: str
    reduction: str | None
    root: int | None
    time_s: float | None
    algbw: float | None
    busbw: float | None
    wrong: int | None
    wrong_in_place: int | None
    checked: bool
    checked_in_place: bool | None  # None where the row has no second half


class _Marks(NamedTuple):
    divided: bool  # the count is one rank's share of the size
    reduces: bool
    rooted: bool
    checks_in_place: bool


_MARKS = {
    "all_reduce": _Marks(False, True, False, True),
    "all_gather": _Marks(True, False, False, True),
    "reduce_scatter": _Marks(True, True, False, True),
    "all_to_all": _Marks(True, False, False, False),
    "broadcast": _Marks(False, False, True, True),
    "reduce": _Marks(False, True, True, True),
    "gather": _Marks(True, False, True, True),
    "scatter": _Marks(True, False, True, True),
    "sendrecv": _Marks(False, True, False, False),
}


def op_named(program: str | None) -> str | None:
    found = PROGRAM.search(program or "")
    return found[1].replace("alltoall", "all_to_all") if found else None


def infer_op(rows: Sequence[Row], columns: Sequence[str], ranks: int | None) -> str | None:
    """The one collective that fits the largest row, if only one does."""
    row = max(rows, key=lambda each: each.size, default=None)
    if row is None or not row.count or row.dtype not in DTYPES:
        return None
    fitting = [op for op in _MARKS if _has_marks(op, row, columns) and _has_factor(op, row, ranks)]
    return fitting[0] if len(fitting) == 1 else None


def ranks_implied(rows: Sequence[Row], op: str | None) -> int | None:
    row = max(rows, key=lambda each: each.size)
    if op not in _MARKS or not row.count or row.dtype not in DTYPES:
        return None
    if _MARKS[op].divided:
        return _shares(row)
    fitting = [ranks for ranks in range(2, 4097) if _has_factor(op, row, ranks)]
    return fitting[0] if len(fitting) == 1 else None


def _shares(row: Row) -> int:
    return round(row.size / (row.count * DTYPES[row.dtype][1]))


def _has_marks(op: str, row: Row, columns: Sequence[str]) -> bool:
    marks = _MARKS[op]
    if "error" in columns:  # until August 2022 each collective had columns of its own
        if op == "sendrecv":
            marks = marks._replace(reduces=False)
        if op in ("all_gather", "all_to_all") and ("redop" in columns) != (op == "all_to_all"):
            return False
    elif row.checked and row.checked_in_place not in (None, marks.checks_in_place):
        return False
    return marks[:3] == (_shares(row) > 1, row.reduction is not None, row.root is not None)


def _has_factor(op: str, row: Row, ranks: int | None) -> bool:
    if row.algbw is None or row.busbw is None:
        return True
    factor = BUS_FACTORS[op]
    low, high = factor(ranks or 2), factor(ranks or 2**20)
    slack = _ROUNDING * (1 + high)
    return row.algbw * low - slack <= row.busbw <= row.algbw * high + slack
