"""Runs on this machine, through torchrun."""

import socket
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from scaling.config.limits import Device
from scaling.config.settings import Settings
from scaling.cores import usable_cores
from scaling.errors import UsageError
from scaling.hardware import fabrics
from scaling.hardware.discovery import discover
from scaling.messages import counted, say
from scaling.study.launchers.base import Job, Layout, PlannedRun, doublings
from scaling.study.launchers.process import Process, outlast

_MOST_CPU_RANKS = 8


class Found(BaseModel):
    cuda_problem: str | None
    cpu: Device
    gpus: list[Device]


def ask_torch() -> Found:
    """In a process of its own, so that the study holds no GPU."""
    asked = subprocess.run(
        [sys.executable, "-m", "scaling.runtime.devices"], capture_output=True, text=True
    )
    if asked.returncode:
        raise UsageError(f"torch does not start: {''.join(asked.stderr.splitlines()[-1:])}")
    return Found.model_validate_json(asked.stdout.splitlines()[-1])


class Local:
    def __init__(self) -> None:
        self._announced = False

    @cached_property
    def _found(self) -> Found:
        return ask_torch()

    def device(self, settings: Settings) -> Device:
        problem = self._found.cuda_problem
        if problem and settings.device == "cuda":
            raise UsageError(f"device=cuda, but {problem}")
        device = self._found.cpu if problem or settings.device == "cpu" else self._found.gpus[0]
        if settings.device == "auto" and not self._announced:
            say(f"device=auto chose {device.kind}: {problem or device.name}")
            self._announced = True
        return device

    def default_ranks(self, settings: Settings) -> list[int]:
        if self.device(settings).kind == "cuda":
            return doublings(len(self._found.gpus))
        return doublings(max(2, min(usable_cores() // settings.threads, _MOST_CPU_RANKS)))

    def layout(self, settings: Settings, ranks: int) -> Layout:
        gpus = len(self._found.gpus)
        if (settings.study.ranks_per_node or ranks) < ranks:
            raise UsageError("launcher=local has one node: raise study.ranks_per_node")
        if self.device(settings).kind == "cpu":
            if settings.fabric != "auto":
                raise UsageError("the CPU has no such fabric: emulate it with emulate.gpu=h100")
        elif ranks > gpus:
            raise UsageError(
                f"NCCL needs a GPU for each rank, and torch sees {counted(gpus, 'GPU')}"
            )
        elif reason := fabrics.lacking(settings.fabric, discover(), ranks, 1):
            raise UsageError(reason)
        return Layout(1, ranks)

    def find(self, run: PlannedRun, folder: Path) -> Job | None:
        outlast(folder)
        return None

    def start(self, run: PlannedRun, folder: Path) -> Job:
        program = ["-m", f"scaling.{run.program}"]
        if run.layout.ranks == 1:
            return Process(program, run, folder)
        # Not --standalone: that looks up the host's name, which often fails on a laptop.
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={run.layout.ranks}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
        return Process(torchrun + program, run, folder)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
