"""Data whose right answer is exact in any dtype, in any order of reduction, at any rank count.

Values are small integers that depend on rank, shard and position, so that a lost contribution or
a misplaced shard changes the answer. One period is computed and then repeated along a buffer.
"""

import numpy as np
import torch

from scaling.models.hashing import mixed

PERIOD = 4093  # a prime, so that no power-of-two offset lines the pattern up with itself
_CHUNK_PERIODS = 4096  # comparing in pieces keeps the check's own memory small
_LARGEST = 126  # fits every integer dtype
_REDUCERS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


class Patterns:
    def __init__(
        self, dtype: torch.dtype, ranks: int, device: torch.device, reduction: str | None = None
    ) -> None:
        self._dtype, self._ranks, self._device, self._reduction = dtype, ranks, device, reduction
        self._reduced: dict[int, torch.Tensor] = {}
        step = torch.finfo(dtype).eps if dtype.is_floating_point else 0
        # Every integer up to this one is exact in the dtype.
        self._exact = int(2 / step) if step else torch.iinfo(dtype).max
        # Only an average of floats is rounded: NCCL scales each term, and then adds.
        self.tolerance = step * (ranks + 2) / 2 if reduction == "avg" else 0

    def sent(self, rank: int, shard: int = 0) -> torch.Tensor:
        return self._tensor(self._values(rank, shard))

    def reduced(self, shard: int = 0) -> torch.Tensor:
        if shard not in self._reduced:
            everyone = np.array([self._values(rank, shard) for rank in range(self._ranks)])
            total = _REDUCERS[self._reduction or "sum"].reduce(everyone)
            self._reduced[shard] = self._tensor(
                total / self._ranks if self._reduction == "avg" else total
            )
        return self._reduced[shard]

    def _values(self, rank: int, shard: int) -> np.ndarray:
        positions = np.arange(PERIOD)
        noise = mixed(rank, shard, positions)
        largest = min(self._exact, _LARGEST)
        # Where one rank decides the answer, each rank has its turn along the buffer.
        turn = (rank + shard + positions) % self._ranks
        if self._reduction is None:
            return 1 + noise % largest
        if self._reduction == "prod":
            return np.select([turn == 0, turn == 1], [2 + noise % 2, 2], 1)
        if self._reduction in ("min", "max"):
            high = (turn == 0) == (self._reduction == "max")
            return 1 + noise % (largest // 2) + high * (largest // 2)
        if share := min(self._exact // self._ranks, _LARGEST):
            return 1 + noise % share
        return np.where(turn < self._exact, noise % 2, 0)  # more ranks than the dtype can count

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._dtype).to(self._device)


def fill(buffer: torch.Tensor, period: torch.Tensor) -> None:
    for piece in _pieces(buffer):
        piece.copy_(period[: piece.shape[-1]])


def count_wrong(buffer: torch.Tensor, period: torch.Tensor, tolerance: float = 0) -> int:
    wrong = 0
    for piece in _pieces(buffer):
        right = period[: piece.shape[-1]]
        if tolerance:
            differs = ~torch.isclose(piece.double(), right.double(), rtol=tolerance, atol=0)
        else:
            differs = piece != right
        wrong += int(differs.count_nonzero())
    return wrong


def _pieces(buffer: torch.Tensor) -> list[torch.Tensor]:
    whole = len(buffer) // PERIOD * PERIOD
    return [*buffer[:whole].view(-1, PERIOD).split(_CHUNK_PERIODS), buffer[whole:]]
