"""What `scaling doctor` finds in the same records."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from scaling.analysis.diagnosis import diagnose
from scaling.analysis.diagnosis.evidence import named
from scaling.analysis.grouping import grouped
from scaling.messages import counted
from scaling.records.base import Record
from scaling.records.findings import Finding, Severity
from scaling.records.runs import Run
from scaling.report.console import Table, some
from scaling.report.sections.base import Section
from scaling.report.wording import as_sentence, listed

_HEADERS = ["severity", "what was found", "what to do"]
_OF_THE_RUN = ("run-failed", "single-rank")
_SAID_ELSEWHERE = ("run-failed", "run-warning", "low-efficiency")


def section(records: Sequence[Record]) -> Section | None:
    real = diagnose([each for each in records if each.origin in ("measured", "imported")])
    emulated = diagnose([each for each in records if each.origin == "emulated"])
    checked = {*real.checked, *emulated.checked}
    if not checked:
        return None
    found = real.findings + [
        each.model_copy(update={"message": f"in emulation, {each.message}"})
        for each in emulated.findings
    ]
    found.sort(key=lambda each: get_args(Severity).index(each.severity))
    faults = [each for each in found if each.severity != "info"]
    notes = [each for each in found if each.severity == "info" and each.id not in _SAID_ELSEWHERE]
    unchecked = [[each.id, each.needs] for each in real.unchecked if each.id not in checked]

    counts = listed(
        [counted(count, name) for name, count in Counter(each.severity for each in faults).items()]
    )
    made = f"{counted(len(checked), 'check')}; {len(unchecked)} more could not be made"
    tables = [_table("Errors and warnings", faults), _table("Worth knowing", notes)]
    tables = [table for table in tables if table.rows]
    details = [
        Table("Every finding", _HEADERS, [_row([each], 12) for each in found], left=3),
        Table("Checks that could not be made", ["check", "needs"], unchecked),
    ]
    # The opening tells of a failed run by itself, with its cause.
    failed = {named(run) for run in records if isinstance(run, Run) and run.status == "failed"}
    others = [f for f in faults if f.id != "run-failed" or not failed.issuperset(f.sources)]
    # What is wrong with the machines comes before what went wrong in a run.
    others.sort(key=lambda each: (each.severity != "error", each.id in _OF_THE_RUN))
    first = [as_sentence(same[0].message) for same in grouped(others, lambda each: each.id)[:2]]
    rest = ["The rest are under Findings."] * (len(first) < len(faults))
    opening = [" ".join([f"{counts}.", *first, *rest])] * bool(others)
    summary = f"{counts} from {made}." if faults else f"No fault was found by {made}."
    return Section(
        "Findings",
        sentences=[summary],
        tables=tables[:1],
        opening=opening if faults else [summary],
        advice="Begin with the first fault. " * (len(faults) > 1) + others[0].fix if others else "",
        details=tables[1:] + [table for table in details if table.rows],
    )


def _table(title: str, findings: list[Finding]) -> Table:
    """Findings with one fix share a row, so that a hundred slow nodes do not take a hundred."""
    alike = grouped(findings, lambda each: (each.id, each.severity, each.fix))
    return Table(title, _HEADERS, [_row(same, 2) for same in alike], left=3)


def _row(same: list[Finding], most: int) -> list[str]:
    first, *others = same
    lines = [as_sentence(first.message), *some(first.evidence, most, hint="")]
    lines += [f"Seen in {listed(first.sources, most)}."] * bool(first.sources)
    lines += [f"“Every finding” has {len(others):,} more like it."] * bool(others)
    return [first.severity, "\n".join(lines), first.fix]
