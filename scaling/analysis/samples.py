"""The statistics of one point, from every rank's samples."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from scaling.records.intervals import relative_half_width

# A device that finishes this soon after the host has queued its last call was waiting for calls.
_LAUNCH_BOUND = 0.8


def over_ranks(samples_s: Sequence[Sequence[float]]) -> list[float]:
    """Each sample's mean over the ranks."""
    return [fmean(sample) for sample in zip(*samples_s, strict=True)]


def timing_fields(samples_s: list[list[float]], enqueue_s: float | None) -> dict[str, Any]:
    means, ranks = over_ranks(samples_s), [fmean(rank) for rank in samples_s]
    # As in nccl-tests' -I: a sample has taken as long as its slowest rank.
    slowest = sorted(map(max, zip(*samples_s, strict=True)))
    time_s = fmean(means)
    return {
        "time_s": time_s,
        "time_interval": relative_half_width(means),
        "time_p50_s": slowest[len(slowest) // 2],
        "time_p95_s": slowest[math.ceil(0.95 * len(slowest)) - 1],
        "time_p99_s": slowest[math.ceil(0.99 * len(slowest)) - 1],
        "fastest_rank_s": min(ranks),
        "slowest_rank_s": max(ranks),
        "enqueue_s": enqueue_s,
        "launch_bound": None if enqueue_s is None else enqueue_s >= _LAUNCH_BOUND * time_s,
        "samples_s": samples_s,
    }
