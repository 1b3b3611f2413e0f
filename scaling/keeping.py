"""A run's result on its way to the disk and the terminal, whichever thread or rank ends it."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from scaling.config.settings import Settings
from scaling.files import replace_text
from scaling.messages import say
from scaling.records import storage
from scaling.records.runs import Run, Train
from scaling.records.secrets import withheld
from scaling.report import wandb
from scaling.report.terminal import RunPrinter
from scaling.runtime.launch import Launch, meeting_point

# Room for the cause, which is given up when the run fails: it may fail because the disk is full.
_RESERVE, _RESERVE_BYTES = ".reserve", 16384
_INTERIM = " (not every rank had been heard)"


def folder_for(record: Run, settings: Settings) -> Path:
    return Path(settings.out or f"results/{record.id}").expanduser()


def claim(record: Run, out: Path) -> str | None:
    if refusal := storage.claim(record, out):
        return refusal
    with suppress(OSError):
        (out / _RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))  # which no file system shrinks
    return None


class Keeper:
    """Every rank has one. Rank 0's saves the result, and any other's only a cause beside it."""

    def __init__(self, launch: Launch, settings: Settings, blank: Callable[[], Run]) -> None:
        """`blank` makes the record of a run that fails before it has one."""
        self._launch, self._settings, self._blank = launch, settings, blank
        self._kept: tuple[Run, Path, RunPrinter] | None = None
        self._writing = threading.Lock()

    def keep(self, record: Run, out: Path) -> None:
        """Once rank 0 has claimed `out`."""
        self._kept = record, out, RunPrinter(record)

    def save(self) -> None:
        if self._kept and self._launch.rank == 0:
            record, out, printer = self._kept
            with self._writing:
                storage.save(record, out)
                printer.print_new()

    def finish(self) -> None:
        if self._kept and self._launch.rank == 0:
            record, out, printer = self._kept
            with self._writing:
                (out / _RESERVE).unlink(missing_ok=True)
                storage.save(record.model_copy(update={"status": "ok"}), out)
                record.status = "ok"
                printer.print_rest()
                say(f"Saved {out / storage.RESULT}")

    def discard(self) -> None:
        """For a run that is refused before it has measured anything."""
        if self._kept and self._launch.rank == 0:
            for name in (storage.RESULT, _RESERVE):
                (self._kept[1] / name).unlink(missing_ok=True)
        self._kept = None

    def tidy(self) -> None:
        """A plugin may have logged its key among NCCL's settings."""
        name = f"nccl/rank{self._launch.rank}.*log"
        for log in self._kept[1].glob(name) if self._kept else ():
            with suppress(OSError):
                text = log.read_text(encoding="utf-8", errors="replace")
                if withheld(text) != text:
                    replace_text(log, withheld(text))

    def upload(self) -> None:
        if self._kept and self._launch.rank == 0:
            wandb.try_upload([self._kept[0]], self._settings.wandb, self._kept[1], [])

    def host_of_first(self) -> str:
        if self._kept and (ranks := self._kept[0].ranks):
            return ranks[0].node or ranks[0].host
        return meeting_point(os.environ, self._launch)[0]

    def note(self, cause: str) -> None:
        if self._kept:
            with suppress(OSError):
                (self._kept[1] / _RESERVE).unlink(missing_ok=True)
                storage.blame(self._kept[1], withheld(cause) + _INTERIM)

    def fail(self, cause: str, agreed: bool, stopped: bool) -> None:
        cause = withheld(cause)
        if not self._kept:
            return self._fail_early(cause, agreed, stopped)
        record, out, printer = self._kept
        self._writing.acquire(timeout=10)  # for good. The main thread may be stuck on the disk
        if record.status == "ok":  # it is whole, and only the leaving went wrong
            return _say(cause)
        # The first cause stands: a rank that wakes up late would blame all the others.
        earlier = storage.cause_in(out)
        if agreed and earlier and earlier.endswith(_INTERIM):
            earlier = None
        with suppress(OSError):
            (out / _RESERVE).unlink(missing_ok=True)
            replace_text(out / storage.CAUSE, earlier or cause)
        if not earlier:
            _say(cause)
        if self._launch.rank == 0:
            record.status, record.error = "failed", earlier or cause
            if isinstance(record, Train) and "ran out of memory" in cause:
                record.out_of_memory = True
            saved = f"Saved {out / storage.RESULT}"
            try:
                storage.save(record, out)
            except OSError as error:
                saved = f"{out / storage.RESULT} has only the earlier points ({error.strerror})"
            with suppress(OSError):
                printer.print_rest()
                say(saved)
            if not stopped:
                self.upload()

    def _fail_early(self, cause: str, agreed: bool, stopped: bool) -> None:
        lowest = agreed or self._launch.rank <= 1
        if lowest or self._launch.local_rank == 0:
            _say(cause)
        if lowest and not stopped:
            record = self._blank()
            record.status, record.error = "failed", cause
            storage.claim(record, folder_for(record, self._settings))


def _say(cause: str) -> None:
    with suppress(OSError):  # the log may be on the disk that is full
        say(f"error: {cause}")
