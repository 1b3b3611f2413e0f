"""One training step, as fast as plain PyTorch offers it. Nothing in a step waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from scaling.bench import precision as precisions
from scaling.bench.strategies import Parallel
from scaling.models.data import Batch

# Wraps each phase of a step, given its name: to time it, or to name it in a trace.
Span = Callable[[str], AbstractContextManager[Any]]


class Trainer:
    def __init__(
        self, parallel: Parallel, device: torch.device, precision: str, passes: int
    ) -> None:
        self.parallel, self.model, self.passes = parallel, parallel.model, passes
        self._autocast = precisions.autocast(device, precision)
        self._scaler = precisions.scaler(device, precision)
        self._initial = [each.to("cpu", copy=True) for each in self._weights()]

    def step(self, batches: Iterator[Batch], span: Span = nullcontext) -> torch.Tensor:
        losses = []
        for left in reversed(range(self.passes)):
            with span("input"):
                batch = next(batches)
            losses.append(self.one_pass(batch, sync=not left, span=span))
        with span("optimizer"):
            self._scaler.step(self.parallel.optimizer)
            self._scaler.update()
            self.parallel.optimizer.zero_grad()
        return sum(losses[1:], losses[0])

    def one_pass(self, batch: Batch, sync: bool, span: Span = nullcontext) -> torch.Tensor:
        """Adds a batch's share to the gradients, and returns its share of the step's loss."""
        with nullcontext() if sync else self.parallel.no_sync():  # DDP decides in the forward pass
            with span("forward"), self._autocast:
                loss = self.model(*batch)
                loss = loss / self.passes if self.passes > 1 else loss
            with span("backward"):
                self._scaler.scale(loss).backward()
        return loss.detach()

    def rewind(self) -> None:
        """Forget what the warm-up learned, and keep its buckets, kernels and allocations."""
        for weight, initial in zip(self._weights(), self._initial, strict=True):
            weight.copy_(initial)
        for state in self.parallel.local_optimizer.state.values():
            for value in state.values():
                value.zero_()

    def updates(self) -> int:
        """Steps since `rewind` that changed the weights: fp16 skips one when it overflows."""
        states = self.parallel.local_optimizer.state.values()
        return max((int(state["step"]) for state in states), default=0)

    def _weights(self) -> Iterator[torch.Tensor]:
        """This rank's part of each weight that is trained."""
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                weight = parameter.detach()
                yield weight.to_local() if isinstance(weight, DTensor) else weight
