"""How many samples a point gets. Rank 0 decides for all: ranks that disagree would deadlock."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from scaling.config.settings import Sampling
from scaling.records.intervals import relative_half_width
from scaling.runtime.control import Control

_MOST_SAMPLES = 200  # bounds the size of a result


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
    sample: Callable[[], float], calls: int, control: Control, settings: Sampling
) -> list[list[float]]:
    """Each rank's samples, on rank 0. `sample` gives the mean time of `calls` calls."""
    by_rank: dict[int, list[float]] = {}

    def decide(fresh: list[list[float]]) -> int:
        for rank, values in enumerate(fresh):
            by_rank.setdefault(rank, []).extend(values)
        means = [fmean(each) for each in zip(*by_rank.values(), strict=True)]
        return samples_wanted(means, sum(means) * calls, settings)

    wanted = settings.min_samples
    while wanted:
        wanted = control.agree([sample() for _ in range(wanted)], decide)
    return list(by_rank.values())
