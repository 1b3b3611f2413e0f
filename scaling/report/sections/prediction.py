"""Predictions with their ranges, beside what they were made from and any real result."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from scaling.analysis.grouping import grouped
from scaling.analysis.prediction.errors import Error, errors, mean_absolute, rate_range
from scaling.analysis.prediction.measured import named
from scaling.analysis.sweep import sweeps
from scaling.messages import counted
from scaling.records.base import Record
from scaling.records.runs import NO_FABRIC, Collective, Run, Train
from scaling.records.units import format_bandwidth, format_size, format_time
from scaling.report.console import Table
from scaling.report.figures import style
from scaling.report.sections.base import Section
from scaling.report.text.prediction import HEADERS, basis_of, cells_of, error_table
from scaling.report.text.what_if import training_tables
from scaling.report.wording import brief

_RANGE = "predicted range"
_MOST_CURVES = 3  # of those that a collective's prediction was made from


def section(records: Sequence[Record]) -> Section | None:
    predicted = [each for each in records if each.origin == "predicted"]
    real = [each for each in records if each.origin != "predicted"]
    training = [each for each in predicted if isinstance(each, Train)]
    collectives = [each for each in predicted if isinstance(each, Collective) and each.points]
    if not training and not collectives:
        return None
    found = errors(records)
    # Where there are too many to draw, those that can be checked come first.
    checked = {id(each.predicted) for each in found}
    collectives.sort(key=lambda run: id(run) not in checked)
    rated = [run for run in training if run.samples_per_s]
    families = grouped(rated, lambda run: (run.workload, run.varied()))

    # What also ran is better told by its result, so only the rest is worth a sentence.
    figures, opening = {}, []
    if families:
        figures["prediction"] = _training_figure(families[: style.MOST_PANELS], real)
    if untried := [run for run in rated if id(run) not in checked]:
        opening.append(_about_training(max(untried, key=lambda run: run.world_size)))
    if collectives:
        figures["prediction-collectives"] = _times_figure(collectives[: style.MOST_PANELS], real)
    if unswept := [run for run in collectives if id(run) not in checked]:
        opening.append(_about_collective(max(unswept, key=lambda run: run.world_size or 0)))
    sentences = [*opening, _about_errors(found)]
    if max(len(families), len(collectives)) > style.MOST_PANELS:
        sentences.append(f"Each figure shows the first {style.MOST_PANELS}; the tables hold all.")
    tables = [*training_tables(training), *map(_table, collectives)]
    return Section(
        "Predictions",
        sentences,
        figures,
        tables,
        guide=(
            "A dotted line is a prediction, and its band or bar the range in which the real value "
            "is expected. Other lines are what ran. Under each table is what the prediction "
            "rests on and what it assumed."
        ),
        opening=opening[:1],
        details=[error_table(found)] * bool(found),
    )


def _about_training(run: Train) -> str:
    rates = rate_range(run)
    between = " ({:,.1f} to {:,.1f})".format(*rates) if rates else ""
    over = f" over {run.fabric}" if run.fabric not in (None, NO_FABRIC) else ""
    fits = " It does not fit in memory." * bool(run.out_of_memory)
    return (
        f"Predicted, not measured: at {named(run)}{over}, {brief(run.workload)} reaches "
        f"{run.samples_per_s:,.1f} {run.unit or 'samples/s'}{between}.{fits}"
    )


def _about_collective(run: Collective) -> str:
    point = max(run.points, key=lambda each: each.size_bytes)
    between = ""
    if point.time_range_s:
        between = " ({} to {})".format(*map(format_time, point.time_range_s))
    return (
        f"Predicted, not measured: at {named(run)}, {run.op} of {format_size(point.size_bytes)} "
        f"takes {format_time(point.time_s or 0)}{between}, a bus bandwidth of "
        f"{format_bandwidth(point.busbw_bytes_per_s or 0)}."
    )


def _about_errors(found: list[Error]) -> str:
    checks = [check for each in found for check in each.checks]
    if not checks:
        return "No real result for a predicted point is among these, so the error is not known."
    origins = " and ".join(sorted({each.real.origin for each in found}))
    held = [each.in_range for each in checks if each.range_s]
    return (
        f"Against {origins} results for {counted(len(checks), 'predicted point')}, the time is off "
        f"by {mean_absolute(checks):.0%} on average and {max(abs(c.error) for c in checks):.0%} at "
        "worst." + f" Of {len(held)}, {held.count(True)} lie in their range." * bool(held)
    )


def _table(run: Collective) -> Table:
    return Table(
        f"{run.workload}: predicted at {named(run)}, {run.fabric or 'unknown fabric'}",
        HEADERS,
        [cells_of(point) for point in run.points],
        basis_of(run) + [f"warning: {each}" for each in run.warnings],
        left=0,
    )


def _beside(predicted: Sequence[Run], real: Sequence[Record]) -> list[Run]:
    """The real runs of the same workload."""
    first = predicted[0]
    return [
        run
        for run in real
        if isinstance(run, Run) and (run.kind, run.workload) == (first.kind, first.workload)
        if run.varied() == first.varied()
    ]


def _training_figure(families: list[list[Train]], real: Sequence[Record]) -> Figure:
    figure, all_axes = style.panels(len(families), height=4.5)
    for axes, family in zip(all_axes, families, strict=True):
        ran = [run for run in _beside(family, real) if isinstance(run, Train)]
        runs = [run for run in ran if run.status == "ok" and run.samples_per_s and not run.profiled]
        runs += family
        linked = [run for run in runs if run.fabric != NO_FABRIC] or runs
        linked.sort(key=lambda run: (run.origin == "predicted", run.fabric or ""))
        for own in grouped(linked, lambda run: (run.fabric, run.origin)):
            alone = [run for run in runs if (run.fabric, run.origin) == (NO_FABRIC, own[0].origin)]
            _throughput(axes, own + alone * (own[0].fabric != NO_FABRIC))
        style.ranks_axis(axes, (run.world_size for run in runs))
        axes.set_ylim(bottom=0)
        axes.set_ylabel(f"{family[0].unit or 'samples/s'} for each rank")
        style.set_title(axes, "predicted", family[0].workload)
        style.legend_below(axes, columns=2)
    return figure


def _throughput(axes: Axes, runs: list[Train]) -> None:
    """For each rank, so that perfect scaling is level and a loss is plain to see."""
    fabric, origin = runs[0].fabric, runs[0].origin
    scales = grouped(sorted(runs, key=lambda run: run.world_size), lambda run: run.world_size)
    ranks = [same[0].world_size for same in scales]
    rates = [fmean((run.samples_per_s or 0) / run.world_size for run in same) for same in scales]
    look = style.line(fabric, origin)
    marker = "x" if origin == "predicted" else "o"
    axes.plot(ranks, rates, marker=marker, label=style.label(fabric, origin), **look)
    for run in runs:
        if bounds := rate_range(run):
            low, high = (each / run.world_size for each in bounds)
            name = "" if _RANGE in axes.get_legend_handles_labels()[1] else _RANGE
            axes.vlines(run.world_size, low, high, look["color"], lw=7, alpha=0.2, label=name)


def _times_figure(runs: list[Collective], real: Sequence[Record]) -> Figure:
    figure, all_axes = style.panels(len(runs), height=4.4)
    for axes, run in zip(all_axes, runs, strict=True):
        fitted = ((run.prediction and run.prediction.from_ranks) or [])[-_MOST_CURVES:]
        beside = [
            each
            for each in _beside([run], real)
            if each.world_size in (*fitted, run.world_size)
            if len({each.fabric, run.fabric} - {None}) < 2
        ]
        curves = sorted(sweeps(beside), key=lambda each: each.run.world_size or 0)
        for curve, marker in zip(curves[-_MOST_CURVES - 1 :], style.MARKERS, strict=False):
            same = curve.run.world_size == run.world_size
            points = [point for point in curve.points if point.size_bytes]
            axes.plot(
                [point.size_bytes for point in points],
                [point.time_s or 0 for point in points],
                marker=marker,
                markersize=3,
                alpha=1 if same else 0.35,
                label=f"{counted(curve.run.world_size or 0, 'rank')}, {curve.run.origin}",
                **style.line(run.fabric, curve.run.origin),
            )
        look = style.line(run.fabric, "predicted")
        sizes = [point.size_bytes for point in run.points]
        times = [point.time_s or 0 for point in run.points]
        axes.plot(sizes, times, lw=2.5, label=f"{run.world_size} ranks, predicted", **look)
        bounds = [point.time_range_s for point in run.points if point.time_range_s]
        if len(bounds) == len(sizes):
            style.band(axes, sizes, bounds, look["color"], _RANGE)
        style.size_axis(axes)
        axes.set(yscale="log", ylabel="time for a call")
        axes.yaxis.set_major_formatter(style.unit("s"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        style.set_title(axes, "predicted", f"{run.workload}, at {named(run)}")
        style.legend_below(axes, columns=2)
    return figure
