"""A DDP step, replayed from one rank's work and the time that an all-reduce takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from scaling.analysis.buckets import filled
from scaling.errors import UsageError
from scaling.records.runs import Train
from scaling.records.training import Gradient

TimeOf = Callable[[int], float]  # of one collective, from its size in bytes

_FORWARD = 1 / 3  # of a pass: the backward pass does two products for each of the forward's
_TENSORS = 256  # about as many as a large transformer has


@dataclass(frozen=True)
class Work:
    """What one rank does in a step, with nothing sent."""

    gradients: Sequence[Gradient]  # of one pass, in the order in which they are ready
    pass_s: float  # one forward and backward pass, with its input
    update_s: float  # once a step: the optimizer

    def scaled(self, factor: float) -> "Work":
        """With passes that take `factor` times as long, as at another batch."""
        later = [
            Gradient(size_bytes=each.size_bytes, ready_s=each.ready_s * factor)
            for each in self.gradients
        ]
        return replace(self, gradients=later, pass_s=self.pass_s * factor)


def work_of(run: Train) -> Work:
    """From a run with a breakdown, at any rank count, or from any run on one rank."""
    passes = run.accumulation or 1
    if run.gradients and run.breakdown_s:
        compute_s, input_s = (run.breakdown_s[part] / passes for part in ("compute", "input"))
        # The gradients were timed in passes of their own, which may have run at another speed.
        probed_s = run.gradients[-1].ready_s
        gradients = [
            Gradient(size_bytes=g.size_bytes, ready_s=input_s + compute_s * g.ready_s / probed_s)
            for g in run.gradients
        ]
        return Work(gradients, input_s + compute_s, run.breakdown_s["optimizer"])
    if run.world_size > 1 or not run.step_time_s or not run.gradient_bytes:
        raise UsageError(f"{run.workload} has no run to replay: add one on one rank")
    return even_work(run.gradient_bytes, run.step_time_s / passes)


def even_work(gradient_bytes: int, pass_s: float, update_s: float = 0) -> Work:
    """Gradients that become ready at an even pace through the backward pass."""
    gradients = [
        Gradient(
            size_bytes=gradient_bytes * (n + 1) // _TENSORS - gradient_bytes * n // _TENSORS,
            ready_s=pass_s * (_FORWARD + (1 - _FORWARD) * (n + 1) / _TENSORS),
        )
        for n in range(_TENSORS)
    ]
    return Work(gradients, pass_s, update_s)


def step_time(
    work: Work,
    all_reduce_s: TimeOf,
    *,
    bucket_mb: float | None = None,
    accumulation: int = 1,
    compression: str | None = None,
) -> float:
    """Only the last pass sends. A bucket leaves once it is full and the one before it is back."""
    back_s = 0.0
    for bucket in filled(work.gradients, bucket_mb, compression):
        back_s = max(back_s, bucket.ready_s) + all_reduce_s(bucket.size_bytes)
    return (accumulation - 1) * work.pass_s + max(work.pass_s, back_s) + work.update_s
