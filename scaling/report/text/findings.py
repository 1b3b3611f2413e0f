"""A diagnosis in the terminal."""

import shutil
import textwrap

from scaling.analysis.grouping import grouped
from scaling.messages import counted
from scaling.records.findings import Diagnosis, Finding
from scaling.report.console import plain, some

_MOST_IN_FULL = 4  # with one id and fix: a thousand ranks may give hundreds


def print_diagnosis(diagnosis: Diagnosis) -> None:
    for alike in grouped(diagnosis.findings, lambda each: (each.severity, each.id, each.fix)):
        in_full = 1 if len(alike) > _MOST_IN_FULL else len(alike)
        for finding in alike[:in_full]:
            _print_finding(finding)
        if rest := alike[in_full:]:
            _wrapped(f"{rest[0].severity.upper()} {rest[0].id}: {len(rest):,} more like these", "")
            for message in some([each.message for each in rest]):
                _wrapped(message, "  - ")
            print()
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
    _wrapped(", ".join(some(finding.sources)), "  in:  ")
    for line in some(finding.evidence):
        _wrapped(line, "  - ")
    print(plain(f"  fix: {finding.fix}\n"))  # on one line, so that a command can be copied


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
