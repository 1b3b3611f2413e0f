"""Gradient buckets: how DDP fills them, and what their journeys say of the links."""

from collections.abc import Sequence
from statistics import fmean

from scaling.analysis.breakdown import typical_rank
from scaling.records.bandwidth import BUS_FACTORS
from scaling.records.runs import Train
from scaling.records.training import Bucket, Communication, Gradient

_MIB = 2**20


def filled(
    gradients: Sequence[Gradient], bucket_mb: float | None, compression: str | None = None
) -> list[Bucket]:
    """The buckets that DDP would send, from fp32 gradients in the order in which they are ready.

    A bucket closes once it reaches its limit: by default 1 MiB for the first and 25 for the rest.
    """
    buckets: list[Bucket] = []
    size = 0
    for count, gradient in enumerate(gradients, 1):
        size += gradient.size_bytes
        limit = int((bucket_mb or (25 if buckets else 1)) * _MIB)
        if size >= limit or count == len(gradients):
            sent = size // 2 if compression else size
            buckets.append(Bucket(size_bytes=sent, ready_s=gradient.ready_s))
            size = 0
    return buckets


def in_flight_s(buckets: Sequence[Bucket]) -> float:
    """The time for which at least one bucket is on its way."""
    total = reached = 0.0
    for bucket in buckets:
        done_s = max(reached, bucket.done_s or 0)
        total += max(0, done_s - max(reached, bucket.ready_s))
        reached = done_s
    return total


def least_delayed(by_rank: Sequence[list[Bucket]]) -> list[Bucket]:
    """The last rank to arrive waits for no other, so its times are those of the links."""
    return min(by_rank, key=in_flight_s)


def communication(run: Train) -> Communication | None:
    if not run.buckets or not run.breakdown_s or not run.phases_s:
        return None
    moved = sum(each.size_bytes for each in run.buckets) * BUS_FACTORS["all_reduce"](run.world_size)
    reducing_s = in_flight_s(run.buckets)
    time_s = reducing_s + fmean(run.phases_s["broadcast"][typical_rank(run.phases_s)])
    return Communication(
        time_s=time_s,
        hidden_share=max(0, 1 - run.breakdown_s["exposed_communication"] / time_s),
        busbw_bytes_per_s=moved / reducing_s,
        idle_busbw_bytes_per_s=moved / sum(each.idle_time_s or 0 for each in run.buckets),
    )
