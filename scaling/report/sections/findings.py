"""What `scaling doctor` finds in the same records."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import get_args

from scaling.analysis.diagnosis import diagnose
from scaling.analysis.grouping import grouped
from scaling.messages import counted
from scaling.records.base import Record
from scaling.records.findings import Finding, Severity
from scaling.report.console import Table
from scaling.report.section import Section
from scaling.report.wording import listed, some

_HEADERS = ["severity", "what was found", "what to do"]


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
    notes = [each for each in found if each.severity == "info"]
    unchecked = [[each.id, each.needs] for each in real.unchecked if each.id not in checked]

    errors = sum(each.severity == "error" for each in faults)
    counts = f"{counted(errors, 'error')} and {counted(len(faults) - errors, 'warning')}"
    made = f"{counted(len(checked), 'check')}; {len(unchecked)} more could not be made"
    tables = [_table("Errors and warnings", faults), _table("Worth knowing", notes)]
    details = [
        Table("Every finding", _HEADERS, [_row([each], 12) for each in found], left=3),
        Table("Checks that could not be made", ["check", "needs"], unchecked),
    ]
    # A run that failed is under "What is missing", and a run's caveat has no fix of its own.
    worst = [each for each in faults if each.id != "run-failed"] or faults
    return Section(
        "Findings",
        sentences=[f"{counts} from {made}." if faults else f"No error or warning from {made}."],
        tables=[table for table in tables if table.rows],
        opening=f"{counts}. The gravest: {worst[0].message}{_where(worst[0])}." if worst else "",
        advice=f"For the gravest finding: {worst[0].fix}" if worst else "",
        details=[table for table in details if table.rows],
    )


def _table(title: str, findings: list[Finding]) -> Table:
    """Findings with one fix share a row, so that a hundred slow nodes do not take a hundred."""
    alike = grouped(findings, lambda each: (each.id, each.severity, each.fix))
    return Table(title, _HEADERS, [_row(same, 2) for same in alike], left=3)


def _row(same: list[Finding], most: int) -> list[str]:
    first = same[0]
    lines = [first.message + _where(first), *some(first.evidence, most)]
    lines += [f"{len(same) - 1:,} more like it are under “Every finding”."] * (len(same) > 1)
    return [first.severity, "\n".join(lines), first.fix]


def _where(finding: Finding) -> str:
    names = [PurePath(each).name for each in finding.sources]
    return f" ({listed(names, 2)})" * bool(names)
