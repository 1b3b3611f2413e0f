"""Named marks in a rank's time. None of them waits for the device."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch

from scaling.runtime.timers import timer_for

STEP = "step"  # the mark that ends a step


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._timer = timer_for(device)
        self._names: list[str] = []
        self._lock = threading.Lock()  # a collective ends on a thread of its own
        self._timer.mark()

    def mark(self, name: str, *_: object) -> None:
        """Books the time since the last mark under `name`. A hook's arguments are ignored."""
        with self._lock:
            self._timer.mark()
            self._names.append(name)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        yield
        self.mark(name)

    def steps(self) -> list[dict[str, float]]:
        """For each step, the seconds booked under each name."""
        steps: list[dict[str, float]] = [defaultdict(float)]
        for name, seconds in zip(self._names, self._timer.intervals(), strict=True):
            steps[-1][name] += seconds
            if name == STEP:
                steps.append(defaultdict(float))
        return steps[:-1]

    def moments(self) -> dict[str, float]:
        """When each name was last marked, in seconds from the start."""
        return dict(zip(self._names, accumulate(self._timer.intervals()), strict=True))
