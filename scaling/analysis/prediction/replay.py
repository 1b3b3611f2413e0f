"""A training step, replayed from one rank's work and the time that collectives take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from scaling.analysis.buckets import filled
from scaling.config.settings import TransformerShape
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
    if shape := shape_of(run):
        return transformer_work(shape, run.step_time_s / passes)
    return even_work(run.gradient_bytes, run.step_time_s / passes)


def shape_of(run: Train) -> TransformerShape | None:
    model = (run.config or {}).get("model", {})
    built_in = run.parameters and model.get("family") in ("gpt", "bert")  # not a user's script
    return TransformerShape(**model) if built_in else None


def transformer_work(shape: TransformerShape, pass_s: float) -> Work:
    """A matrix takes time by its size. The head's gradient is the embedding's, which comes last."""
    head, width = shape.vocabulary * shape.width, shape.width
    matrices = [each * width**2 for each in (4, 4, 1, 3)] * shape.layers
    whole = head + sum(matrices)
    gradients = [
        Gradient(size_bytes=4 * weights, ready_s=_into(pass_s, (head + done) / whole))
        for weights, done in zip(matrices, accumulate(matrices), strict=True)
    ]
    embeddings = Gradient(size_bytes=4 * (head + shape.context * width), ready_s=pass_s)
    return Work([*gradients, embeddings], pass_s, 0)


def even_work(gradient_bytes: int, pass_s: float) -> Work:
    """Gradients that become ready at an even pace through the backward pass."""
    gradients = [
        Gradient(
            size_bytes=gradient_bytes * (n + 1) // _TENSORS - gradient_bytes * n // _TENSORS,
            ready_s=_into(pass_s, (n + 1) / _TENSORS),
        )
        for n in range(_TENSORS)
    ]
    return Work(gradients, pass_s, 0)


def step_time(
    work: Work,
    all_reduce_s: TimeOf,
    *,
    bucket_mb: float | None = None,
    accumulation: int = 1,
    compression: str | None = None,
) -> float:
    """Under DDP. In the last pass a bucket leaves once it is full and the one before is back."""
    back_s = 0.0
    for bucket in filled(work.gradients, bucket_mb, compression):
        back_s = max(back_s, bucket.ready_s) + all_reduce_s(bucket.size_bytes)
    return (accumulation - 1) * work.pass_s + max(work.pass_s, back_s) + work.update_s


def sharded_step_time(
    work: Work, blocks: int, gather_s: float, scatter_s: float, across_s: float, accumulation: int
) -> float:
    """Under FSDP, from the times of one block's collectives. `across_s` is HSDP's, between nodes.

    Each block is gathered while the one before it computes, forward and again backward. In the
    last pass its gradients then leave, over the same links as the gathers.
    """
    forward_s, backward_s = (work.pass_s * share / blocks for share in (_FORWARD, 1 - _FORWARD))

    def pipeline(*stages_s: float) -> float:
        return sum(stages_s) + (blocks - 1) * max(stages_s)

    return (
        accumulation * pipeline(gather_s, forward_s)
        + (accumulation - 1) * pipeline(gather_s, backward_s)
        + pipeline(gather_s + scatter_s, backward_s, across_s)
        + work.update_s
    )


def _into(pass_s: float, share_of_backward: float) -> float:
    return pass_s * (_FORWARD + (1 - _FORWARD) * share_of_backward)
