"""Which cores each rank runs on."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import psutil
from pydantic import BaseModel


class Seat(BaseModel):
    """What one rank has to choose from."""

    machine: str
    host: str
    allowed: list[int]
    quota: float | None = None
    near_gpu: list[int] | None = None  # None on the CPU; empty where the GPU's cores are unknown


def share_cores(seats: Sequence[Seat]) -> list[list[int]]:
    """Each rank's cores. Ranks that have the same cores to choose from split them evenly."""
    near = [tuple(core for core in seat.allowed if core in (seat.near_gpu or ())) for seat in seats]
    takers = Counter((seat.machine, cores) for seat, cores in zip(seats, near, strict=True))
    # A scheduler may grant next to none of the cores beside some GPU: then sides are ignored.
    lopsided = {machine for (machine, cores), count in takers.items() if len(cores) < 2 * count}
    pools: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for rank, seat in enumerate(seats):
        cores = tuple(seat.allowed) if seat.machine in lopsided else near[rank]
        pools[seat.machine, cores].append(rank)

    shares: list[list[int]] = [[] for _ in seats]
    for (_, cores), ranks in pools.items():
        each = len(cores) // len(ranks)
        for place, rank in enumerate(ranks):
            if seats[rank].near_gpu is not None and each < 2:
                shares[rank] = list(cores)  # NCCL's proxy thread spins, and needs a core too
            elif each:
                shares[rank] = list(cores[place * each : (place + 1) * each])
            else:
                shares[rank] = [cores[place % len(cores)]]
    return shares


def oversubscribed(seats: Sequence[Seat], threads: int) -> bool:
    """Whether a machine, or a container with a CPU limit, has more busy threads than cores."""
    machines: dict[str, list[Seat]] = defaultdict(list)
    hosts: dict[str, list[Seat]] = defaultdict(list)
    for seat in seats:
        machines[seat.machine].append(seat)
        hosts[seat.host].append(seat)
    return any(
        len(sharing) * threads > len({core for seat in sharing for core in seat.allowed})
        for sharing in machines.values()
    ) or any(
        len(sharing) * threads > quota for sharing in hosts.values() if (quota := sharing[0].quota)
    )


def can_pin() -> bool:
    return hasattr(os, "sched_setaffinity")  # not on macOS


def pin(cores: list[int], batch: bool) -> str:
    """Keep this process on `cores`, and return its scheduling policy.

    Both settings belong to threads, and new threads inherit them, so this comes before the group
    starts. Under SCHED_BATCH a waking thread does not preempt the running one, which otherwise
    stalls gloo for milliseconds at a time.
    """
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
        if batch:
            with suppress(OSError):  # sandboxes refuse it; the result records the policy in force
                os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))
    return "batch" if batch and os.sched_getscheduler(0) == os.SCHED_BATCH else "normal"
