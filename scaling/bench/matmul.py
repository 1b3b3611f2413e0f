"""A matrix product large enough to keep a device busy."""

from collections.abc import Callable
from functools import partial

import torch

from scaling.runtime.devices import describe


def busy_matmul(device: torch.device) -> tuple[Callable[[], object], float]:
    """The call and its FLOPs. The data is random: zeros draw less power, and run faster."""
    side, dtype = 256, torch.float32
    if device.type == "cuda":
        side, dtype = 8192, torch.bfloat16 if describe(device).bf16 else torch.float16
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    call = partial(torch.mm, left, right, out=product)
    call()
    return call, 2 * side**3
