"""What the harness adds to a collective's time, and what stopping by itself saves."""

import json
import math
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.launches import PLAIN, product, torchrun, verdict
from scaling.records.units import format_size


def overhead() -> Iterator[bool]:
    sizes = ["sizes.min=64", "sizes.max=16M", "sizes.factor=64", "sampling.seconds=0.2"]
    ratios = json.loads(torchrun(2, PLAIN / "beside_harness.py", 21, *sizes))
    for size, ratio in ratios.items():
        what = f"harness against a bare loop, {format_size(int(size))}"
        yield verdict(what, f"{ratio:.3f}", "at most 1.05", ratio <= 1.05)


def stopping() -> Iterator[bool]:
    """The fixed count is what the noisiest size of the sweep before it needs."""
    found = []
    for _ in range(3):
        own = product(2, "allreduce", "device=cpu")["points"]
        needed = max(
            len(each["samples_s"][0]) * (each["time_interval"] / 0.05) ** 2 for each in own
        )
        counts = [f"sampling.min_samples={math.ceil(needed)}", "sampling.interval=0.99"]
        # The budget sets only the calls in a sample here, and keeps them as they were.
        fixed = product(2, "allreduce", "device=cpu", *counts, f"sampling.seconds={needed / 5}")
        found.append(
            (_timed_s(own), _tight(own), _timed_s(fixed["points"]), _tight(fixed["points"]))
        )
    own_s, own_tight, fixed_s, fixed_tight = map(median, zip(*found, strict=True))
    figure = f"{own_s:.1f} s against {fixed_s:.1f} s"
    yield verdict("a sweep, against fixed counts", figure, "less", own_s < fixed_s)
    figure = f"{own_tight} of {len(own)}; with fixed counts {fixed_tight}"
    yield verdict("sizes with a 5% interval", figure, "all", own_tight == len(own))


def _timed_s(points: list[dict[str, Any]]) -> float:
    return sum(sum(point["samples_s"][0]) * point["calls_per_sample"] for point in points)


def _tight(points: list[dict[str, Any]]) -> int:
    return sum(point["time_interval"] <= 0.05 for point in points)
