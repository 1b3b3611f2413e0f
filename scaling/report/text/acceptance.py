"""An acceptance in the terminal, and as a page to send to the vendor."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from scaling import __version__
from scaling.analysis.diagnosis.evidence import ports_of
from scaling.analysis.diagnosis.odd import facts_of
from scaling.files import replace_text
from scaling.messages import counted
from scaling.records.acceptance import Acceptance
from scaling.records.runs import Run
from scaling.report.console import plain, some
from scaling.report.pages import render

_MOST_DETAILS = 8


def print_acceptance(record: Acceptance) -> None:
    print(f"# acceptance, {record.origin}: {_paid(record)}")
    for check in record.checks:
        lines = some(check.details, _MOST_DETAILS, hint="")
        print(plain(f"{check.name:<20}{check.outcome:<16}" + f"\n{'':36}".join(lines)))
    for finding in record.findings:
        if finding.severity != "info":
            print(plain(f"note: {finding.message} ({'; '.join(finding.evidence[:3])})"))
    print(f"\n{record.verdict.upper()}")


def write_acceptance(record: Acceptance, runs: Sequence[Run], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    replace_text(out / "acceptance.json", record.model_dump_json(indent=1) + "\n")
    first = next((run for run in runs if run.topology), None)
    nodes = first.topology or [] if first and not first.emulation else []
    page = render(
        "acceptance.html",
        record=record,
        paid=_paid(record),
        command=shlex.join(record.command or []),
        nodes=[(node, facts_of(node, set()), ports_of(node)) for node in nodes],
        versions={
            k: v for k, v in ((first and first.environment) or {}).items() if isinstance(v, str)
        },
        runs=runs,
        version=__version__,
    )
    replace_text(out / "acceptance.html", page)


def _paid(record: Acceptance) -> str:
    paid = record.paid
    ports = f" and {counted(paid.nics, 'RDMA port')}" * bool(paid.nics)
    return f"{counted(paid.nodes, 'node')}, each with {counted(paid.gpus, 'GPU')}{ports}"
