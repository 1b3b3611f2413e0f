"""Runs that failed, were cut short, or came with a warning."""

from collections.abc import Sequence

from scaling.messages import counted
from scaling.records.base import Record
from scaling.records.runs import Run
from scaling.report.section import Section
from scaling.report.tables import trouble_tables
from scaling.report.wording import listed


def section(records: Sequence[Record]) -> Section | None:
    runs = [each for each in records if isinstance(each, Run)]
    statuses = [run.status for run in runs]
    if not (tables := trouble_tables(runs)):
        return None
    what = {"failed": "failed", "partial": "did not finish"}
    counts = [f"{statuses.count(each)} {what[each]}" for each in what if each in statuses]
    return Section(
        "Failed and partial runs",
        tables=tables,
        guide="A failed run is in no curve. A sweep that was cut short keeps the sizes it finished.",
        opening=f"Of {counted(len(runs), 'run')}, {listed(counts)}.",
    )
