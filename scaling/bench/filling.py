"""Whether this machine can keep an emulated run's links full."""

from functools import partial

import torch
import torch.distributed as dist

from scaling.records.bandwidth import BUS_FACTORS
from scaling.records.runs import Emulation, Run
from scaling.records.units import format_rate
from scaling.runtime.timers import time_calls
from scaling.runtime.world import World

_CALL_S = 0.1
_FULL = 0.9


def check_links(world: World, emulation: Emulation, record: Run) -> None:
    """Times a few all-reduces, each long enough that the slowest link should set its speed."""
    shared = [emulation.node_rate_bits_per_s] if world.nodes > 1 else []
    rate = min(emulation.rank_rates_bits_per_s + shared)
    data = torch.zeros(max(1, int(min(rate / 8 * _CALL_S, 2**24)) // 4))
    bits = 8 * data.nbytes * BUS_FACTORS["all_reduce"](world.size)
    best = 0.0
    for _ in range(4):
        seconds = time_calls(world, [partial(dist.all_reduce, data)]).elapsed_s
        best = max(best, bits / world.control.agree(seconds, max))
        if best >= _FULL * rate:
            return
    record.warnings.append(
        f"this machine moved only {format_rate(best)} over links set to {format_rate(rate)}, so "
        "its cores limit these times, not the links: lower the rate or the ranks"
    )
