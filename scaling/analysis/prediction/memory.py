"""What a rank keeps in its device's memory, and the smallest MIG slice that would hold it."""

from dataclasses import replace

from scaling.analysis.prediction.job import SIXTEEN_BITS, Job
from scaling.config.combinations import SHARDED

_USABLE = 0.9  # of the size as sold: ECC, CUDA's context and fragmentation take the rest
_WEIGHT, _GRADIENT, _MOMENTS = 4, 4, 8  # bytes for a trained parameter
# 16-bit numbers that a layer keeps for each unit of width, with fused attention (Korthikanti
# and others, 2022, "Reducing Activation Recomputation in Large Transformer Models").
_KEPT = 17
_LOGIT = 10  # bytes: in 16 bits, in fp32 for the loss, and its gradient


def with_measured_activations(job: Job) -> Job:
    """They are what a GPU's peak has beyond the model's state. A CPU's peak is its process's."""
    run = job.run
    if not run or not run.peak_memory_bytes or not run.ranks or "cuda" not in run.ranks[0].device:
        return job
    beyond = run.peak_memory_bytes - state_bytes(job, run.world_size, run.nodes or 1)
    return replace(job, activation_bytes=beyond / job.batch_size) if beyond > 0 else job


def peak_bytes(job: Job, ranks: int, nodes: int) -> int:
    return round(state_bytes(job, ranks, nodes) + (activation_bytes(job) or 0) * job.batch_size)


def out_of_memory(job: Job, ranks: int, nodes: int) -> bool | None:
    """None where it turns on activations that are not known."""
    if not job.capacity_bytes:
        return None
    too_much = peak_bytes(job, ranks, nodes) > _USABLE * job.capacity_bytes
    return too_much if too_much or activation_bytes(job) else None


def mig_profile(job: Job) -> str | None:
    """For one rank alone, since NCCL does not join slices."""
    if not job.gpu or not activation_bytes(job):
        return None
    needed = peak_bytes(job, 1, 1)
    return next(
        (name for name, size in job.gpu.mig_profiles.items() if needed <= _USABLE * size), None
    )


def assumed(job: Job) -> str:
    if job.activation_bytes:
        return "activations take what the run's peak memory showed, in proportion to the batch"
    if job.shape:
        return "activations take what a transformer's do with fused attention"
    return "leaves out the activations, which are not known"


def shard_ranks(job: Job, ranks: int, nodes: int) -> int:
    """How many ranks share one copy of the model."""
    return ranks if job.strategy == "fsdp" else min(ranks, job.shard_ranks or -(-ranks // nodes))


def state_bytes(job: Job, ranks: int, nodes: int) -> float:
    frozen = (job.parameters - job.trainable) * job.frozen_bytes_each
    if ranks > 1 and job.strategy in SHARDED:
        whole = (_WEIGHT + _GRADIENT + _MOMENTS) * job.trainable + frozen
        # Two blocks are gathered at a time. Passes that send nothing keep all of their gradients.
        gathered = 2 * job.weight_bytes / job.blocks
        unsent = _GRADIENT * job.trainable / (1 if job.accumulation > 1 else job.blocks)
        return whole / shard_ranks(job, ranks, nodes) + gathered + unsent
    moments = _MOMENTS / (ranks if job.strategy == "zero1" else 1)
    cast = 2 * (job.precision in SIXTEEN_BITS)  # autocast keeps its copy of each weight
    return (_WEIGHT + _GRADIENT + moments + cast) * job.trainable + frozen


def activation_bytes(job: Job) -> float | None:
    """Of one sample."""
    if job.activation_bytes or not (shape := job.shape):
        return job.activation_bytes
    kept = shape.layers + _KEPT if job.checkpointing else shape.layers * _KEPT
    each = 2 if job.precision in SIXTEEN_BITS else 4
    return shape.context * (each * kept * shape.width + _LOGIT * shape.vocabulary)
