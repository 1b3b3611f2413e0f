"""Confidence intervals by Student's t, at 95% unless stated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self


@dataclass(frozen=True)
class Mean:
    value: float
    relative_variance: float  # of the mean, over the mean squared
    freedom: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        mean = fmean(values)
        # Not statistics.variance, whose exact fractions take seconds over a large run's samples.
        squares = math.fsum((value / mean - 1) ** 2 for value in values) if mean else 0
        return cls(mean, squares / (len(values) - 1) / len(values), len(values) - 1)


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the interval of the mean, as a share of the mean. One value has no interval."""
    if len(values) < 2:
        return None
    mean = Mean.of(values)
    return _t(mean.freedom, 0.95) * math.sqrt(mean.relative_variance)


def ratio_interval(above: Sequence[float], below: Sequence[float]) -> tuple[float, float] | None:
    if min(len(above), len(below)) < 2:
        return None
    return ratio_bounds(Mean.of(above), Mean.of(below), 0.95)


def ratio_bounds(above: Mean, below: Mean, confidence: float) -> tuple[float, float]:
    """Welch's interval, on the ratio's logarithm."""
    ratio, total = above.value / below.value, above.relative_variance + below.relative_variance
    doubt = sum(each.relative_variance**2 / each.freedom for each in (above, below))
    width = _t(total**2 / doubt if doubt else math.inf, confidence) * math.sqrt(total)
    spread = math.exp(min(width, 20))  # two launches and many points give absurd widths
    return ratio / spread, ratio * spread


def _t(freedom: float, confidence: float) -> float:
    from scipy.special import stdtrit  # slow to import, and most commands never need it

    return float(stdtrit(min(freedom, 1e6), (1 + confidence) / 2))
