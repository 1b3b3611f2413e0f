"""Timed training."""

import gc
import math
import resource
import sys
import zlib
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import nn

from scaling.analysis.flops import gpt_flops_per_sample
from scaling.bench.pacing import Pace
from scaling.bench.precision import set_tf32
from scaling.bench.trainer import Trainer
from scaling.config.limits import batch_per_rank
from scaling.config.settings import Settings
from scaling.errors import RunError
from scaling.hardware import catalogue
from scaling.models.data import CountingText, sample_indices
from scaling.models.gpt import GPT
from scaling.records.runs import Train
from scaling.runtime.timers import timer_for
from scaling.runtime.world import World


def measure(world: World, settings: Settings, record: Train) -> Iterator[None]:
    paced_s = record.emulation.compute_s if record.emulation else None
    # On an emulated GPU the precision sets the pace, and the little real work stays in fp32.
    precision = "fp32" if paced_s else record.precision or "fp32"
    batch = batch_per_rank(settings, world.size)
    steps, warmup = settings.train.steps, settings.train.warmup_steps
    set_tf32(precision == "tf32")
    torch.manual_seed(settings.seed)
    model = GPT(settings.model).to(world.device)
    indices = sample_indices(steps, batch, world.rank, world.size)
    data = CountingText(settings.model, settings.seed, indices, world.device)
    record.batch_size, record.global_batch_size = batch, batch * world.size
    record.parameters = sum(each.numel() for each in model.parameters())
    record.gradient_bytes = sum(each.nbytes for each in model.parameters())
    record.flops_per_sample = gpt_flops_per_sample(settings.model)
    pace = Pace(model, paced_s) if paced_s else None
    trainer = Trainer(model, world, settings.train, precision)

    for step in range(warmup):
        trainer.step(data.batch(step % steps))
    trainer.rewind()
    yield
    samples, losses = _timed_steps(world, trainer, data, steps)
    everyone = world.control.gather((samples, losses, _peak_memory(world), _checksum(model)))
    if world.rank:
        return

    all_samples, all_losses, memories, checksums = zip(*everyone, strict=True)
    means = [fmean(each) for each in zip(*all_losses, strict=True)]
    record.samples_s = list(all_samples)
    record.step_time_s = max(map(fmean, all_samples))
    record.samples_per_s = record.global_batch_size / record.step_time_s
    record.tokens_per_s = record.samples_per_s * settings.model.context
    if peak := _peak_flops_per_s(world, precision):
        record.mfu = record.flops_per_sample * batch / record.step_time_s / peak
    record.peak_memory_bytes = max(memories)
    record.losses = [loss if math.isfinite(loss) else None for loss in means]
    record.skipped_steps = steps - trainer.updates()
    record.parameters_agree = len(set(checksums)) == 1
    if pace and not pace.kept():
        record.warnings.append(
            "this machine could not keep the emulated GPU's pace, so compute looks slower than "
            "it would be: raise the batch, or lower the ranks"
        )
    if record.skipped_steps:
        record.warnings.append(
            f"fp16 gradients overflowed, and {record.skipped_steps} of {steps} steps made no "
            "update: raise train.warmup_steps so that the loss scale settles"
        )
    if None in record.losses:
        raise RunError(
            f"the loss is not finite at step {record.losses.index(None) + 1}: "
            "lower train.learning_rate, or use another precision"
        )
    if not record.parameters_agree:
        usual = max(checksums, key=checksums.count)
        odd = ", ".join(str(rank) for rank, each in enumerate(checksums) if each != usual)
        raise RunError(f"ranks ended with different parameters: rank {odd} against the rest")


def _timed_steps(
    world: World, trainer: Trainer, data: CountingText, steps: int
) -> tuple[list[float], list[float]]:
    timer, losses = timer_for(world.device), []
    if world.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    gc.disable()  # a collection on any one rank holds up all of them
    world.barrier()
    timer.mark()
    for step in range(steps):
        losses.append(trainer.step(data.batch(step)))
        timer.mark()
    gc.enable()
    return timer.intervals(), torch.stack(losses).tolist()


def _peak_flops_per_s(world: World, precision: str) -> float | None:
    """The datasheet's figure, for ranks that all have one known kind of GPU."""
    if not world.on_gpu or len({rank.device_name for rank in world.ranks}) > 1:
        return None
    card = torch.cuda.get_device_properties(world.device)
    spec = catalogue.find_gpu(card.name)
    peak = spec.peak_flops_per_s(precision) if spec else None
    if not spec or not peak or not spec.sm_count:
        return peak
    return peak * min(1, card.multi_processor_count / spec.sm_count)  # a MIG slice has a share


def _peak_memory(world: World) -> int:
    if world.on_gpu:
        return torch.cuda.max_memory_allocated()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident if sys.platform == "darwin" else resident * 1024


def _checksum(model: nn.Module) -> int:
    checksum = 0
    for parameter in model.parameters():
        checksum = zlib.crc32(parameter.detach().cpu().numpy().data, checksum)
    return checksum
