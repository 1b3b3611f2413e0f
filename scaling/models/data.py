"""Synthetic text that a model can learn."""

import numpy as np
import torch

from scaling.config.settings import Model
from scaling.models.hashing import mixed


def sample_indices(steps: int, batch: int, rank: int, ranks: int) -> np.ndarray:
    """This rank's samples at each step. Any split of one global batch sees the same samples."""
    return np.arange(steps * ranks * batch).reshape(steps, ranks, batch)[:, rank]


class CountingText:
    """Each sample counts through a quarter of the vocabulary, from its own start and by ones or
    twos. Both follow from the seed and the sample's index. Batches are made on the device.
    """

    def __init__(self, shape: Model, seed: int, indices: np.ndarray, device: torch.device) -> None:
        self._alphabet = shape.vocabulary // 4
        self._starts = torch.from_numpy(mixed(seed, 0, indices) % self._alphabet).to(device)
        self._strides = torch.from_numpy(1 + mixed(seed, 1, indices) % 2).to(device)
        self._positions = torch.arange(shape.context + 1, device=device)

    def batch(self, step: int) -> torch.Tensor:
        counted = self._starts[step, :, None] + self._strides[step, :, None] * self._positions
        return counted % self._alphabet
