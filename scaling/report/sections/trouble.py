"""Runs that failed, were cut short, or came with a warning."""

from collections import Counter
from collections.abc import Sequence

from scaling.messages import counted
from scaling.records.base import Record, Status
from scaling.records.runs import Run
from scaling.report.console import Table
from scaling.report.sections.base import Section
from scaling.report.tables import titled, trouble_tables
from scaling.report.wording import listed

_ENDINGS: dict[Status, str] = {"failed": "failed", "partial": "did not finish"}


def section(records: Sequence[Record]) -> Section | None:
    runs = [each for each in records if isinstance(each, Run)]
    warned = dict.fromkeys((run.source or "", each) for run in runs for each in run.warnings)
    rows = [[titled(warning, source)] for source, warning in warned]
    tables = trouble_tables(runs) + [Table("Warnings that runs gave", ["warning"], rows)] * bool(
        rows
    )
    statuses = Counter(run.status for run in runs)
    counts = [f"{statuses[each]} {what}" for each, what in _ENDINGS.items() if statuses[each]]
    if not counts:
        return Section("Caveats", tables=tables) if tables else None
    return Section(
        "Failed and partial runs",
        tables=tables,
        guide="A failed run is in no curve. A partial sweep keeps the sizes that it finished.",
        opening=f"Of {counted(len(runs), 'run')}, {listed(counts)}.",
    )
