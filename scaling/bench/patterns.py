"""Data whose right answer is exact in any dtype, in any order of reduction, at any rank count.

Values are small integers that depend on rank, shard and position, so that a lost contribution or
a misplaced shard changes the answer. One period is computed and then repeated along a buffer.
"""

import numpy as np
import torch

from scaling.models.hashing import mixed

PERIOD = 4093  # a prime, so that no power-of-two offset lines the pattern up with itself
_CHUNK_PERIODS = 16384  # comparing in pieces keeps the check's own memory small
NEVER = 127  # fills outputs beforehand; copied values are smaller, and sums seldom equal it


class Patterns:
    def __init__(self, dtype: torch.dtype, ranks: int, device: torch.device) -> None:
        self._dtype, self._ranks, self._device = dtype, ranks, device
        # Every integer up to this one is exact in the dtype.
        floating = dtype.is_floating_point
        self._exact = int(2 / torch.finfo(dtype).eps) if floating else torch.iinfo(dtype).max

    def sent(self, rank: int, shard: int = 0) -> torch.Tensor:
        return self._tensor(self._values(rank, shard))

    def reduced(self, shard: int = 0) -> torch.Tensor:
        return self._tensor(np.sum([self._values(rank, shard) for rank in range(self._ranks)], 0))

    def _values(self, rank: int, shard: int) -> np.ndarray:
        positions = np.arange(PERIOD)
        noise = mixed(rank, shard, positions)
        if largest := min(self._exact // self._ranks, NEVER - 1):
            return 1 + noise % largest
        # More ranks than the dtype can count: they take turns along the buffer.
        turns = -(-self._ranks // self._exact)
        return np.where((rank + positions) % turns == 0, noise % 2, 0)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._dtype).to(self._device)


def fill(buffer: torch.Tensor, period: torch.Tensor) -> None:
    for piece in _pieces(buffer):
        piece.copy_(period[: piece.shape[-1]])


def count_wrong(buffer: torch.Tensor, period: torch.Tensor) -> int:
    return sum(int((piece != period[: piece.shape[-1]]).sum()) for piece in _pieces(buffer))


def _pieces(buffer: torch.Tensor) -> list[torch.Tensor]:
    whole = len(buffer) // PERIOD * PERIOD
    return [*buffer[:whole].view(-1, PERIOD).split(_CHUNK_PERIODS), buffer[whole:]]
