"""A diagnosis in the terminal."""

import shutil
import textwrap

from scaling.analysis.grouping import grouped
from scaling.messages import counted
from scaling.records.findings import Diagnosis, Finding
from scaling.report.console import plain

_MOST_LISTED = 12


def print_diagnosis(diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        _print_finding(finding)
    if diagnosis.unchecked:
        print("Not checked")
    for same in grouped(diagnosis.unchecked, lambda each: each.needs):
        _wrapped(f"{', '.join(each.id for each in same)}: needs {same[0].needs}", "  ")
    severities = [each.severity for each in diagnosis.findings]
    counts = [counted(severities.count(each), each) for each in ("error", "warning")]
    made = counted(len(diagnosis.checked), "check")
    print(f"\n{' and '.join(counts)} from {made}; {len(diagnosis.unchecked)} could not be made.")


def _print_finding(finding: Finding) -> None:
    _wrapped(f"{finding.severity.upper()} {finding.id}: {finding.message}", "")
    _wrapped(", ".join(_some(finding.sources)), "  in:  ")
    for line in _some(finding.evidence):
        _wrapped(line, "  - ")
    print(plain(f"  fix: {finding.fix}\n"))  # on one line, so that a command can be copied


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + [f"and {more} more, which --json lists"] * (more > 0)


def _wrapped(text: str, lead: str) -> None:
    lines = textwrap.wrap(
        plain(text),
        shutil.get_terminal_size((10_000, 0)).columns,
        initial_indent=lead,
        subsequent_indent=" " * max(4, len(lead)),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(*lines, sep="\n")
