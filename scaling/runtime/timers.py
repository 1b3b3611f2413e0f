"""One way to time work on either device."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from scaling.runtime.world import World


class HostTimer:
    """For the CPU, where work is done when the call returns."""

    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        return [end - start for start, end in pairwise(self._marks)]


class CudaTimer:
    """A CUDA call returns once it is queued, so marks are events in the stream. None waits."""

    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []

    def mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._marks.append(event)

    def intervals(self) -> list[float]:
        self._marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]


def timer_for(device: torch.device) -> HostTimer | CudaTimer:
    return CudaTimer() if device.type == "cuda" else HostTimer()


class Timing(NamedTuple):
    elapsed_s: float
    host_s: float  # until the last call returned; on a GPU, the time spent queueing


def time_calls(world: World, calls: Sequence[Callable[[], object]]) -> Timing:
    """Calls that are queued back to back, from a barrier."""
    timer = timer_for(world.device)
    world.barrier()
    timer.mark()
    began = time.perf_counter()
    for call in calls:
        call()
    host_s = time.perf_counter() - began
    timer.mark()
    return Timing(timer.intervals()[0], host_s)
