"""How well training scales."""

from collections.abc import Sequence

from scaling.analysis.efficiency import Curve
from scaling.messages import counted
from scaling.records.base import Record
from scaling.records.runs import Train
from scaling.report import figures, tables
from scaling.report.section import Section
from scaling.report.wording import ORIGINS, listed, on_fabric

_VERDICTS = {0.85: "well", 0.7: "fairly well", 0.0: "poorly"}
_GUIDE = (
    "Efficiency is each rank's throughput against that in the smallest run. At 1, every added "
    "rank pays for itself; at 0.5, half of what you pay for is lost. Weak scaling keeps each "
    "rank's batch, and strong scaling the global batch. A band is the 95% interval over repeated "
    "launches: a single launch has none."
)


def section(records: Sequence[Record]) -> Section | None:
    curves = tables.timed_curves(records)
    if not curves:
        return None
    scaled = [curve for curve in curves if curve.scales[1:]]
    origins = [[curve for curve in curves if curve.origin == origin] for origin in ORIGINS]
    profiled = any(isinstance(each, Train) and each.profiled for each in records)
    return Section(
        "Efficiency",
        figures={"efficiency": figures.efficiency(scaled)} if scaled else {},
        tables=tables.efficiency_tables(curves),
        guide=_GUIDE + " Profiled runs are left out of every curve." * profiled,
        opening="\n".join(f"{ORIGINS[own[0].origin]}: {_answer(own)}" for own in origins if own),
    )


def _answer(curves: list[Curve]) -> str:
    scaled = [curve for curve in curves if curve.scales[1:]]
    if not scaled:
        curve = max(curves, key=lambda each: each.scales[0].ranks)
        only = curve.scales[0]
        unit = "" if curve.origin == "imported" else " samples"  # a table's workload has its unit
        return (
            f"not known, since that takes runs at two rank counts. With "
            f"{counted(only.ranks, 'rank')}, throughput is {only.samples_per_s:,.1f}{unit} a second. "
            f"The workload is {tables.name_of(curve)}."
        )
    found = tables.families(scaled)
    family = min(found, key=lambda each: each[-1].scales[-1].efficiency)
    ends = [curve.scales[-1].efficiency for curve in scaled]
    several = (
        f"over {len(found)} workloads, the largest run's efficiency lies between {min(ends):.2f} "
        f"and {max(ends):.2f}. At the low end, "
    )
    clauses = listed([_clause(curve, family[0]) for curve in family])
    return f"{several * (len(found) > 1)}training scales {clauses}.{_caveats(family)}"


def _clause(curve: Curve, first: Curve) -> str:
    last = curve.scales[-1]
    verdict = next(word for least, word in _VERDICTS.items() if last.efficiency >= least)
    how = (
        f"{last.ranks:,} ranks are {last.speedup:.1f} times as fast as {curve.baseline_ranks}, "
        f"an efficiency of {last.efficiency:.2f}"
    )
    if curve is not first and last.ranks == first.scales[-1].ranks:
        how = f"{last.speedup:.1f} times, {last.efficiency:.2f}"
    return f"{verdict}{on_fabric(curve.fabric)} ({how})"


def _caveats(family: list[Curve]) -> str:
    first = family[0]
    text = f" The workload is {tables.name_of(first)}."
    if first.origin == "measured":
        if all(curve.fabric in ("loopback", "tcp") for curve in family):
            text += " It ran over gloo, and says nothing about GPUs' links."
        if any(curve.scales[-1].oversubscribed for curve in family):
            text += f" There were {tables.CROWDED}, which slows them."
    return text
