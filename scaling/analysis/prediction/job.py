"""The training that is predicted: a run as it was measured, or a model known by its size alone."""

from dataclasses import dataclass, replace
from pathlib import Path

from scaling.analysis.prediction import naming
from scaling.analysis.prediction.question import WhatIf
from scaling.analysis.prediction.replay import Work, even_work, shape_of, work_of
from scaling.config.settings import TransformerShape
from scaling.errors import UsageError
from scaling.hardware import catalogue
from scaling.hardware.catalogue import GpuSpec
from scaling.messages import counted
from scaling.records.counts import format_count
from scaling.records.runs import Train

SIXTEEN_BITS = ("bf16", "fp16", "fp8")  # fp8 leaves all but its products in bf16
_CONTEXT, _BATCH, _VOCABULARY = 2048, 4, 50304
_WIDTH_A_LAYER = 128  # as in Llama 7B, with 32 layers that are 4,096 wide


@dataclass(frozen=True)
class Job:
    workload: str
    work: Work  # at `batch_size`
    batch_size: int
    parameters: int
    trainable: int
    precision: str
    gpu: GpuSpec | None
    rests_on: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    run: Train | None = None
    timed: bool = True  # `work` is as it was measured
    strategy: str = "ddp"
    accumulation: int = 1
    global_batch_size: int | None = None  # where it is fixed: strong scaling
    bucket_mb: float | None = None
    compression: str | None = None
    shard_ranks: int | None = None
    checkpointing: bool = False
    shape: TransformerShape | None = None
    tokens_per_sample: int | None = None
    flops_per_sample: float | None = None
    frozen_bytes_each: int = 4
    capacity_bytes: int | None = None
    activation_bytes: float | None = None  # of a sample, where a GPU's peak showed them

    @property
    def stretch(self) -> float | None:
        return self.run.emulation.stretch if self.run and self.run.emulation else None

    @property
    def blocks(self) -> int:
        return (self.shape or _usual_shape(self.parameters, _CONTEXT)).layers

    @property
    def weight_bytes(self) -> int:
        """As they are computed with, and gathered."""
        return self.parameters * (2 if self.precision in SIXTEEN_BITS else 4)

    def batch_on(self, ranks: int) -> int:
        if not self.global_batch_size:
            return self.batch_size
        if self.global_batch_size % (passes := ranks * self.accumulation):
            raise UsageError(
                f"{self.workload} is strong scaling, and its batch does not divide among {passes} "
                "passes: ask for other --ranks, or measure with a larger train.global_batch_size"
            )
        return self.global_batch_size // passes

    def assuming(self, *sentences: str) -> "Job":
        return replace(self, assumed=(*self.assumed, *sentences))


def of_run(run: Train, asked: WhatIf) -> Job:
    """A table or a user's script may not know the model's size: then `asked` gives it."""
    parameters = run.parameters or asked.parameters
    if not run.step_time_s or not run.batch_size:
        raise UsageError(
            f"{run.workload} has no step time to replay: add a one-rank run of `scaling.train`, or "
            "give the table a per_gpu_batch column and a unit such as samples/s"
        )
    if not parameters:
        raise UsageError(f"{run.workload} does not say how large its model is: add --parameters")
    gradient_bytes = run.gradient_bytes or 4 * (asked.trainable or parameters)
    # A user's script runs with settings of its own, and not with these.
    train = (run.config or {}).get("train", {}) if run.gradient_bytes else {}
    gpu = catalogue.recognise(naming.device_in(run.workload) or "")
    tokens = run.tokens_per_s and run.samples_per_s and round(run.tokens_per_s / run.samples_per_s)
    which = f" in {Path(run.source).name}" if run.source else f" {run.id}" if run.id else ""
    job = Job(
        workload=run.workload,
        work=work_of(run.model_copy(update={"gradient_bytes": gradient_bytes})),
        batch_size=run.batch_size,
        parameters=parameters,
        trainable=gradient_bytes // 4,
        precision=run.precision or "fp32",
        gpu=gpu,
        rests_on=(f"the {run.origin} run{which}, on {counted(run.world_size, 'rank')}",),
        run=run,
        strategy=run.strategy or "ddp",
        accumulation=run.accumulation or 1,
        global_batch_size=run.global_batch_size if run.scaling == "strong" else None,
        bucket_mb=train.get("bucket_mb"),
        compression=train.get("compression"),
        shard_ranks=train.get("shard_ranks"),
        checkpointing=train.get("checkpointing", False),
        shape=shape_of(run),
        tokens_per_sample=tokens or asked.context,
        flops_per_sample=run.flops_per_sample,
        capacity_bytes=run.device_memory_bytes or (gpu and gpu.capacity_bytes) or None,
    )
    if gpu and job.stretch:
        job = replace(job, capacity_bytes=gpu.capacity_bytes)  # the record has its host's
    if run.gradients and run.breakdown_s:
        return job
    order = "as a transformer's do" if job.shape else "at an even pace"
    return job.assuming(
        f"gradients become ready {order} through the last two thirds of a pass, and the optimizer "
        "takes no time: train.breakdown=true measures both"
    )


def of_size(parameters: int, asked: WhatIf, device: str) -> Job:
    """Its work has a pass of one second, until it is given a pace."""
    gpu = catalogue.recognise(device)
    precision = asked.precision or (
        "fp32" if not gpu else "bf16" if "bf16" in gpu.tflops else "fp16"
    )
    trainable, batch = asked.trainable or parameters, asked.batch_size or _BATCH
    shape = _usual_shape(parameters, asked.context or _CONTEXT)
    # A frozen weight passes gradients back and needs none of its own: two products of the three.
    products = 6 * trainable + 4 * (parameters - trainable)
    name = format_count(parameters)
    name += f" ({format_count(trainable)} trainable)" * (trainable < parameters)
    settings = f"{precision} ddp, batch {batch} a rank, context={shape.context}"
    return Job(
        workload=f"{name} {settings}, on {device}",
        work=even_work(4 * trainable, 1),
        batch_size=batch,
        parameters=parameters,
        trainable=trainable,
        precision=precision,
        gpu=gpu,
        assumed=(
            f"a dense transformer of {counted(shape.layers, 'layer')}, {shape.width:,} wide, "
            "trained with Adam",
        ),
        shape=shape,
        tokens_per_sample=shape.context,
        flops_per_sample=shape.context
        * (products + 12 * shape.layers * shape.width * shape.context),
        frozen_bytes_each=2 if precision in SIXTEEN_BITS else 4,
        capacity_bytes=gpu.capacity_bytes if gpu else None,
    )


def _usual_shape(parameters: int, context: int) -> TransformerShape:
    """From 12 x layers x width² weights."""
    layers = max(1, round((parameters / (12 * _WIDTH_A_LAYER**2)) ** (1 / 3)))
    return TransformerShape(
        name="",
        family="gpt",
        layers=layers,
        width=max(1, round((parameters / (12 * layers)) ** 0.5)),
        heads=1,
        context=context,
        vocabulary=_VOCABULARY,
    )
