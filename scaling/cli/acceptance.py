"""scaling study experiment=acceptance"""

from collections.abc import Sequence
from pathlib import Path

from scaling.analysis.acceptance import refused
from scaling.messages import say
from scaling.records.acceptance import Acceptance, Paid
from scaling.records.runs import Run
from scaling.records.storage import new_name
from scaling.report.text.acceptance import print_acceptance, write_acceptance
from scaling.study import acceptance

_STATUS = {"pass": 0, "fail": 1, "incomplete": 3}


def refuse(paid: Paid, reason: str, out: str | None, overrides: Sequence[str]) -> int:
    folder = Path(out or f"results/{new_name(acceptance.NAME)}").expanduser()
    return conclude(refused(paid, reason), [], folder, overrides)


def conclude(record: Acceptance, runs: Sequence[Run], out: Path, overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    record.command = ["scaling", "study", *(each for each in overrides if each[:4] != "out=")]
    write_acceptance(record, runs, out)
    print_acceptance(record)
    say(f"For the vendor: {out / 'acceptance.html'}")
    return _STATUS[record.verdict]
