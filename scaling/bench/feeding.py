"""Batches for the steps: made on the device, or by a real DataLoader."""

import itertools
from collections.abc import Generator

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from scaling.config.settings import Loader
from scaling.models.data import Batch


class Samples(Dataset[Batch]):
    def __init__(self, source: nn.Module) -> None:
        self._source = source

    def __getitem__(self, key: int) -> Batch:
        return self._source(torch.tensor(key))


def queued_batches(loader: Loader) -> int:
    """How far the workers get ahead during a pause."""
    return (loader.workers or 0) * loader.prefetch


def batches(
    source: nn.Module, keys: torch.Tensor, lead: int, loader: Loader, device: torch.device
) -> Generator[Batch, None, None]:
    """A batch for each row of `keys`, round and round. The first row comes after `lead` others."""
    order = (index % len(keys) for index in itertools.count(-lead))
    if loader.workers is None:
        source, keys = source.to(device), keys.to(device)
        yield from (source(keys[index]) for index in order)
        return
    for batch in DataLoader(
        Samples(source.cpu()),
        batch_sampler=(keys[index].tolist() for index in order),
        num_workers=loader.workers,
        pin_memory=loader.pin_memory and device.type == "cuda",
        prefetch_factor=loader.prefetch if loader.workers else None,
        multiprocessing_context="fork" if loader.workers else None,  # the others import torch anew
    ):
        yield tuple(each.to(device, non_blocking=True) for each in batch)
