"""What each origin means, and what it cannot tell."""

from collections.abc import Sequence

from scaling.records.base import Record
from scaling.records.runs import Run
from scaling.report.sections.base import Section


def section(records: Sequence[Record]) -> Section | None:
    origins = {each.origin for each in records}
    runs = [each for each in records if isinstance(each, Run)]
    gloo = any(run.backend == "gloo" and run.origin == "measured" for run in runs)
    stretched = dict.fromkeys(
        f"For the {each.gpu}, time is stretched {each.stretch:,.0f}-fold: links run that much "
        "slower, and each layer waits as long as the GPU would compute at an assumed MFU of "
        f"{each.assumed_mfu:.0%}. "
        for run in runs
        if (each := run.emulation) and each.stretch and each.assumed_mfu
    )
    meanings = {
        "measured": "Measured (solid lines): timed on the device named. The fabric is the slowest "
        "path that the run really used."
        + " Runs on loopback or tcp used gloo, and say nothing about GPUs' links."
        * gloo,
        "emulated": "Emulated (dashed lines): real ranks on one machine's CPU, over links whose "
        f"rate the kernel limits. No GPU was used. {''.join(list(stretched)[:3])}This reproduces "
        "bandwidth, and the overlap of communication with compute. It does not reproduce latency, "
        "NCCL's algorithms or reduction in the switch.",
        "imported": "Imported (dash-dotted lines): read from another tool's output, and named by "
        "its file. Two files are never averaged. A fabric is given only where NCCL's debug lines "
        "show it, or a table states it.",
        "predicted": "Predicted (dotted lines): worked out by a model, and never timed. Each "
        "table of predictions says what they rest on.",
    }
    said = [meaning for origin, meaning in meanings.items() if origin in origins]
    return Section("Where the numbers come from", said) if said else None
