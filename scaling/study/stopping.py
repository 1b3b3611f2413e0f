"""Ctrl-C, a scheduler's SIGTERM and a closed terminal all stop a study in the same way."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_S = 5  # schedulers send several, which must not cut short the cancelling of a job


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Each of them raises KeyboardInterrupt."""
    raised_at = -math.inf

    def stop(*_: object) -> None:
        nonlocal raised_at
        if time.monotonic() - raised_at > _ECHO_S:
            raised_at = time.monotonic()
            raise KeyboardInterrupt

    names = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heeded = [name for name in names if signal.getsignal(name) != signal.SIG_IGN]  # nohup
    earlier = {name: signal.signal(name, stop) for name in heeded}
    try:
        yield
    finally:
        for name, handler in earlier.items():
            signal.signal(name, handler)
