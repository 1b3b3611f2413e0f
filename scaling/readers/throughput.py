"""A table of training throughput by GPU count."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from scaling.errors import UsageError
from scaling.readers.spreadsheet import Sheet, decimal_mark, find_sheet, number
from scaling.readers.text import unreadable
from scaling.records.base import Record
from scaling.records.runs import Train

MARKS = [r"hroughput", r"HROUGHPUT"]

# Our name for a column, and the headers that mean it.
_COUNTS = {
    "gpus": "gpus|(num|n|no|number)(_of)?_?gpus|gpu_count|world_size",
    "nodes": "nodes|(num|n|no|number)(_of)?_?nodes|node_count",
    "per_gpu_batch": "per_gpu_batch(_size)?|batch(_size)?_per_gpu|local_batch(_size)?",
    "global_batch": "global_batch(_size)?",
    "params": "params|parameters",
}
_WORDS = {
    "model": "model",
    "precision": "precision",
    "strategy": "strategy",
    "gpu": "gpu|gpu_(name|model|type)",
    "interconnect": "interconnect|fabric",
    "unit": "units?",
    "scaling": "scaling",
}
_COLUMNS = {"throughput": "throughput", **_COUNTS, **_WORDS}
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_BRACKETS = re.compile(r"[(\[](.*)[)\]]")
_MOST_LINES = 100_000

_Counts = dict[Hashable, set[int]]  # the GPU counts that have each of _Row.batches


@dataclass(frozen=True)
class _Row:
    line: int
    gpus: int
    throughput: float
    counts: dict[str, int]
    words: dict[str, str]

    @property
    def batch(self) -> float | None:
        whole = self.counts.get("global_batch")
        return self.counts.get("per_gpu_batch") or (whole and whole / self.gpus)

    @property
    def global_batch(self) -> int | None:
        return self.counts.get("global_batch") or (
            round(self.batch * self.gpus) if self.batch else None
        )

    @property
    def batches(self) -> tuple[Hashable, Hashable]:
        """What it shares with the other rows of a weak curve, and with those of a strong one."""
        family = tuple(value for name, value in self.words.items() if name != "interconnect")
        return (family, "weak", self.batch), (family, "strong", self.global_batch)


def read(lines: Iterable[str], source: str) -> list[Record]:
    lines = iter(lines)
    start = list(islice(lines, 50))
    if not find_sheet(start, source, _is_header):
        return []
    whole = [*start, *islice(lines, _MOST_LINES + 1 - len(start))]
    if len(whole) > _MOST_LINES:
        raise UsageError(
            f"{source} is over the limit of {_MOST_LINES:,} lines for a table: "
            "give a row for each run, not for each step"
        )
    sheet = find_sheet(whole, source, _is_header)
    rows, lost = _rows(sheet) if sheet else ([], [])
    if not rows:
        why = "".join(f" ({each})" for each in unreadable(lost))
        raise UsageError(f"{source} has no row with a number of gpus and a throughput{why}")
    counts: _Counts = {}
    for row in rows:
        for batch in row.batches:
            counts.setdefault(batch, set()).add(row.gpus)
    records = [_record(row, _scaling(row, counts), source) for row in rows]
    records[0].warnings += unreadable(lost) + _repeats(records, rows)
    return list(records)


def _name(header: str) -> str | None:
    words = "_".join(re.findall(r"[a-z\d]+", _BRACKETS.sub("", header).lower()))
    return next((name for name, known in _COLUMNS.items() if re.fullmatch(known, words)), None)


def _is_header(cells: list[str]) -> bool:
    return {"gpus", "throughput"} <= set(map(_name, cells))


def _rows(sheet: Sheet) -> tuple[list[_Row], list[int]]:
    names = [_name(header) for header in sheet.headers]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{sheet.source} has more than one {twice[0]} column: keep one")
    cells = {line: dict(zip(names, row, strict=False)) for line, row in sheet.rows.items()}
    mark = decimal_mark(sheet, {line: row.get("throughput", "") for line, row in cells.items()})
    unit = _BRACKETS.search(sheet.headers[names.index("throughput")])
    rows, lost = [], []
    for line, row in cells.items():
        given = {name: row[name] for name in _COUNTS if _is_given(row.get(name, ""))}
        counts = {name: count for name, cell in given.items() if (count := _count(cell))}
        words = {name: row.get(name, "") for name in _WORDS}
        words["unit"] = words["unit"] or (unit[1] if unit else "")
        throughput = number(row.get("throughput", ""), mark)
        spilt = any(sheet.rows[line][len(names) :])  # an unquoted 1,234 shifts every later cell
        summary = any(cell.lower() in _SUMMARIES for cell in sheet.rows[line][:2])
        if throughput and "gpus" in counts and len(counts) == len(given) and not (spilt or summary):
            rows.append(_Row(line, counts["gpus"], throughput, counts, words))
        else:
            lost.append(line)
    return rows, lost


def _is_given(cell: str) -> bool:
    return cell.lower().strip("#-\u2013\u2014? ") not in (
        "",
        "n/a",
        "na",
        "nan",
        "null",
        "none",
        "unknown",
    )


def _count(cell: str) -> int | None:
    """A whole number, so that 1.024 and 1,024 can only be 1024; or a size such as 1.3B."""
    if short := re.fullmatch(r"([\d.]+) ?([KMB])", cell.upper()):
        return round(number(f"{short[1]}e{3 * ' KMB'.index(short[2])}", ".") or 0)
    values = [value for mark in ".," if (value := number(cell, mark)) and value.is_integer()]
    return int(values[0]) if values else None


def _scaling(row: _Row, counts: _Counts) -> Literal["weak", "strong"]:
    """Strong where it is the global batch, and not each GPU's, that other counts share."""
    if said := re.search(r"\b(strong|weak)\b", row.words["scaling"].lower()):
        return "strong" if said[1] == "strong" else "weak"
    if row.batch is None:
        return "strong" if "strong scaling" in row.words["model"].lower() else "weak"
    weak, strong = (len(counts[batch]) > 1 for batch in row.batches)
    return "strong" if strong and not weak else "weak"


