"""The one measurement that a process makes, however many loops or epochs feed it."""

from collections.abc import Callable
from typing import Protocol

from scaling.metering.stopwatch import Stopwatch


class Session(Protocol):
    stopwatch: Stopwatch

    def loop_began(self) -> None: ...

    def loop_ended(self) -> None: ...


_current: list[Session] = []


def current(otherwise: Callable[[], Session]) -> Session:
    """Under `scaling.script` the run's own, and else one made at the first loop."""
    if not _current:
        _current.append(otherwise())
    return _current[0]
