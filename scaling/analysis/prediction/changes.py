"""A job with other settings, or on another GPU."""

from collections.abc import Sequence
from dataclasses import replace

from scaling.analysis import roofline
from scaling.analysis.flops import ADAM_BYTES
from scaling.analysis.prediction import naming
from scaling.analysis.prediction.job import Job
from scaling.analysis.prediction.question import WhatIf
from scaling.errors import UsageError
from scaling.hardware import catalogue
from scaling.records.base import Record
from scaling.records.roofline import Ceilings, Roofline
from scaling.records.units import format_flops

_MFU = 0.4
_RECOMPUTING = 4 / 3  # a second forward pass


def with_settings(job: Job, asked: WhatIf) -> Job:
    named: dict[str, object] = {}
    if asked.batch_size and asked.batch_size != job.batch_size:
        if job.global_batch_size:
            raise UsageError(
                f"{job.workload} is strong scaling, where the ranks set the batch: use "
                "--accumulation, or add a run with train.batch_size"
            )
        job = replace(
            at_batch(job, asked.batch_size),
            workload=naming.with_batch(job.workload, asked.batch_size),
        )
    if asked.strategy and asked.strategy != job.strategy:
        workload = naming.with_word(job.workload, job.strategy, asked.strategy)
        job = replace(job, workload=workload, strategy=asked.strategy)
    if asked.accumulation:
        job = replace(job, accumulation=asked.accumulation)
        named["train.accumulation"] = asked.accumulation if asked.accumulation > 1 else None
    if asked.compression:
        job = replace(job, compression=asked.compression).assuming("compressing takes no time")
        named["train.compression"] = asked.compression
    if asked.checkpointing and not job.checkpointing:
        work = job.work.scaled(_RECOMPUTING)
        job = replace(job, work=work, timed=False, checkpointing=True, activation_bytes=None)
        job = job.assuming("checkpointing makes a pass a third longer")
        named["train.checkpointing"] = True
    named |= {key: getattr(asked, key) for key in ("mfu", "network", "nics") if getattr(asked, key)}
    return replace(job, workload=naming.with_settings(job.workload, named)) if named else job


def at_batch(job: Job, batch: int) -> Job:
    if batch == job.batch_size:
        return job
    work = job.work.scaled(batch / job.batch_size)
    job = replace(job, work=work, batch_size=batch, timed=False)
    return job.assuming("a pass takes time in proportion to its batch")


def with_compute(job: Job, asked: WhatIf, records: Sequence[Record]) -> Job:
    """On the GPU, in the precision and at the MFU that were asked for."""
    if job.stretch:
        raise UsageError(
            f"{job.workload} only kept a GPU's pace: for another, run a study with emulate.gpu, or "
            "give a model's --parameters"
        )
    new = replace(job, timed=False)
    if asked.gpu and (gpu := catalogue.gpu(asked.gpu)) != job.gpu:
        workload = naming.with_device(job.workload, gpu.name)
        new = replace(new, workload=workload, gpu=gpu, capacity_bytes=gpu.capacity_bytes)
    if asked.precision and asked.precision != job.precision:
        workload = naming.with_word(new.workload, job.precision, asked.precision)
        new = replace(new, workload=workload, precision=asked.precision, activation_bytes=None)
    if job.run and not asked.mfu and new.precision == job.precision:
        if new.gpu == job.gpu:
            return job
        # A measured ceiling lies well under the datasheet's, so only like is set against like.
        for ceilings in (_measured, _published):
            before, after = ceilings(job, records), ceilings(new, records)
            if before and after:
                return _in_proportion(new, before, after, measured=ceilings is _measured)
    return _at_mfu(new, asked.mfu or _MFU, records)


def _in_proportion(job: Job, before: Ceilings, after: Ceilings, measured: bool) -> Job:
    slower = before.flops_per_s[job.precision] / after.flops_per_s[job.precision]
    work = job.work.scaled(slower)
    if before.memory_bytes_per_s and after.memory_bytes_per_s:
        update_s = work.update_s * before.memory_bytes_per_s / after.memory_bytes_per_s
        work = replace(work, update_s=update_s)
    basis = "the measured ceilings of both devices" if measured else "the catalogue's peaks"
    return replace(job, work=work, rests_on=(*job.rests_on, basis)).assuming(
        f"the same share of its peak as the run reached, so a pass takes {slower:.2g} times as long"
    )


def _at_mfu(job: Job, mfu: float, records: Sequence[Record]) -> Job:
    measured = _measured(job, records)
    ceilings, device = measured or _published(job, records), naming.device_in(job.workload)
    if not ceilings:
        raise UsageError(
            f"no {job.precision} peak is known for {device or 'this device'}: give another --gpu "
            "or --precision, or add a run of `scaling.roofline`"
        )
    if not job.flops_per_sample:
        raise UsageError(
            f"{job.workload} has no count of its FLOPs: add a one-rank run of `scaling.train`"
        )
    peak = ceilings.flops_per_s[job.precision]
    flops = job.flops_per_sample * job.batch_size * (_RECOMPUTING if job.checkpointing else 1)
    work = replace(
        job.work.scaled(flops / (peak * mfu) / job.work.pass_s),
        update_s=ADAM_BYTES * job.trainable / (ceilings.memory_bytes_per_s or float("inf")),
    )
    basis = f"the {'measured ceilings' if measured else 'published peaks'} of the {device}"
    return replace(job, work=work, rests_on=(*job.rests_on, basis)).assuming(
        f"compute at {mfu:.0%} of {format_flops(peak)}: --mfu changes that"
    )


def _published(job: Job, records: Sequence[Record]) -> Ceilings | None:
    return roofline.datasheet(job.gpu) if job.gpu and job.precision in job.gpu.tflops else None


def _measured(job: Job, records: Sequence[Record]) -> Ceilings | None:
    device = naming.device_in(job.workload)
    roofs = [roof for each in records if isinstance(each, Roofline) for roof in each.roofs]
    threads = job.run.ranks[0].threads if job.run and job.run.ranks else None
    for roof in roofs:
        # A MIG slice goes by its card's name, and has no datasheet.
        card = catalogue.find_gpu(roof.device_name) if roof.datasheet else None
        if roof.device_name == device or (card and card == job.gpu):
            found = roofline.measured_ceilings(records, roof.device_name, threads or roof.threads)
            if found and job.precision in found.flops_per_s:
                return found
    return None
