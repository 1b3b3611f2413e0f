"""The sizes of a sweep."""

import psutil
import torch

from scaling.bench.buffers import Buffers
from scaling.config.settings import Settings, Sizes
from scaling.errors import UsageError
from scaling.records.units import format_size
from scaling.runtime.world import World


def counts_to_time(
    world: World, settings: Settings, buffers: Buffers, notices: list[str]
) -> list[int]:
    sizes, limit = _requested(settings.sizes), largest_size(world)
    counts = {buffers.count_for(size) for size in sizes if size <= limit}
    if not counts - {0}:
        cause = f"only {format_size(limit)} fit in memory" if sizes[0] > limit else "all round to 0"
        raise UsageError(f"no size is left, as {cause}: change sizes.min and sizes.max")
    if sizes[-1] > limit:
        notices.append(f"sizes above {format_size(limit)} do not fit in memory: left out")
    return sorted(counts - {0})  # nccl-tests prints a row for 0 too, and times nothing in it


def _requested(sizes: Sizes) -> list[int]:
    if sizes.min > sizes.max:
        raise UsageError(
            f"sizes.min ({format_size(sizes.min)}) is above sizes.max ({format_size(sizes.max)}): "
            "raise sizes.max"
        )
    steps = [sizes.min]
    while steps[-1] * sizes.factor <= sizes.max:
        steps.append(steps[-1] * sizes.factor)
    return steps


def largest_size(world: World) -> int:
    """A third of the least free memory of any rank: two buffers, and room for the backend's."""
    own = world.ranks[world.rank]
    if world.on_gpu:
        free = torch.cuda.mem_get_info()[0]
        sharing = sum(rank.gpu_uuid == own.gpu_uuid for rank in world.ranks)
    else:
        free = psutil.virtual_memory().available
        sharing = sum(rank.host == own.host for rank in world.ranks)
    return world.control.agree(free // sharing // 3, min)
