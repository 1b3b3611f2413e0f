"""A study's progress on standard error: a bar on a terminal, and a line for each run anywhere."""

import time
from typing import Self

from rich import progress
from rich.console import Console

from scaling.messages import counted
from scaling.records.runs import Run
from scaling.report.terminal import headline
from scaling.study.launchers.base import PlannedRun


def describe(run: PlannedRun) -> str:
    words = [run.program, counted(run.layout.ranks, "rank")]
    words += [counted(run.layout.nodes, "node")] if run.layout.nodes > 1 else []
    fabric = run.settings.fabric if run.settings.fabric != "auto" else ""
    words += [f"emulated {fabric}".strip() if run.layout.emulation else fabric]
    words += [f"{key}={value}" for key, value in (run.assignment.variant or {}).items()]
    return ", ".join(filter(None, words))


class Progress:
    def __init__(self, total: int, done: int) -> None:
        self._total, self._done, self._done_before = total, done, done
        self._began = time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,  # drawing would take a core from the run being timed
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._done:
            self._console.print(f"{self._done} of {self._total} runs are done already")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def starting(self, run: PlannedRun) -> None:
        text = describe(run) + self._left()
        self._bar.update(self._task, description=text, completed=self._done, refresh=True)

    def ended(self, run: PlannedRun, result: Run) -> None:
        self._done += 1
        left = self._left() if self._bar.disable else ""
        self._console.print(
            f"[{self._done}/{self._total}] {describe(run)}: {headline(result)}{left}"
        )
        for warning in result.warnings:
            self._console.print(f"  warning: {warning}")

    def _left(self) -> str:
        ran, remaining = self._done - self._done_before, self._total - self._done
        if not ran or not remaining:
            return ""
        minutes, seconds = divmod(round((time.monotonic() - self._began) / ran * remaining), 60)
        return f" ({minutes}:{seconds:02} left)"
