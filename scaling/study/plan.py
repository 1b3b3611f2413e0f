"""From overrides and an experiment to the list of a study's runs."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from scaling.config.assignment import Assignment
from scaling.config.compose import load_settings
from scaling.config.limits import Device
from scaling.config.overrides import key_of, parsed, written
from scaling.config.settings import Settings
from scaling.errors import UsageError
from scaling.files import shipped
from scaling.records.storage import new_name
from scaling.study.checks import check_run
from scaling.study.experiment import Part, Situation, as_overrides, load_experiment, read_yaml
from scaling.study.launchers import launcher_for
from scaling.study.launchers.base import PlannedRun

PLAN = "plan.json"

# Settings of the study as a whole. They are no part of a run's identity, and are not passed on.
_STUDY_ONLY = (
    "out",
    "experiment",
    "acceptance",
    "launcher",
    "study",
    "slurm",
    "kubernetes",
    "wandb",
)

Axes = dict[str, list[str]]  # for each key, an override for each of its values


@dataclass
class Plan:
    name: str
    out: Path
    settings: Settings
    runs: list[PlannedRun] = field(default_factory=list)
    # For each reason, what it stopped and at which rank counts.
    skipped: dict[str, dict[str, set[int]]] = field(default_factory=dict)

    def skips(self) -> list[str]:
        lines = []
        for reason, stopped in self.skipped.items():
            ranks = ", ".join(map(str, sorted(set().union(*stopped.values()))))
            lines.append(f"{', '.join(stopped) or 'runs'} at ranks {ranks}: {reason}")
        return lines

    def to_json(self) -> str:
        runs = [
            {
                "id": run.id,
                "program": run.program,
                "ranks": run.layout.ranks,
                "nodes": run.layout.nodes,
                "repeat": run.assignment.repeat,
                "overrides": run.overrides,
            }
            for run in self.runs
        ]
        return json.dumps({"study": self.name, "runs": runs, "skipped": self.skips()}, indent=1)


def make_plan(overrides: Sequence[str]) -> Plan:
    fixed, axes = _split(overrides)
    settings = load_settings([*fixed, *(values[0] for values in axes.values())])
    name = new_name(Path(settings.experiment).stem)
    out = Path(settings.out or f"results/{name}").expanduser()
    plan = Plan(_earlier_name(out) or name, out, settings)
    runs: dict[str, PlannedRun] = {}
    for part in load_experiment(settings.experiment):
        if part.when and _situation(settings) not in part.when:
            continue
        # What the user typed wins over the experiment, be it a value or an axis.
        typed = {key_of(each) for each in fixed}
        own = {key: [written(key, each) for each in part.axes[key]] for key in part.axes}
        all_axes = {key: values for key, values in own.items() if key not in typed} | axes
        for variant in itertools.product(*all_axes.values()):
            runs |= {run.id: run for run in _runs(plan, part, fixed, variant)}
    # Every point once before any point twice, so that drift hits all of them alike.
    plan.runs = sorted(runs.values(), key=lambda run: run.assignment.repeat or 0)
    if not plan.runs:
        raise UsageError("\n  ".join(["the study has nothing to run", *plan.skips()]))
    return plan


def _split(overrides: Sequence[str]) -> tuple[list[str], Axes]:
    fixed, axes = [], {}
    for text in overrides:
        override, key = parsed(text), key_of(text)
        if not override.is_discrete_sweep():
            fixed.append(text)
        elif key in ("study.ranks", "study.fabrics"):
            raise UsageError(f"{text}: write a list in brackets, as in {key}=[...]")
        else:
            axes[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
    return fixed, axes


def _earlier_name(out: Path) -> str | None:
    if not (out / PLAN).exists():
        return None
    try:
        return str(json.loads((out / PLAN).read_bytes())["study"])
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{out / PLAN} is not a study's plan: give another out") from None


def _situation(settings: Settings) -> Situation:
    if settings.emulate.on:
        return "emulated_links" if settings.emulate.rate else "emulated_gpu"
    if settings.launcher != "local":
        return "cluster"  # whose fabrics are not known before a run has been there
    launcher = launcher_for(settings)
    several = launcher.device(settings).kind == "cuda" and launcher.default_ranks(settings) != [1]
    return "several_gpus" if several else "few_gpus"


def _runs(plan: Plan, part: Part, fixed: list[str], variant: Sequence[str]) -> Iterator[PlannedRun]:
    overrides = [*part.overrides(), *fixed, *variant]
    settings = load_settings(overrides)
    if settings.emulate.on:
        kind = "gpu" if settings.emulate.gpu else "links"
        overrides = as_overrides(read_yaml(shipped(f"conf/emulation/{kind}.yaml"))) + overrides
    launcher = launcher_for(settings)
    device = launcher.device(settings)  # one that is not there stops the study, and skips nothing
    program = "script" if part.program == "train" and settings.command else part.program
    counts = settings.study.ranks or _usual_ranks(program, settings)
    asked = any(key_of(each) == "fabric" for each in [*fixed, *variant])
    fabrics = [settings.fabric] if asked else settings.study.fabrics or [settings.fabric]
    values = {key_of(each): str(parsed(each).value()) for each in variant}
    values.pop("fabric", None)  # a curve is labelled by the fabric that was used

    found = []
    for fabric, ranks in itertools.product(fabrics, counts):
        # One real GPU uses no fabric, so its runs are the baseline of them all.
        steered = "auto" if ranks == 1 and not settings.emulate.on else fabric
        try:
            found.append(_run(program, [*overrides, f"fabric={steered}"], ranks, device))
        except UsageError as reason:
            what = [fabric] * (fabric != "auto") + [f"{key}={values[key]}" for key in values]
            plan.skipped.setdefault(str(reason), {}).setdefault(" ".join(what), set()).add(ranks)
    if "auto" not in fabrics and max(counts) > 1 and all(run.layout.ranks == 1 for run in found):
        return  # no fabric is left for a baseline to serve
    for run in found:
        for repeat in range(settings.study.repeats):
            place = {"id": f"{run.id}-{repeat}", "study": plan.name, "repeat": repeat}
            assignment = run.assignment.model_copy(update=place | {"variant": values or None})
            yield replace(run, id=f"{run.id}-{repeat}", assignment=assignment)


def _usual_ranks(program: str, settings: Settings) -> list[int]:
    launcher = launcher_for(settings)
    counts = launcher.default_ranks(settings)
    if program == "links":
        return counts[-1:]
    if program == "mig":  # all that one node grants
        return [max(ranks for ranks in counts if launcher.layout(settings, ranks).nodes == 1)]
    if program in ("allreduce", "collectives"):
        return [ranks for ranks in counts if ranks > 1] or counts  # one rank uses no link
    return counts


def _run(program: str, overrides: list[str], ranks: int, device: Device) -> PlannedRun:
    """A run with no repeat yet. Its id is the same whenever its settings are."""
    settings = load_settings(overrides)
    if not settings.emulate.on:  # the defaults that the run will take for itself
        settings = load_settings([*overrides, f"device={device.kind}"])
    launcher = launcher_for(settings)
    layout = launcher.layout(settings, ranks)
    check_run(program, settings, ranks, device)
    latest = {key_of(each): each for each in overrides if each != "fabric=auto"}
    if settings.fabric == "auto":
        latest.pop("fabric", None)
    passed = [each for key, each in latest.items() if key.split(".")[0] not in _STUDY_ONLY]
    identity = settings.model_dump_json(exclude=set(_STUDY_ONLY)) + f"{layout.nodes}"
    name = f"{program}-{ranks}r-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    assignment = Assignment(emulation=layout.emulation)
    return PlannedRun(name, program, passed, settings, layout, assignment, launcher)
