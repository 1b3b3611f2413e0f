"""The sizes of a sweep."""

import psutil
import torch

from scaling.config.settings import Sizes
from scaling.errors import UsageError
from scaling.records.units import format_size
from scaling.runtime.world import World


def requested_sizes(sizes: Sizes) -> list[int]:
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
