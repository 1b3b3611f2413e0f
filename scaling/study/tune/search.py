"""Which candidate to run next. Only numbers come in: nothing here knows what a setting is."""

import math
from collections.abc import Mapping
from statistics import fmean

# A candidate's place on each axis: a number where the values have an order, else a name.
Place = tuple[int | str, ...]
Times = Mapping[Place, float]

GAIN = 0.02  # a smaller one is not worth a changed setting, and is mostly noise
_DOUBT = 0.05  # how far the predictor may be wrong about a neighbour of a measured candidate


def leader(measured: Times) -> Place:
    """In the order of the runs, the default first. To take the lead needs a real gain."""
    best = next(iter(measured))
    for place, seconds in measured.items():
        if _beats(seconds, measured[best]):
            best = place
    return best


def next_trial(predicted: Times, measured: Times) -> Place | None:
    """`predicted` has every candidate that may run, the measured ones too. None ends the search.

    First comes whatever is expected to beat the leader. Then the predictor is checked, on each
    neighbour of the leader that it does not clearly rule out.
    """
    best = leader(measured)
    expected = {
        place: _expected(place, predicted, measured) for place in predicted if place not in measured
    }
    if promising := [place for place in expected if _beats(expected[place], measured[best])]:
        # Of those that are as good as equal, the one that changes least.
        enough_s = min(expected.values()) * (1 + GAIN / 2)
        equal = [place for place in promising if expected[place] <= enough_s]
        return min(equal, key=lambda place: (_distance(place, best), expected[place]))
    doubtful = [
        place
        for place in expected
        if _distance(place, best) == 1
        and predicted[place] < predicted[best] * (1 + _DOUBT)
        and not _in_vain_before(best, place, measured)
    ]
    return min(doubtful, key=expected.__getitem__, default=None)


def _beats(seconds: float, other_s: float) -> bool:
    return seconds * (1 + GAIN) < other_s


def _expected(place: Place, predicted: Times, measured: Times) -> float:
    """The prediction, corrected by its errors in the runs so far. The nearest count most."""
    errors = [math.log(seconds / predicted[each]) for each, seconds in measured.items()]
    weights = [_distance(place, each) ** -3 for each in measured]
    return predicted[place] * math.exp(fmean(errors, weights))


def _distance(one: Place, other: Place) -> int:
    return sum(
        abs(a - b) if isinstance(a, int) and isinstance(b, int) else a != b
        for a, b in zip(one, other, strict=True)
    )


def _in_vain_before(start: Place, end: Place, measured: Times) -> bool:
    """Whether this very step on one axis was taken from another candidate, and gained nothing."""
    (axis,) = (index for index in range(len(start)) if start[index] != end[index])
    return any(
        not _beats(measured[moved], seconds)
        for place, seconds in measured.items()
        if place[axis] == start[axis]
        and (moved := (*place[:axis], end[axis], *place[axis + 1 :])) in measured
    )
