"""One training step, as fast as plain PyTorch offers it. Nothing in a step waits for the device."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scaling.bench import precision as precisions
from scaling.config.settings import Training
from scaling.runtime.world import World


class Trainer:
    def __init__(self, model: nn.Module, world: World, settings: Training, precision: str) -> None:
        # One rank trains the plain model, which is what anyone with one GPU would do: so an
        # efficiency includes what DDP itself costs.
        self.model = model if world.size == 1 else _ddp(model, world, settings)
        self.optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
        self._autocast = precisions.autocast(world.device, precision)
        self._scaler = precisions.scaler(world.device, precision)
        self._initial = [each.detach().to("cpu", copy=True) for each in model.parameters()]

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        with self._autocast:
            loss = self.model(batch)
        self._scaler.scale(loss).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def rewind(self) -> None:
        """Forget what the warm-up learned, and keep its buckets, kernels and allocations."""
        for parameter, initial in zip(self.model.parameters(), self._initial, strict=True):
            parameter.copy_(initial)
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()

    def updates(self) -> int:
        """Steps since `rewind` that changed the weights: fp16 skips one when it overflows."""
        return max((int(state["step"]) for state in self.optimizer.state.values()), default=0)


def _ddp(model: nn.Module, world: World, settings: Training) -> nn.Module:
    return DistributedDataParallel(
        model,
        device_ids=[world.device.index] if world.on_gpu else None,
        bucket_cap_mb=settings.bucket_mb,
        gradient_as_bucket_view=True,
    )
