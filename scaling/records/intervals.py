"""95% confidence intervals by Student's t."""

import math
from collections.abc import Sequence
from statistics import fmean, variance


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the interval of the mean, as a share of the mean. One value has no interval."""
    if len(values) < 2:
        return None
    return _t(len(values) - 1) * math.sqrt(_relative_variance(values))


def ratio_interval(above: Sequence[float], below: Sequence[float]) -> tuple[float, float] | None:
    """The interval of mean(above) / mean(below): Welch's, on the ratio's logarithm."""
    if min(len(above), len(below)) < 2:
        return None
    ratio = fmean(above) / fmean(below)
    a, b = _relative_variance(above), _relative_variance(below)
    if not a + b:
        return ratio, ratio
    freedom = (a + b) ** 2 / (a**2 / (len(above) - 1) + b**2 / (len(below) - 1))
    spread = math.exp(_t(freedom) * math.sqrt(a + b))
    return ratio / spread, ratio * spread


def _relative_variance(values: Sequence[float]) -> float:
    """The variance of the mean, over the mean squared."""
    return variance(values) / len(values) / fmean(values) ** 2


def _t(freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and most commands never need it

    return float(stdtrit(freedom, 0.975))
