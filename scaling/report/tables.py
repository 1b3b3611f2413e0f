"""Tables over many runs. The terminal and the page show the same cells."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath

from scaling.analysis.efficiency import Curve, efficiency_curves
from scaling.analysis.grouping import grouped
from scaling.analysis.sweep import Sweep, summarise, sweeps
from scaling.messages import counted
from scaling.records.acceptance import Acceptance
from scaling.records.base import Record
from scaling.records.machine import NcclLog, Ports, Topology
from scaling.records.mig import Mig
from scaling.records.runs import Run, Train
from scaling.records.units import format_bandwidth, format_size, format_time
from scaling.report import causes, mig_text, train_text
from scaling.report.acceptance import print_acceptance
from scaling.report.console import UNKNOWN, Table, cell, plain
from scaling.report.machine_text import print_nccl_log, print_ports, provenance
from scaling.report.terminal import RunPrinter
from scaling.report.topology import print_topology

CROWDED = "more ranks than cores"


def titled(workload: str, variant: str) -> str:
    return f"{workload} ({variant})" if variant else workload


def name_of(curve: Curve) -> str:
    """An imported curve's variant is its file, whose folders say nothing to a reader."""
    variant = PurePath(curve.variant).name if curve.origin == "imported" else curve.variant
    return titled(curve.workload, variant)


def timed_curves(records: Iterable[Record]) -> list[Curve]:
    """Predicted curves have a section of their own, so that none is taken for a measured one."""
    return efficiency_curves(each for each in records if each.origin != "predicted")


def families(curves: Iterable[Curve]) -> list[list[Curve]]:
    """Curves that differ only in their fabric."""
    return grouped(curves, lambda curve: (curve.workload, curve.variant, curve.origin))


def efficiency_tables(curves: Sequence[Curve]) -> list[Table]:
    headers = ["fabric", "origin", "ranks", "nodes", "launches", "samples/s", "speed-up"]
    tables = []
    for family in families(curves):
        first = family[0]
        rows = [
            [
                curve.fabric or "unknown",
                curve.origin,
                f"{'*' * scale.oversubscribed}{scale.ranks}",
                cell(scale.nodes),
                str(scale.repeats),
                f"{scale.samples_per_s:,.1f}",
                f"{scale.speedup:.2f}",
                f"{scale.efficiency:.2f}",
                "{:.2f} to {:.2f}".format(*scale.interval) if scale.interval else UNKNOWN,
            ]
            for curve in family
            for scale in curve.scales
        ]
        baseline = counted(first.baseline_ranks, "rank")
        notes = [f"{first.scaling.capitalize()} scaling, against a baseline of {baseline}."]
        if any(scale.oversubscribed for curve in family for scale in curve.scales):
            paced = first.emulation and first.emulation.gpu
            notes.append(f"* {CROWDED}" + ("; paced ranks mostly wait." if paced else "."))
        notes += [
            f"{curve.fabric} stands for {curve.emulation.stands_for}."
            for curve in family
            if curve.emulation and curve.emulation.stands_for
        ]
        title = titled(first.workload, first.variant)
        tables.append(Table(title, [*headers, "efficiency", "95% interval"], rows, notes))
    return tables


def cause_tables(curves: Sequence[Curve]) -> list[Table]:
    headers = ["fabric", "origin", "ranks", "lost", *map(causes.spoken, causes.CAUSES)]
    return [
        Table(
            f"Efficiency lost by cause: {titled(family[0][0].workload, family[0][0].variant)}",
            headers,
            [row for curve, found in family for row in causes.rows(curve, found)],
            [causes.sentence(curve, found[-1]) for curve, found in family],
        )
        for family in grouped(
            causes.explained(curves), lambda each: (each[0].workload, each[0].variant)
        )
    ]


def straggler_tables(records: Sequence[Record]) -> list[Table]:
    rows = [
        [run.id or run.workload, train_text.stragglers(run)]
        for run in records
        if isinstance(run, Train) and run.stragglers
    ]
    return [Table("Stragglers", ["run", "ranks that the others wait for"], rows)] * bool(rows)


def bandwidth_tables(found: Sequence[Sweep]) -> list[Table]:
    headers = ["fabric", "origin", "ranks", "nodes", "launches", "latency", "peak busbw"]
    tables = []
    for family in grouped(found, lambda sweep: (sweep.run.workload, sweep.run.varied())):
        first = family[0].run
        notes = [f"* {CROWDED}."] * any(sweep.run.oversubscribed for sweep in family)
        if first.emulation and first.emulation.stretch:
            notes.append(f"Time is stretched {first.emulation.stretch:,.0f}-fold.")
        rows = [_bandwidth_row(sweep) for sweep in family]
        title = titled(first.workload, first.varied())
        tables.append(Table(title, [*headers, "half of peak from"], rows, notes))
    return tables


def _bandwidth_row(sweep: Sweep) -> list[str]:
    run, summary = sweep.run, summarise(sweep.points)
    peak, half = summary.peak_busbw_bytes_per_s, summary.half_size_bytes
    return [
        titled(run.fabric or "unknown", sweep.name),
        provenance(run),
        f"{'*' * bool(run.oversubscribed)}{cell(run.world_size)}",
        cell(run.nodes),
        str(sweep.repeats),
        format_time(summary.latency_s) if summary.latency_s else UNKNOWN,
        format_bandwidth(peak) if peak else UNKNOWN,
        format_size(half) if half else UNKNOWN,
    ]


def trouble_tables(records: Sequence[Record]) -> list[Table]:
    rows = [
        [
            run.id or titled(run.workload, run.source or ""),
            run.status,
            run.error or "it has not ended, or was killed",
        ]
        for run in records
        if isinstance(run, Run) and run.status != "ok"
    ]
    return [Table("Runs that did not end well", ["run", "status", "cause"], rows, left=3)] * bool(
        rows
    )


def mig_tables(records: Sequence[Record]) -> list[Table]:
    runs = [each for each in records if isinstance(each, Mig) and each.tenants]
    return [table for run in runs for table in mig_text.tables_of(run)]


def print_summary(records: Sequence[Record]) -> None:
    curves = efficiency_curves(records)
    tables = bandwidth_tables(sweeps(records)) + efficiency_tables(curves)
    tables += cause_tables(curves) + straggler_tables(records) + mig_tables(records)
    for table in tables + trouble_tables(records):
        table.print()


def print_records(records: Sequence[Record]) -> None:
    """Each record in full and then, if there are several runs, what they say together."""
    # The rows of an imported table say no more than the summary does.
    rows = [each for each in records if isinstance(each, Train) and each.source and not each.trace]
    listed = set(map(id, rows))
    for index, record in enumerate(each for each in records if id(each) not in listed):
        if index:
            print()
        if isinstance(record, Run):
            RunPrinter(record).print_rest()
        elif isinstance(record, Topology):
            print_topology(record)
        elif isinstance(record, Ports):
            print_ports(record)
        elif isinstance(record, NcclLog):
            print_nccl_log(record)
        elif isinstance(record, Acceptance):
            print_acceptance(record)
        else:
            print(plain(f"# {record.kind}, {record.origin}: --json shows its fields"))
    if rows or sum(isinstance(record, Run) for record in records) > 1:
        print_summary(records)
    for warning in (warning for row in rows for warning in row.warnings):
        print(plain(f"warning: {warning}"))
