"""A training run as text."""

from scaling.messages import counted
from scaling.records.runs import Train
from scaling.records.units import format_size, format_time
from scaling.report.console import UNKNOWN, cell


def facts_of(run: Train) -> dict[str, str]:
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
