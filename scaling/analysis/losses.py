"""Efficiency lost, by cause: how much each part of the step has grown since the baseline."""

from dataclasses import dataclass
from statistics import fmean

from scaling.analysis.efficiency import Curve, Scale


@dataclass(frozen=True)
class Loss:
    scale: Scale
    by_cause: dict[str, float]  # sums to 1 - efficiency; a part that shrank is negative

    @property
    def total(self) -> float:
        return sum(self.by_cause.values())

    @property
    def main_cause(self) -> str:
        return max(self.by_cause, key=self.by_cause.__getitem__)


def losses(curve: Curve) -> list[Loss]:
    """At each rank count beyond the baseline, where both have a breakdown."""
    base, *others = curve.scales
    before = _mean_parts(base)
    found = []
    for scale in others:
        after = _mean_parts(scale)
        if before and after:
            # Under strong scaling a perfect step shrinks with the ranks, and so would each part.
            ideal = base.ranks / scale.ranks if curve.scaling == "strong" else 1
            step_s = sum(after.values())
            grown = {
                name: after.get(name, 0) - ideal * before.get(name, 0) for name in before | after
            }
            found.append(Loss(scale, {name: grown[name] / step_s for name in grown}))
    return found


def _mean_parts(scale: Scale) -> dict[str, float]:
    names = dict.fromkeys(name for each in scale.breakdowns_s for name in each)
    return {name: fmean(each.get(name, 0) for each in scale.breakdowns_s) for name in names}
