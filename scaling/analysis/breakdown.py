"""A step's time by cause, from the phases of every step on every rank.

Ranks leave a collective together, so whoever needs longest for its own work arrives last at the
next. Time spent in a collective says nothing of who is slow: the last to arrive waits least.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from scaling.records.runs import Rank
from scaling.records.training import Straggler

Phases = Mapping[str, Sequence[Sequence[float]]]  # seconds by name, rank and step

# A straggler needs this much longer than the typical rank, and is late in this share of steps.
_LATE = 0.1
_OFTEN = 0.75


def typical_rank(phases: Phases) -> int:
    """The median by arrival; of two, the faster."""
    by_arrival = np.argsort(_arrivals(phases).mean(axis=1))
    return int(by_arrival[(len(by_arrival) - 1) // 2])


def parts(phases: Phases, step_time_s: float) -> dict[str, float]:
    """The typical rank's step. Where measurements disagree, the remainder shows it."""
    typical, arrivals, inputs = typical_rank(phases), _arrivals(phases), np.array(phases["input"])
    own = {name: float(np.mean(ranks[typical])) for name, ranks in phases.items()}
    last = arrivals.argmax(axis=0), np.arange(arrivals.shape[1])
    lag = arrivals[last] - arrivals[typical]
    lag_of_input = np.clip(inputs[last] - inputs[typical], 0, lag)  # another rank's slow loader

    found = {
        "compute": own["forward"] + own["backward"],
        "exposed_communication": own["blocked"] + own.get("broadcast", 0) - lag.mean(),
    }
    if "backward_alone" in own:
        # Nothing is sent during a forward pass, so it shows how the machine's speed has moved
        # between the probes and the timed steps.
        undisturbed = own["backward_alone"] * own["forward"] / own["forward_alone"]
        found["compute"] = own["forward"] + undisturbed
        found["slowed_by_overlap"] = own["backward"] - undisturbed
    found |= {
        "waiting_for_slowest": (lag - lag_of_input).mean(),
        "input": own["input"] + lag_of_input.mean(),
        "optimizer": own["optimizer"],
    }
    found = {name: max(0.0, float(seconds)) for name, seconds in found.items()}
    return found | {"remainder": step_time_s - sum(found.values())}


def stragglers(phases: Phases, ranks: Sequence[Rank]) -> list[Straggler]:
    """The latest first."""
    typical, arrivals, inputs = typical_rank(phases), _arrivals(phases), np.array(phases["input"])
    found = []
    for rank, late in zip(ranks, arrivals - arrivals[typical], strict=True):
        for_input = (inputs[rank.rank] - inputs[typical]).mean() > late.mean() / 2
        # A loader with several workers stalls only once in as many steps.
        steady = for_input or (late > 0).mean() >= _OFTEN
        if steady and late.mean() > _LATE * arrivals[typical].mean():
            found.append(
                Straggler(
                    rank=rank.rank,
                    host=rank.node or rank.host,
                    cause="input" if for_input else "compute",
                    late_s=late.mean(),
                )
            )
    return sorted(found, key=lambda each: -each.late_s)


def _arrivals(phases: Phases) -> np.ndarray:
    return np.sum([phases[name] for name in ("input", "forward", "backward", "optimizer")], axis=0)
