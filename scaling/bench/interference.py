"""How much a collective and a matrix product slow each other when they overlap."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from statistics import fmean

import numpy as np
import torch

from scaling.bench.matmul import busy_matmul
from scaling.bench.ops import Call
from scaling.runtime.timers import timer_for
from scaling.runtime.world import World


class Overlap:
    """The product runs on a thread, and on a GPU a stream, of its own."""

    def __init__(self, world: World, seconds: float) -> None:
        self._world, self._seconds = world, seconds
        self._stream = torch.cuda.Stream() if world.on_gpu else None
        self._matmul = busy_matmul(world.device)[0]
        self._thread = ThreadPoolExecutor(1)
        world.barrier()
        self._thread.submit(self._matmuls, 2).result()  # cuBLAS sets up each thread and stream

    def measure(self, calls: Sequence[Call], calls_made: int) -> dict[str, float]:
        """The seconds for a collective and for a product, alone and together, on this rank."""
        world = self._world
        world.barrier()
        guesses = min(self._run(calls, 2)), min(self._thread.submit(self._matmuls, 2).result())
        # Alone, each would last the same time.
        batches, products = (
            max(3, math.ceil(self._seconds / world.control.agree(guess, max))) for guess in guesses
        )
        world.barrier()
        collective_alone = self._run(calls, batches)
        world.barrier()
        matmul_alone = self._thread.submit(self._matmuls, products).result()
        world.barrier()
        pending = self._thread.submit(self._matmuls, products)
        collective, matmul = while_both_ran(self._run(calls, batches), pending.result())
        return {
            "collective_alone_s": fmean(collective_alone) / calls_made,
            "collective_together_s": collective / calls_made,
            "matmul_alone_s": fmean(matmul_alone),
            "matmul_together_s": matmul,
        }

    def _matmuls(self, times: int) -> list[float]:
        if self._stream:
            torch.cuda.set_device(self._world.device)  # each thread has its own
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            return self._run([self._matmul], times)

    def _run(self, calls: Sequence[Call], times: int) -> list[float]:
        timer = timer_for(self._world.device)
        timer.mark()
        for _ in range(times):
            for call in calls:
                call()
            timer.mark()
        return timer.intervals()


def while_both_ran(one: Sequence[float], other: Sequence[float]) -> tuple[float, float]:
    """The mean step of two series that began together, up to the end of the shorter."""
    window = min(sum(one), sum(other))

    def mean_step(steps: Sequence[float]) -> float:
        return window / float(np.interp(window, np.cumsum([0, *steps]), range(len(steps) + 1)))

    return mean_step(one), mean_step(other)
