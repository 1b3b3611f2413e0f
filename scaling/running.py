"""One rank's way through a run. Rank 0 saves and prints after every point."""

import traceback
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

from scaling.analysis.blank import blank_record
from scaling.bench.filling import check_links
from scaling.bench.memory import out_of_memory
from scaling.config.assignment import Assignment
from scaling.config.compose import load_settings
from scaling.config.settings import Settings
from scaling.errors import RunError, UsageError
from scaling.hardware import fabrics
from scaling.messages import say
from scaling.records import storage
from scaling.records.machine import Topology
from scaling.records.runs import NO_FABRIC, Run
from scaling.report import wandb
from scaling.report.terminal import RunPrinter
from scaling.runtime.environment import environment
from scaling.runtime.evidence import fabric_used
from scaling.runtime.launch import Launch
from scaling.runtime.world import World

# The module whose `measure` fills in the record, and yields whenever there is more to save. Only
# the one in use is imported: training alone takes seconds to load.
BENCHMARKS = {
    "allreduce": "scaling.bench.collectives",
    "collectives": "scaling.bench.collectives",
    "links": "scaling.bench.links",
    "mig": "scaling.bench.mig",
    "roofline": "scaling.bench.roofline",
    "script": "scaling.metering.hosted",
    "train": "scaling.bench.training",
}


def run(program: str, overrides: list[str], launch: Launch) -> int:
    """Returns the exit status."""
    asked = load_settings(overrides)
    try:
        world = World(launch, asked.timeout)
        try:
            world.meet(asked)
            if asked.device == "auto" and world.rank == 0:
                say(f"device=auto chose {world.device.type}: {world.cuda_problem or 'it is there'}")
            return _run_on(world, program, overrides)
        except UsageError as error:  # raised on every rank alike
            if world.rank == 0:
                say(f"error: {error}")
            world.close()
            return 2
    except RunError as error:
        say(f"error: {error}")
        return 1


def _run_on(world: World, program: str, overrides: list[str]) -> int:
    settings = load_settings([*overrides, f"device={world.device.type}"])
    record = _new_record(world, program, settings)
    record.command = ["python", "-m", f"scaling.{program}", *overrides]
    _check(world, program, settings, record)
    out = Path(settings.out or f"results/{record.id}").expanduser()
    world.refuse_on_first(lambda: storage.claim(record, out))
    printer = RunPrinter(record)
    try:
        record.init_time_s = world.start(settings, out)
        record.environment = environment()  # with the NCCL variables that were just set
        if record.emulation and world.size > 1:
            check_links(world, record.emulation, record)
        measure = import_module(BENCHMARKS[program]).measure
        for index, _ in enumerate(measure(world, settings, record)):
            if index == 0:
                _label(world, settings, record)
            if world.rank == 0:
                storage.save(record, out)
                printer.print_new()
        _label(world, settings, record)  # later sizes may have opened slower paths
        record.status = "ok"
    except UsageError:
        if world.rank == 0:
            (out / storage.RESULT).unlink()  # refused before anything was measured
        raise
    except Exception as error:
        cause = _cause(error, world)
        record.status, record.error = "failed", storage.blame(out, cause)
        if world.rank and record.error == cause:  # the launcher may end rank 0 before it speaks
            say(f"error: {cause}")
    if world.rank == 0:
        storage.save(record, out)
        printer.print_rest()
        say(f"Saved {out / storage.RESULT}")
    if record.status == "ok":
        try:
            world.close()
        except RuntimeError:
            if not storage.cause_in(out):
                raise
            return 1  # rank 0 has found a fault in the results, said so and left with the store
    if world.rank == 0:
        wandb.try_upload([record], settings.wandb, out, [])
    return 0 if record.status == "ok" else 1


def _check(world: World, program: str, settings: Settings, record: Run) -> None:
    if settings.fabric != "auto" and world.nccl_obstacle:
        raise UsageError(f"fabric={settings.fabric} steers NCCL, and MIG slices use gloo here")
    if settings.fabric != "auto" and not world.on_gpu and not record.emulation:
        raise UsageError(
            f"fabric={settings.fabric} steers NCCL, and this run is on the CPU: leave it out, or "
            "emulate it with `scaling study experiment=fabrics emulate.gpu=h100`"
        )
    if program == "allreduce" and settings.op != "all_reduce":
        raise UsageError(f"op={settings.op} is not an all-reduce: use scaling.collectives")
    if program == "train" and settings.command:
        raise UsageError("scaling.train runs no command: use scaling.script")
    if world.nccl_obstacle and program != "mig":
        record.warnings.append(f"gloo joined these MIG slices, on the host: {world.nccl_obstacle}")
    elif settings.nccl and world.backend == "gloo":
        record.warnings.append("nccl.* has no effect here: this run used gloo")


def _new_record(world: World, program: str, settings: Settings) -> Run:
    record = blank_record(program, settings, Assignment.received(), world.devices, world.size)
    record.id = record.id or world.control.agree(None, lambda _: storage.new_name(program))
    record.started = datetime.now(UTC)
    record.nodes, record.ranks, record.backend = world.nodes, world.ranks, world.backend
    record.oversubscribed, record.warnings = world.oversubscribed, list(world.warnings)
    record.environment = environment()
    first_here = next(rank.rank for rank in world.ranks if rank.host == world.host) == world.rank
    nodes = world.control.gather(world.topology.model_dump(mode="json") if first_here else None)
    record.topology = [Topology(**each) for each in nodes if each]
    if world.rank == 0:
        for warning in world.warnings:
            say(f"warning: {warning}")
    return record


def _label(world: World, settings: Settings, record: Run) -> None:
    if record.emulation or record.fabric == NO_FABRIC:
        return  # its links were built to be what it is labelled, or it uses none
    record.fabric, record.fabric_evidence, record.nccl_log = fabric_used(world)
    if world.rank or world.size == 1 or settings.fabric == "auto":
        return
    if message := fabrics.contradiction(settings.fabric, record.fabric):
        raise RunError("\n  ".join([message, *record.fabric_evidence]))
    unproven = f"NCCL's log does not show that fabric={settings.fabric} was used"
    if record.fabric is None and unproven not in record.warnings:
        record.warnings.append(unproven)


def _cause(error: Exception, world: World) -> str:
    cause = str(error)
    if not isinstance(error, RunError):
        what = "ran out of memory" if out_of_memory(error) else f"failed: {type(error).__name__}"
        cause = f"rank {world.rank} on {world.host} {what}: {cause.strip().partition(chr(10))[0]}"
        if not isinstance(error, RuntimeError | OSError | MemoryError):  # a bug, not a fault
            traceback.print_exception(error)
    return cause
