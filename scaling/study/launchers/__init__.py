"""Where runs start."""

from collections.abc import Callable
from functools import cache

from scaling.config.settings import Settings
from scaling.study.launchers.base import Launcher
from scaling.study.launchers.emulated import Emulated
from scaling.study.launchers.kubernetes import Kubernetes
from scaling.study.launchers.local import Local
from scaling.study.launchers.slurm import Slurm

LAUNCHERS: dict[str, Callable[[], Launcher]] = {
    "local": Local,
    "emulated": Emulated,
    "slurm": Slurm,
    "kubernetes": Kubernetes,
}


def launcher_for(settings: Settings) -> Launcher:
    return _named("emulated" if settings.emulate.on else settings.launcher)


@cache
def _named(name: str) -> Launcher:
    return LAUNCHERS[name]()
