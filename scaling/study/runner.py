"""Takes a plan's runs one at a time, so that none disturbs another, and skips those done."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from scaling.analysis.blank import blank_record
from scaling.errors import UsageError
from scaling.files import FULL_DISK, replace_text
from scaling.records import storage
from scaling.records.runs import Run
from scaling.records.secrets import withheld
from scaling.study.launchers.base import LOG, PlannedRun
from scaling.study.plan import PLAN, Plan
from scaling.study.progress import Progress
from scaling.study.stopping import signals_as_interrupts

# Written once the study has seen a run end. A run that failed without it may only have been
# caught in the study's own death, and is started again.
_ENDED = "ended.txt"
_POLL_S = 0.05
_ROOM_BYTES = 2**16
_MAKE_ROOM = ": make room, and give the same out again to go on"


def folder_of(plan: Plan, run: PlannedRun) -> Path:
    return plan.out / "runs" / run.id


def finished(folder: Path) -> Run | None:
    result = _result(folder)
    return result if result and (result.status == "ok" or (folder / _ENDED).exists()) else None


def run_study(plan: Plan) -> list[Run]:
    """The result of every planned run, failed ones too."""
    with alone_in(plan.out):
        replace_text(plan.out / PLAN, plan.to_json() + "\n")
        done = {run.id: result for run in plan.runs if (result := finished(folder_of(plan, run)))}
        with Progress(len(plan.runs), len(done)) as progress:
            for run in plan.runs:
                if run.id not in done:
                    progress.starting(run)
                    done[run.id] = execute(run, folder_of(plan, run))
                    progress.ended(run, done[run.id])
    return list(done.values())


def execute(run: PlannedRun, folder: Path) -> Run:
    folder.mkdir(parents=True, exist_ok=True)
    job = run.launcher.find(run, folder)
    if job is None:
        if problem := _no_room(folder):
            raise UsageError(problem + _MAKE_ROOM)
        for stale in (storage.RESULT, storage.CAUSE, _ENDED, LOG):
            (folder / stale).unlink(missing_ok=True)
        job = run.launcher.start(run, folder)
    try:
        while (outcome := job.poll()) is None:
            time.sleep(_POLL_S)
    except BaseException:
        job.cancel()
        raise
    job.fetch()
    result = _result(folder) or _never_started(run)
    if result.status != "ok":
        result.status, result.error = "failed", result.error or _cause(outcome, folder)
        # A full disk says nothing of the run, which is taken again when the study resumes.
        if problem := result.error if FULL_DISK in result.error else _no_room(folder):
            job.cancel()  # so that it is not found again
            raise UsageError(problem + _MAKE_ROOM)
        storage.save(result, folder)
    replace_text(folder / _ENDED, outcome + "\n")
    return result


@contextmanager
def alone_in(out: Path) -> Iterator[None]:
    if (out / storage.RESULT).exists():
        raise UsageError(f"{out} already holds a single run's result: give another out")
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another study is writing to {out}: wait, or give another out") from None
    with lock, signals_as_interrupts():
        yield


def _no_room(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:  # only writing tells of a quota
            probe.write(bytes(_ROOM_BYTES))
    except OSError as refusal:
        return f"cannot write to {folder} ({refusal.strerror})"
    return None


def _result(folder: Path) -> Run | None:
    path = folder / storage.RESULT
    records = storage.load(path) if path.exists() else []
    return next((each for each in records if isinstance(each, Run)), None)


def _never_started(run: PlannedRun) -> Run:
    device = run.launcher.device(run.settings)
    record = blank_record(run.program, run.settings, run.assignment, [device], run.layout.ranks)
    record.nodes = run.layout.nodes
    return record


def _cause(outcome: str, folder: Path) -> str:
    log = folder / LOG
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    said = [line.partition("error: ")[2] for line in lines if line.startswith("error: ")]
    unknown = f"the run ended early ({outcome}): see {LOG} in its folder"
    return withheld(storage.cause_in(folder) or (said[-1] if said else unknown))
