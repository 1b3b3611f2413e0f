"""The record that a run starts from, before it has measured anything."""

from collections.abc import Sequence
from typing import Any

from scaling.analysis.workload import (
    collective_workload,
    links_workload,
    roofline_workload,
    script_workload,
    train_workload,
)
from scaling.config.assignment import Assignment
from scaling.config.limits import Device, precision_on
from scaling.config.settings import Settings
from scaling.hardware import catalogue
from scaling.records.links import Links
from scaling.records.mig import Mig
from scaling.records.roofline import Roofline
from scaling.records.runs import NO_FABRIC, Collective, Run, Train


def emulated_gpu(key: str) -> Device:
    spec = catalogue.gpu(key)
    tf32, bf16, fp8 = (each in spec.tflops for each in ("tf32", "bf16", "fp8"))
    return Device(kind="cuda", name=f"emulated {spec.name}", tf32=tf32, bf16=bf16, fp8=fp8)


def blank_record(
    program: str, settings: Settings, assignment: Assignment, devices: Sequence[Device], ranks: int
) -> Run:
    if settings.emulate.gpu:
        devices = [emulated_gpu(settings.emulate.gpu)]
    names = [device.name for device in devices]
    common: dict[str, Any] = dict(assignment) | {
        "origin": "emulated" if assignment.emulation else "measured",
        "status": "partial",
        "world_size": ranks,
        "fabric": assignment.emulation.fabric if assignment.emulation else None,
        "config": settings.model_dump(mode="json"),
    }
    if program == "train":
        precision = precision_on(devices[0], settings)
        return Train(
            workload=train_workload(settings, precision, names),
            precision=precision,
            strategy=settings.strategy,
            profiled=settings.profile is not None,
            scaling="strong" if settings.train.global_batch_size else "weak",
            **common,
        )
    if program == "script":
        workload = script_workload(settings, names)
        return Train(workload=workload, profiled=settings.profile is not None, **common)
    if program == "mig":
        workload = train_workload(settings, precision_on(devices[0], settings), ["MIG slices"])
        return Mig(workload=workload, **common | {"fabric": NO_FABRIC})
    if program == "roofline":
        return Roofline(
            workload=roofline_workload(settings, names), **common | {"fabric": NO_FABRIC}
        )
    if program == "links":
        return Links(workload=links_workload(settings, names), **common)
    return Collective(workload=collective_workload(settings, names), op=settings.op, **common)
