"""A collective over a range of sizes, timed as nccl-tests times it."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

import torch
import torch.distributed as dist

from scaling.bench import patterns
from scaling.bench.sampling import calls_per_sample, take_samples
from scaling.bench.sizes import largest_size, requested_sizes
from scaling.config.settings import Settings
from scaling.errors import RunError, UsageError
from scaling.records.bandwidth import bandwidths
from scaling.records.runs import Collective, Point
from scaling.records.units import format_size
from scaling.runtime.timers import time_calls
from scaling.runtime.world import World


def measure(world: World, settings: Settings, record: Collective) -> Iterator[None]:
    dtype: torch.dtype = getattr(torch, settings.dtype)
    sizes, limit = requested_sizes(settings.sizes), largest_size(world)
    if sizes[-1] > limit:
        record.warnings.append(f"sizes above {format_size(limit)} do not fit in memory: left out")
    counts = sorted({size // dtype.itemsize for size in sizes if size <= limit} - {0})
    if not counts:
        raise UsageError(
            f"no size lies between one {settings.dtype} element and the {format_size(limit)} "
            "that fit in memory: change sizes.min and sizes.max"
        )
    # Timed calls run on zeros: a sum of anything else overflows when it is repeated in place.
    buffer = torch.zeros(counts[-1], dtype=dtype, device=world.device)
    data = patterns.Patterns(dtype, world.size, world.device)
    sent, expected = data.sent(world.rank), data.reduced()
    for count in counts:
        # The check comes first, and so also warms up: NCCL connects anew for each algorithm.
        checked = buffer[:count]
        patterns.fill(checked, sent)
        dist.all_reduce(checked)
        wrong = world.control.agree(patterns.count_wrong(checked, expected), sum)
        checked.zero_()

        # Each call moves on through the buffer, so that small sizes are not served from cache.
        views = buffer[: len(buffer) // count * count].view(-1, count)
        calls = [
            partial(dist.all_reduce, views[index % len(views)])
            for index in range(settings.sampling.calls)
        ]
        first_s = world.control.agree(time_calls(world, calls[:2]), max)
        calls = calls[: calls_per_sample(first_s, settings.sampling)]
        samples = take_samples(
            partial(time_calls, world, calls), len(calls), world.control, settings.sampling
        )
        if world.rank == 0:
            size, time_s = count * dtype.itemsize, fmean(map(fmean, samples))
            algbw, busbw = bandwidths(settings.op, world.size, size, time_s)
            record.points.append(
                Point(
                    size_bytes=size,
                    count=count,
                    dtype=settings.dtype,
                    reduction="sum",
                    mode="pipelined",
                    group="world",
                    in_place=True,
                    time_s=time_s,
                    algbw_bytes_per_s=algbw,
                    busbw_bytes_per_s=busbw,
                    wrong=wrong,
                    calls_per_sample=len(calls),
                    samples_s=samples,
                )
            )
        yield
    if bad := [point for point in record.points if point.wrong]:
        raise RunError(
            f"wrong data at {len(bad)} of {len(record.points)} points, "
            f"first at {format_size(bad[0].size_bytes)}"
        )