def _record(row: _Row, scaling: Literal["weak", "strong"], source: str) -> Train:
    words, unit, rate = row.words, row.words["unit"], row.throughput
    if re.search(r"per.gpu|/ ?gpu", unit.lower()):
        unit, rate = re.sub(r"(?i) ?(per.gpu|/ ?gpu)", "", unit), rate * row.gpus
    if re.match(r"(steps?|it(er(ation)?s?)?|batch(es)?)\b", unit.lower()):
        if not row.global_batch:  # steps a second stay level when scaling is perfect
            raise UsageError(f"{source}, line {row.line}: {unit} needs a per_gpu_batch column")
        unit, rate = "samples/s", rate * row.global_batch
    tokens = unit.lower().startswith(("tok", "word"))

    what = " ".join(filter(None, (words[name] for name in ("model", "precision", "strategy"))))
    parts = [what or "an unnamed model"]
    if row.batch:
        weak = scaling == "weak"
        parts.append(f"batch {row.batch:g} a rank" if weak else f"global batch {row.global_batch}")
    parts += [f"in {unit}"] * (unit not in ("", "samples/s"))
    fabric = words["interconnect"]
    return Train(
        origin="imported",
        world_size=row.gpus,
        nodes=row.counts.get("nodes"),
        fabric=(fabric.lower() if fabric.isalpha() else fabric) or None,
        workload=", ".join([*parts, f"on {words['gpu'] or 'an unknown device'}"]),
        scaling=scaling,
        batch_size=int(row.batch) if row.batch and row.batch == int(row.batch) else None,
        global_batch_size=row.global_batch,
        precision=words["precision"] or None,
        strategy=words["strategy"].lower() or None,
        parameters=row.counts.get("params"),
        unit=unit or None,
        samples_per_s=rate,
        tokens_per_s=rate if tokens else None,
        # A batch counts sequences, so it gives no step time from tokens or from an unknown unit.
        step_time_s=row.global_batch / rate if row.global_batch and unit and not tokens else None,
    )


def _repeats(records: list[Train], rows: list[_Row]) -> list[str]:
    """They may differ in a column that is not read."""
    first: dict[object, int] = {}
    for record, row in zip(records, rows, strict=True):
        point = record.workload, record.fabric, record.world_size, record.nodes
        if (earlier := first.setdefault(point, row.line)) != row.line:
            return [
                f"rows such as lines {earlier} and {row.line} are taken as repeats and averaged: "
                "if they differ, say how in the model column"
            ]
    return []
