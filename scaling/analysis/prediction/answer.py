"""Chooses, for each workload among the records, the method that its data allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from scaling.analysis.grouping import grouped
from scaling.analysis.prediction import changes, collectives, memory, naming, table, training
from scaling.analysis.prediction.collectives import Model
from scaling.analysis.prediction.job import Job, of_run, of_size
from scaling.analysis.prediction.published import Published, published
from scaling.analysis.prediction.question import WhatIf
from scaling.errors import UsageError
from scaling.hardware import catalogue
from scaling.records.base import Record
from scaling.records.roofline import Roofline
from scaling.records.runs import Collective, Run, Train


@dataclass
class Answer:
    given: Sequence[Record]
    ranks: Sequence[int]
    ranks_per_node: int | None = None
    records: list[Run] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # each says what to add

    def add(self, asked: WhatIf) -> None:
        """With no what-if, all that the records allow. With one, training alone."""
        families = _families(self.given)
        unsized = [runs for runs in families if not runs[0].parameters]
        curves: list[Model] = []
        with self._trying():
            curves = collectives.fit_each(self.given, "all_reduce")
        if asked.parameters and not unsized:
            with self._trying():
                job = of_size(asked.parameters, asked, _device(asked, self.given))
                self._replay(job, asked, curves, [])
            return
        if asked != WhatIf() and not families:
            raise UsageError(
                "what-if flags are for training: add a run of `scaling.train`, or --parameters"
            )
        fitted = []
        for runs in unsized if asked.parameters else families:
            source = _source(runs)
            if asked == WhatIf() and _better_fitted(runs, source, curves):
                fitted += runs
                continue
            with self._trying():
                self._replay(
                    memory.with_measured_activations(of_run(source, asked)), asked, curves, runs
                )
        if asked == WhatIf():
            with self._trying():
                self.records += table.predict(fitted, self.ranks, self.ranks_per_node)
            with self._trying():
                self._add_collectives()

    def _add_collectives(self) -> None:
        """Beside training, a curve is not predicted at the scale at which it was given."""
        given = {run.world_size for run in self.given if isinstance(run, Collective)}
        ranks = [each for each in self.ranks if not (self.records and each in given)]
        if ranks:
            self.records += collectives.predict(self.given, ranks, self.ranks_per_node)

    def _replay(self, measured: Job, asked: WhatIf, curves: list[Model], runs: list[Train]) -> None:
        job = measured
        if asked.changes_compute or not job.run:
            job = changes.with_compute(job, asked, self.given)
        job = changes.with_settings(job, asked)
        for links in _links(job, asked, curves) if max(self.ranks) > 1 else [None]:
            over = replace(job, workload=_workload_over(job, links))
            same = links and not asked.changes_links and job.strategy == measured.strategy
            for ranks in self.ranks:
                with self._trying():
                    nodes = links.nodes_for(ranks, self.ranks_per_node) if links else 1
                    excess = None
                    if same and links and _workload_over(measured, links) == measured.workload:
                        excess = training.excess_under(ranks, measured, links, runs)
                    record = training.predicted(over, links, ranks, nodes, excess)
                    if record not in self.records:  # one rank is the same on every fabric
                        self.records.append(record)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """One workload with too little data does not hold up the others."""
        try:
            yield
        except UsageError as error:
            if str(error) not in self.left_out:
                self.left_out.append(str(error))


def _families(records: Sequence[Record]) -> list[list[Train]]:
    runs = [
        run
        for run in records
        if isinstance(run, Train) and run.origin != "predicted"
        if run.status == "ok" and run.samples_per_s and not run.profiled
    ]
    return grouped(runs, lambda run: (run.workload, run.source, run.varied(), run.origin))


def _source(runs: list[Train]) -> Train:
    """The run to replay: the smallest, with a breakdown if any has one, and of middling speed."""

    def merit(run: Train) -> tuple[bool, int, bool]:
        return run.world_size > 1 and not run.gradients, run.world_size, not run.gradients

    best = min(map(merit, runs))
    repeats = sorted(
        (run for run in runs if merit(run) == best), key=lambda run: run.step_time_s or 0
    )
    return repeats[len(repeats) // 2]


def _better_fitted(runs: list[Train], source: Train, curves: list[Model]) -> bool:
    """A replay needs one rank's work. A measured curve beats a fit, and a fit the catalogue."""
    if not source.gradient_bytes and not (source.parameters and source.step_time_s):
        return True
    if source.world_size > 1 and not source.gradients:
        return True
    several = len({run.world_size for run in runs}) > 1
    return several and not any(_same_device(source.workload, each) for each in curves)


def _same_device(workload: str, curve: Model) -> bool:
    """As far as is known. An emulated GPU's time is stretched, so it matches no real one."""
    names = [naming.device_in(each) for each in (workload, curve.run.workload)]
    if len({(name or "").startswith("emulated ") for name in names}) > 1:
        return False
    cards = [catalogue.recognise(name) or name for name in names if name]
    return len(cards) < 2 or cards[0] == cards[1]


def _links(job: Job, asked: WhatIf, curves: list[Model]) -> Sequence[Model | Published]:
    own = [each for each in curves if _same_device(job.workload, each)]
    if curves and not own and not (asked.changes_links or job.stretch):
        other = naming.device_in(curves[0].run.workload) or "another device"
        card = catalogue.recognise(other)
        raise UsageError(
            f"{job.workload} and the all-reduce on {other} are of different hardware: add a run of "
            "`scaling.allreduce` where it trained"
            + (f", or ask for --gpu {card.key}" if card else "")
        )
    if settings := naming.link_settings(job.workload):
        own = [each for each in own if naming.link_settings(each.run.workload) == settings] or own
    own = [each for each in own if asked.fabric in (None, each.run.fabric)]
    if own and not (asked.network or asked.nics):
        return own
    if not job.gpu:
        raise UsageError(
            f"{job.workload} has no links to send over: add a run of `scaling.allreduce` on two "
            "ranks or more, or take a GPU and its links from the catalogue with --gpu"
        )
    if job.stretch and job.run and job.run.config:
        emulate = job.run.config["emulate"]
        asked = replace(
            asked, network=asked.network or emulate["network"], nics=asked.nics or emulate["nics"]
        )
    return [published(job.gpu, asked, job.stretch)]


def _workload_over(job: Job, links: Model | Published | None) -> str:
    """As a real run over those links would name itself, so that it can check the prediction."""
    if not isinstance(links, Model):
        return job.workload
    former = dict.fromkeys(naming.link_settings(job.workload))
    return naming.with_settings(job.workload, former | naming.link_settings(links.run.workload))


def _device(asked: WhatIf, records: Sequence[Record]) -> str:
    """For a model that never ran: the one that was asked for, or else the one that was measured."""
    if asked.gpu:
        return catalogue.gpu(asked.gpu).name
    names = {roof.device_name for run in records if isinstance(run, Roofline) for roof in run.roofs}
    names = names or {
        name
        for run in records
        if isinstance(run, Collective) and (name := naming.device_in(run.workload))
        if not name.startswith("emulated ")
    }
    if len(names) != 1:
        raise UsageError(f"--parameters needs a --gpu: choose from {', '.join(catalogue.gpus())}")
    return names.pop()
