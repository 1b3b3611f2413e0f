"""Whether what a run will import is there. Only a run on this machine can be asked beforehand."""

import subprocess
import sys
from functools import cache
from importlib.util import find_spec

from scaling.config.settings import Settings
from scaling.errors import UsageError


def check_imports(settings: Settings) -> None:
    if settings.launcher != "local" or settings.emulate.gpu:
        return
    if settings.precision == "fp8" and not find_spec("torchao"):
        raise UsageError("precision=fp8 needs torchao: pip install 'scaling-testbed[fp8]'")
    if settings.model.family == "own" and (problem := _problem_with(settings.model.name)):
        raise UsageError(problem)


@cache
def _problem_with(model: str) -> str | None:
    """In a process of its own, since a model imports torch."""
    command = [sys.executable, "-m", "scaling.models.own", model]
    tried = subprocess.run(command, capture_output=True, text=True)
    said = tried.stderr.strip() or f"importing model={model} ended with status {tried.returncode}"
    return said.splitlines()[-1] if tried.returncode else None
