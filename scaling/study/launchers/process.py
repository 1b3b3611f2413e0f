"""A job that is a process on this machine."""

import fcntl
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from scaling.config.overrides import written
from scaling.study.launchers import tether
from scaling.study.launchers.base import LOG, PlannedRun


class Command:
    def __init__(self, command: list[str], variables: dict[str, str], folder: Path) -> None:
        with (folder / LOG).open("ab") as log:
            _lock(log.fileno())
            self._tether = subprocess.Popen(
                [sys.executable, "-I", tether.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,
            )

    def poll(self) -> str | None:
        status = self._tether.poll()
        return None if status is None else f"exit status {status}"

    def cancel(self) -> None:
        self._tether.communicate()  # closes the pipe, and waits

    def fetch(self) -> None:
        self._tether.communicate()  # the files are in place already


class Process(Command):
    def __init__(self, arguments: list[str], run: PlannedRun, folder: Path) -> None:
        """Runs Python with `arguments`, followed by the run's overrides."""
        overrides = [*run.overrides, written("out", str(folder))]
        if "torch.distributed.run" in arguments:  # it reads them as templates
            overrides = [each.replace("$", "$$") for each in overrides]
        command = [sys.executable, *arguments, *overrides]
        super().__init__(command, os.environ | run.assignment.variables(), folder)


def outlast(folder: Path) -> None:
    """Wait for the processes of a study that was killed, which may still be writing here."""
    with (folder / LOG).open("ab") as log:
        _lock(log.fileno())


def _lock(descriptor: int) -> None:
    """Every process of a run inherits its log, and holds this lock until the last has gone."""
    with suppress(OSError):  # some cluster file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)
