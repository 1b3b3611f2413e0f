"""Results as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from scaling.analysis.efficiency import Curve
from scaling.records.base import Record
from scaling.records.links import Links
from scaling.records.runs import Collective, Interference, Point, Run

Row = dict[str, Any]

_EFFICIENCY = [
    *("workload", "variant", "scaling", "fabric", "origin", "ranks", "nodes", "baseline_ranks"),
    *("repeats", "samples_per_s", "speedup", "efficiency", "efficiency_low", "efficiency_high"),
    "oversubscribed",
]
_RUN = ["id", "kind", "status", "origin", "workload", "fabric", "world_size", "nodes"]
_POINT = [name for name in Point.model_fields if name not in ("samples_s", "interference")]
_POINT += Interference.model_fields
_PAIR = ["between", "a", "b", "path", "latency_s", "bandwidth_bytes_per_s"]
_TRAIN = ["step_time_s", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_bytes"]
_POINTS = [*_RUN, "op", *_POINT, *_TRAIN, *_PAIR, "error", "source"]


def efficiency_rows(curves: Iterable[Curve]) -> list[Row]:
    rows = []
    for curve in curves:
        for scale in curve.scales:
            low, high = scale.interval or (None, None)
            known = vars(curve) | vars(scale) | {"baseline_ranks": curve.baseline_ranks}
            known |= {"efficiency_low": low, "efficiency_high": high}
            rows.append({name: known[name] for name in _EFFICIENCY})
    return rows


def efficiency_csv(curves: Iterable[Curve]) -> str:
    return _csv(_EFFICIENCY, efficiency_rows(curves))


def runs_csv(records: Iterable[Record]) -> str:
    return _csv(_POINTS, point_rows(records))


def point_rows(records: Iterable[Record]) -> list[Row]:
    rows = []
    for record in records:
        if isinstance(record, Collective) and record.points:
            rows += [
                dict(record) | dict(point) | dict(point.interference or {})
                for point in record.points
            ]
        elif isinstance(record, Links) and record.pairs:
            rows += [dict(record) | dict(pair) for pair in record.pairs]
        elif isinstance(record, Run):
            rows.append(dict(record))
    return [{column: row.get(column) for column in _POINTS} for row in rows]


def _csv(columns: Sequence[str], rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if formula else value
