"""Runs on this machine, over emulated links."""

import subprocess
import sys
from functools import cached_property
from pathlib import Path

from scaling.analysis.blank import emulated_gpu
from scaling.config.limits import Device
from scaling.config.settings import Settings
from scaling.errors import UsageError
from scaling.study.launchers import namespaces
from scaling.study.launchers.base import Job, Layout, PlannedRun
from scaling.study.launchers.local import ask_torch
from scaling.study.launchers.process import Process, outlast
from scaling.study.launchers.stretch import emulated_layout


class Emulated:
    @cached_property
    def _refusal(self) -> str | None:
        tried = subprocess.run(
            [sys.executable, "-I", namespaces.__file__], capture_output=True, text=True
        )
        return tried.stderr.strip() if tried.returncode else None

    @cached_property
    def _cpu(self) -> Device:
        return ask_torch().cpu

    def device(self, settings: Settings) -> Device:
        return emulated_gpu(settings.emulate.gpu) if settings.emulate.gpu else self._cpu

    def default_ranks(self, settings: Settings) -> list[int]:
        return [1, 2, 4, 8]

    def layout(self, settings: Settings, ranks: int) -> Layout:
        if settings.launcher != "local":
            raise UsageError("emulation runs only with launcher=local")
        if self._refusal:
            raise UsageError(
                f"emulation needs unprivileged network namespaces, and they cannot be had here "
                f"({self._refusal}): see docs/emulation.md"
            )
        return emulated_layout(settings, ranks)

    def find(self, run: PlannedRun, folder: Path) -> Job | None:
        outlast(folder)
        return None

    def start(self, run: PlannedRun, folder: Path) -> Job:
        arguments = ["-m", "scaling.emulator", run.program, str(run.layout.ranks_per_node)]
        return Process(arguments, run, folder)
