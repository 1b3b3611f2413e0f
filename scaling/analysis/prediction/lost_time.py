"""A step's time at any scale, from nothing but its time at a few.

What a step takes beyond the smallest run's compute is read as a ring all-reduce, partly hidden by
the backward pass. Any loss that a ring does not explain is taken to recur at every doubling.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaling.analysis.prediction.algorithms import Estimate
from scaling.records.bandwidth import BUS_FACTORS

_RING = BUS_FACTORS["all_reduce"]
_HIDES = 0.5  # of compute: backward is two thirds of it, and no bucket is ready at its start
_LAST = 1 / 3  # of the ring: the last buckets, which come too late to be hidden
_DOUBT, _FASTER, _SLOWER = 1.02, 1.01, 1.03  # the last two for each doubling away from the data


class Step(NamedTuple):
    ranks: int
    time_s: float  # in any unit, so long as all steps share it
    crosses_nodes: bool


def step_time(baseline: Step, alike: Sequence[Step], ranks: int, strong: bool) -> Estimate:
    """`alike` are the steps over the links that `ranks` would use, smallest first."""
    nearest, *others = sorted(alike, key=lambda step: abs(math.log(ranks / step.ranks)))
    away = abs(math.log2(ranks / nearest.ranks))

    def work(count: int) -> float:
        return nearest.ranks / count if strong else 1

    exposed_s = _exposed_s(baseline, nearest, work(baseline.ranks), baseline in alike)
    compute_s = nearest.time_s - exposed_s
    ring_s = min(exposed_s / _LAST, exposed_s + _HIDES * compute_s)

    def level(count: int) -> float:
        return compute_s * work(count) + exposed_s

    def by_ring(count: int) -> float:
        own_s, there_s = compute_s * work(count), ring_s * _RING(count) / _RING(nearest.ranks)
        return own_s + max(_LAST * there_s, there_s - _HIDES * own_s)

    time_s = by_ring(ranks)
    if alike[0].ranks < ranks < alike[-1].ranks:
        # Between two measured scales, the ring's misses at both are shared out.
        misses = [step.time_s / by_ring(step.ranks) for step in alike]
        time_s *= float(np.interp(math.log(ranks), np.log([s.ranks for s in alike]), misses))
    elif ranks > nearest.ranks:
        # Part of a loss is DDP's own fixed cost, and inside a node often most of it. So only half
        # of the ring's growth counts there, or wherever two scales do not show that it grows.
        grows, recurring_s = nearest.crosses_nodes, 0.0
        if others:
            before = others[0]
            grows = before.time_s < (level(before.ranks) + by_ring(before.ranks)) / 2
            unexplained_s = max(0, by_ring(before.ranks) - before.time_s)
            recurring_s = unexplained_s / math.log2(nearest.ranks / before.ranks)
        time_s = time_s if grows else (time_s + level(ranks)) / 2
        # Such as waiting for the slowest rank, which is in proportion to the compute.
        time_s += recurring_s * away * work(ranks)

    # From no more loss than was measured, to twice the growth.
    low_s, high_s = sorted([time_s, level(ranks)])
    return Estimate(
        time_s, low_s / _DOUBT / _FASTER**away, (2 * high_s - low_s) * _DOUBT * _SLOWER**away
    )


def _exposed_s(baseline: Step, step: Step, baseline_work: float, same_links: bool) -> float:
    lost_s = max(0, step.time_s - baseline.time_s / baseline_work)
    if not (same_links and lost_s):
        return lost_s
    # The baseline has its own share of the same ring. Rings of like size differ so little that
    # noise could make the whole step of it, so it is not taken above half.
    own = _RING(baseline.ranks) / baseline_work / _RING(step.ranks)
    return max(lost_s, min(lost_s / (1 - own), step.time_s / 2))
