"""The quickstart's predicted fabric curves: what its emulated runs should give, with none run."""

from collections.abc import Iterator

from scaling.analysis.blank import blank_record
from scaling.analysis.prediction import training
from scaling.analysis.prediction.job import Job
from scaling.analysis.prediction.published import published
from scaling.analysis.prediction.question import WhatIf
from scaling.analysis.prediction.replay import transformer_work
from scaling.config.assignment import Assignment
from scaling.config.compose import load_settings
from scaling.config.limits import batch_per_rank
from scaling.config.settings import Settings, TransformerShape
from scaling.files import replace_text, shipped
from scaling.hardware import catalogue
from scaling.records import storage
from scaling.records.runs import Train
from scaling.study.experiment import as_overrides, load_experiment, read_yaml
from scaling.study.launchers.base import Layout
from scaling.study.launchers.emulated import Emulated
from scaling.study.launchers.stretch import emulated_layout
from scaling.study.plan import Plan


def write_predicted(plan: Plan) -> list[Train]:
    """Into the study's folder, where whatever reads that finds them."""
    if plan.settings.experiment != "quickstart":
        return []
    records: list[Train] = []
    for point in _points(plan):
        if (record := _predicted(*point)) and record not in records:
            records.append(record)
    if records:
        (plan.out / "predicted").mkdir(exist_ok=True)
        replace_text(plan.out / "predicted" / storage.RESULT, storage.to_json(records))
    return records


def _points(plan: Plan) -> Iterator[tuple[Settings, Layout, Assignment]]:
    """The emulated runs; or, with neither those nor a real fabric, the usual ones."""
    if any(run.settings.emulate.on for run in plan.runs):
        trained = (run for run in plan.runs if run.program == "train")
        yield from ((run.settings, run.layout, run.assignment) for run in trained)
        return
    if plan.settings.launcher != "local" or any(
        run.settings.device == "cuda" and run.layout.ranks > 1 for run in plan.runs
    ):
        return
    part = next(
        each for each in load_experiment("quickstart") if "emulated_gpu" in (each.when or [])
    )
    overrides = [*as_overrides(read_yaml(shipped("conf/emulation/gpu.yaml"))), *part.overrides()]
    for fabric in load_settings(overrides).study.fabrics or []:
        settings = load_settings([*overrides, f"fabric={fabric}"])
        for ranks in Emulated().default_ranks(settings):
            layout = emulated_layout(settings, ranks)
            yield settings, layout, Assignment(emulation=layout.emulation)


def _predicted(settings: Settings, layout: Layout, assignment: Assignment) -> Train | None:
    """From the settings alone, so that an emulated run is a true check of it."""
    emulate, train, shape = settings.emulate, settings.train, settings.model
    pass_s = layout.emulation and layout.emulation.compute_s
    if not (emulate.gpu and pass_s and isinstance(shape, TransformerShape)):
        return None
    # Links at a stated rate stand for no fabric, and each prediction carries its own baseline.
    if emulate.rate or emulate.node_rate or layout.ranks == 1:
        return None
    blank = blank_record("train", settings, assignment, [], layout.ranks)
    assert isinstance(blank, Train) and blank.precision
    gpu, work = catalogue.gpu(emulate.gpu), transformer_work(shape, pass_s)
    weights = sum(each.size_bytes for each in work.gradients) // 4
    job = Job(
        workload=blank.workload,
        work=work,
        batch_size=batch_per_rank(settings, layout.ranks),
        parameters=weights,
        trainable=weights,
        precision=blank.precision,
        gpu=gpu,
        rests_on=(f"the published peaks of the {gpu.name}",),
        assumed=(f"compute at {emulate.mfu:.0%} of the peak",),
        run=blank,
        strategy=settings.strategy,
        accumulation=train.accumulation,
        global_batch_size=train.global_batch_size,
        bucket_mb=train.bucket_mb,
        compression=train.compression,
        shape=shape,
        tokens_per_sample=shape.context,
    )
    asked = WhatIf(fabric=settings.fabric, network=emulate.network, nics=emulate.nics)
    return training.predicted(job, published(gpu, asked, job.stretch), layout.ranks, layout.nodes)
