"""The default path against plain loops, on two CPU ranks."""

import json
from collections.abc import Iterator

from benchmarks.launches import PLAIN, alternate, product, torchrun, verdict
from scaling.records.units import format_size, format_time

TARGETS = {2**10: 0.25, 2**12: 0.25, 2**14: 0.25, 2**16: 0.25, 2**24: 0.8}
STEPS = 100


def allreduce() -> Iterator[bool]:
    def ours() -> dict[str, float]:
        result = product(2, "allreduce", "device=cpu", "sizes.min=1K", "sizes.factor=4")
        return {str(point["size_bytes"]): point["time_s"] for point in result["points"]}

    found = alternate(ours, lambda: json.loads(torchrun(2, PLAIN / "allreduce.py", *TARGETS)))
    for size, target in TARGETS.items():
        yield ratio(f"all-reduce, {format_size(size)}", *found[str(size)], target)


def train() -> Iterator[bool]:
    found = alternate(
        lambda: {"step": product(2, "train", "device=cpu", f"train.steps={STEPS}")["step_time_s"]},
        lambda: {"step": float(torchrun(2, PLAIN / "train.py", STEPS))},
    )
    yield ratio("gpt-tiny step", *found["step"], 0.87)


def ratio(what: str, ours_s: float, plain_s: float, median: float, target: float) -> bool:
    figure = f"{median:.2f} ({format_time(ours_s)} against {format_time(plain_s)})"
    return verdict(what, figure, f"at most {target}", median <= target)
