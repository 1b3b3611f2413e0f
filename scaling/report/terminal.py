"""One run as text. A run in progress and `scaling show` print the same lines."""

from scaling.analysis.sweep import summarise
from scaling.messages import counted
from scaling.records.runs import Collective, Point, Run, Train
from scaling.records.units import format_bandwidth, format_size, format_time
from scaling.report.console import UNKNOWN, cell, plain

_ROW = "{:>12} {:>12} {:>9} {:>6} {:>5} {:>11} {:>9} {:>9} {:>7}"


class RunPrinter:
    """Prints each part of a growing record once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._printed = 0

    def print_new(self) -> None:
        lines = _opening(self._run) + _rows(self._run)
        for line in lines[self._printed :]:
            print(plain(line), flush=True)
        self._printed = len(lines)

    def print_rest(self) -> None:
        self.print_new()
        for line in _closing(self._run):
            print(plain(line), flush=True)


def headline(run: Run) -> str:
    """A run's outcome in a few words."""
    if run.status != "ok":
        return plain(f"{run.status}: {run.error or 'not ended'}")
    if isinstance(run, Train):
        return f"{cell(run.samples_per_s, ',.1f')} samples/s"
    peak = summarise(run.points).peak_busbw_bytes_per_s if isinstance(run, Collective) else None
    return f"peak busbw {format_bandwidth(peak)}" if peak else "ok"


def _opening(run: Run) -> list[str]:
    nodes = counted(run.nodes, "node") if run.nodes else "an unknown number of nodes"
    facts = [run.origin, f"{counted(run.world_size, 'rank')} on {nodes}"]
    facts += [f"fabric {run.fabric or 'unknown'}", *filter(None, [run.backend])]
    return [f"# {run.workload}", f"# {', '.join(facts)}"]


def _rows(run: Run) -> list[str]:
    if not isinstance(run, Collective) or not run.points:
        return []
    names = ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")
    units = ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")
    header = ["#" + _ROW.format(*each)[1:].rstrip() for each in (names, units)]
    return header + [_row(point) for point in run.points]


def _row(point: Point) -> str:
    return _ROW.format(
        point.size_bytes,
        cell(point.count),
        point.dtype or UNKNOWN,
        point.reduction or "none",
        -1 if point.root is None else point.root,
        cell(point.time_s, ".2f", 1e6),
        _gigabytes(point.algbw_bytes_per_s),
        _gigabytes(point.busbw_bytes_per_s),
        cell(point.wrong),
    )


def _gigabytes(bytes_per_s: float | None) -> str:
    """Two decimals as in nccl-tests, and more where a slow link would show as zero."""
    return cell(bytes_per_s, ".2f" if (bytes_per_s or 0) >= 1e9 else ".5f", 1e-9)


def _closing(run: Run) -> list[str]:
    facts: dict[str, str] = {}
    if isinstance(run, Collective) and run.points:
        facts = _sweep_facts(run)
    elif isinstance(run, Train) and run.samples_per_s:
        facts = _train_facts(run)
    lines = [f"{name:<24}{value}" for name, value in facts.items()]
    if run.oversubscribed and not run.emulation:
        lines.append("note: more ranks than cores, so these times show the shortage of cores")
    lines += [f"warning: {warning}" for warning in run.warnings]
    if run.status != "ok":
        lines.append(f"{run.status}: {run.error or 'the run has not ended, or was killed'}")
    return ["", *lines] if lines else []


def _sweep_facts(run: Collective) -> dict[str, str]:
    summary = summarise(run.points)
    peak = UNKNOWN + (": one rank uses no link" if run.world_size == 1 else "")
    if summary.peak_busbw_bytes_per_s and summary.peak_size_bytes:
        bandwidth = format_bandwidth(summary.peak_busbw_bytes_per_s)
        peak = f"{bandwidth} at {format_size(summary.peak_size_bytes)}"
    return {
        "Small-message latency": format_time(summary.latency_s) if summary.latency_s else UNKNOWN,
        "Peak bus bandwidth": peak,
        "Half of the peak from": (
            format_size(summary.half_size_bytes) if summary.half_size_bytes else UNKNOWN
        ),
    }


def _train_facts(run: Train) -> dict[str, str]:
    tokens = f", {run.tokens_per_s:,.0f} tokens/s" if run.tokens_per_s else ""
    facts = {
        "Step time": format_time(run.step_time_s) if run.step_time_s else UNKNOWN,
        "Throughput": f"{run.samples_per_s:,.1f} samples/s{tokens}",
        "MFU": f"{run.mfu:.1%}" if run.mfu else f"{UNKNOWN}: no known peak for this device",
    }
    if run.peak_memory_bytes:
        facts["Peak memory of a rank"] = format_size(run.peak_memory_bytes)
    if run.losses:
        first, last = cell(run.losses[0], ".4f"), cell(run.losses[-1], ".4f")
        facts["Loss"] = f"{first} to {last} in {counted(len(run.losses), 'step')}"
    if run.parameters and run.world_size > 1:
        agreement = "equal on every rank" if run.parameters_agree else "NOT equal on every rank"
        facts["Parameters"] = f"{run.parameters:,}, {agreement}"
    return facts
