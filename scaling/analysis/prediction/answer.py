"""Chooses, for each workload among the records, the method that its data allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from scaling.analysis.grouping import grouped
from scaling.analysis.prediction import (
    changes,
    collectives,
    memory,
    naming,
    table,
    training,
    wiring,
)
from scaling.analysis.prediction.job import Job, of_run, of_size
from scaling.analysis.prediction.measured import real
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
        if asked == WhatIf():
            self._as_measured(families)
        elif asked.parameters and not unsized:
            with self._trying():
                self._replay(of_size(asked.parameters, asked, _device(asked, self.given)), asked)
        elif not families:
            raise UsageError(
                "what-if flags are for training: add a run of `scaling.train`, or --parameters"
            )
        else:
            for runs in unsized if asked.parameters else families:
                with self._trying():
                    self._replay(of_run(_source(runs), asked), asked, runs)

    def _as_measured(self, families: list[list[Train]]) -> None:
        fitted = []
        for runs in families:
            with self._trying():
                if self._better_fitted(runs):
                    fitted += runs
                else:
                    self._replay(of_run(_source(runs), WhatIf()), WhatIf(), runs)
        if self.left_out and not self.records:
            if len(families) == 1:
                return  # any curve was given for this replay
            self.left_out.insert(0, "runs of mixed workloads or hardware do not share a curve")
        with self._trying():
            self.records += table.predict(fitted, self.ranks, self.ranks_per_node)
        # A lone curve that served a replay is not predicted from itself.
        scales = {run.world_size for run in self.given if isinstance(run, Collective)}
        if not self.records or scales != set(self.ranks) - {1} or len(scales) > 1:
            with self._trying():
                self.records += collectives.predict(self.given, self.ranks, self.ranks_per_node)

    def _better_fitted(self, runs: list[Train]) -> bool:
        """A replay over a measured curve beats a fit, and a fit beats the catalogue's links."""
        run = _source(runs)
        if not (run.parameters and run.step_time_s) or (run.world_size > 1 and not run.gradients):
            return True
        if len({each.world_size for each in runs}) == 1 and not run.source:
            return False
        return not any(
            all(curve.covers(self._nodes(curve, ranks)) for ranks in self.ranks if ranks > 1)
            for curve in wiring.curves_for(run.workload, self.given)
        )

    def _replay(self, measured: Job, asked: WhatIf, runs: Sequence[Train] = ()) -> None:
        job = measured = memory.with_measured_activations(measured)
        if asked.changes_compute or not job.run:
            job = changes.with_compute(job, asked, self.given)
        job = changes.with_settings(job, asked)
        alike = not asked.changes_links and job.strategy == measured.strategy
        for links in wiring.choices(job, asked, self.given) if max(self.ranks) > 1 else [None]:
            over = replace(job, workload=wiring.workload_over(job, links))
            same = alike and wiring.workload_over(measured, links) == measured.workload
            for ranks in self.ranks:
                with self._trying():
                    excess = training.excess_under(ranks, measured, links, runs) if same else None
                    record = training.predicted(
                        over, links, ranks, self._nodes(links, ranks), excess
                    )
                    if record not in self.records:  # one rank is the same on every fabric
                        self.records.append(record)

    def _nodes(self, links: wiring.Links | None, ranks: int) -> int:
        return links.nodes_for(ranks, self.ranks_per_node) if links and ranks > 1 else 1

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """One workload with too little data does not hold up the others."""
        try:
            yield
        except UsageError as error:
            if str(error) not in self.left_out:
                self.left_out.append(str(error))


def _families(records: Sequence[Record]) -> list[list[Train]]:
    runs = [run for run in real(records, Train) if run.has_true_throughput()]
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


def _device(asked: WhatIf, records: Sequence[Record]) -> str:
    """For a model that never ran: the one that was asked for, or else the one that was measured."""
    if asked.gpu:
        return catalogue.gpu(asked.gpu).name
    names = {roof.device_name for run in records if isinstance(run, Roofline) for roof in run.roofs}
    names = names or {
        name
        for run in records
        if isinstance(run, Collective) and (name := naming.device_in(run.workload))
        if not naming.is_emulated(name)
    }
    if len(names) != 1:
        raise UsageError(f"--parameters needs a --gpu: choose from {', '.join(catalogue.gpus())}")
    return names.pop()
