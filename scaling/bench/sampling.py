"""How many samples a point gets. Rank 0 decides for all: ranks that disagree would deadlock."""

import math
import time
from collections.abc import Callable, Sequence

from scaling.analysis.samples import over_ranks
from scaling.config.settings import Sampling
from scaling.records.intervals import relative_half_width
from scaling.runtime.control import Control
from scaling.runtime.timers import Timing

_MOST_SAMPLES = 500  # bounds the size of a result


def calls_per_sample(call_s: float, settings: Sampling) -> int:
    """Fewer calls than asked for only where that many would overrun the time budget."""
    affordable = int(settings.seconds / settings.min_samples / max(call_s, 1e-9))
    return max(1, min(settings.calls, affordable))


def samples_wanted(samples_s: Sequence[float], spent_s: float, settings: Sampling) -> int:
    """How many more to take: none once the interval is tight or the time is spent."""
    taken = len(samples_s)
    if taken < settings.min_samples:
        return settings.min_samples - taken
    width = relative_half_width(samples_s) or 0
    if width <= settings.interval:
        return 0
    # The interval narrows with the root of the count. Its estimate is rough, so go in steps.
    needed = math.ceil(taken * (width / max(settings.interval, 1e-6)) ** 2) - taken
    affordable = int((settings.seconds - spent_s) / (spent_s / taken))
    return max(0, min(needed, math.ceil(taken / 2), affordable, _MOST_SAMPLES - taken))


def take_samples(
    sample: Callable[[], Timing], control: Control, groups: list[list[int]], settings: Sampling
) -> list[Timing]:
    """This rank's samples. Every group goes on for as long as any group wants more."""
    by_rank: dict[int, list[float]] = {}
    began = time.perf_counter()

    def decide(fresh: list[list[float]]) -> int:
        for rank, values in enumerate(fresh):
            by_rank.setdefault(rank, []).extend(values)
        spent_s = time.perf_counter() - began
        return max(
            samples_wanted(over_ranks([by_rank[rank] for rank in members]), spent_s, settings)
            for members in groups
        )

    taken, wanted = [], settings.min_samples
    while wanted:
        fresh = [sample() for _ in range(wanted)]
        taken += fresh
        wanted = control.agree([each.elapsed_s for each in fresh], decide)
    return taken
