"""A training run as text."""

from statistics import fmean

from scaling.messages import counted
from scaling.records.runs import Train
from scaling.records.units import format_bandwidth, format_size, format_time
from scaling.report.console import UNKNOWN, cell, samples_cell

_NAMED_STRAGGLERS = 4


def facts_of(run: Train) -> dict[str, str]:
    tokens = f", {run.tokens_per_s:,.0f} tokens/s" if run.tokens_per_s else ""
    counted_flops = run.flops_per_sample or not run.parameters
    no_peak = "no known peak for this device; show this with a scaling.roofline result"
    lacking = no_peak if counted_flops else "no count of the FLOPs"
    facts = {"Step time": format_time(run.step_time_s) if run.step_time_s else UNKNOWN}
    facts |= _parts(run)
    facts["Throughput"] = f"{samples_cell(run.samples_per_s)} samples/s{tokens}"
    facts["MFU"] = f"{run.mfu:.1%}" if run.mfu else f"{UNKNOWN}: {lacking}"
    if run.compile_time_s is not None:
        facts["Compiling"] = f"{format_time(run.compile_time_s)}, before the timed steps"
    if run.input_wait_s is not None:
        facts["Waiting for the loader"] = f"{format_time(run.input_wait_s)} a step"
    facts |= _communication(run) | _gpus(run)
    if run.peak_memory_bytes:
        facts["Peak memory of a rank"] = format_size(run.peak_memory_bytes)
    if run.losses:
        first, last = cell(run.losses[0], ".4f"), cell(run.losses[-1], ".4f")
        facts["Loss"] = f"{first} to {last} in {counted(len(run.losses), 'step')}"
    if run.parameters and run.world_size > 1 and run.parameters_agree is not None:
        agreement = "equal on every rank" if run.parameters_agree else "NOT equal on every rank"
        facts["Parameters"] = f"{run.parameters:,}, {agreement}"
    if run.profiled:
        facts["Profiled"] = "so these times join no curve"
    return facts


def stragglers(run: Train) -> str:
    found = run.stragglers or []
    named = [
        f"rank {each.rank} on {each.host}, {format_time(each.late_s)} late from {each.cause}"
        for each in found[:_NAMED_STRAGGLERS]
    ]
    more = len(found) - len(named)
    return "; ".join(named + [f"and {more} more"] * bool(more))


def _parts(run: Train) -> dict[str, str]:
    if not run.breakdown_s or not run.step_time_s:
        return {}
    return {
        f"  {name.replace('_', ' ')}": f"{seconds * 1000:z9.2f} ms{seconds / run.step_time_s:z6.0%}"
        for name, seconds in run.breakdown_s.items()
    }


def _communication(run: Train) -> dict[str, str]:
    facts = {}
    if run.buckets:
        size = format_size(sum(each.size_bytes for each in run.buckets))
        first, last = (format_time(run.buckets[index].ready_s) for index in (0, -1))
        when = f"from {first} to {last}" if len(run.buckets) > 1 else last
        facts["Gradients"] = (
            f"{size} in {counted(len(run.buckets), 'bucket')}, ready {when} into a pass"
        )
    if sent := run.communication:
        facts["Communication"] = f"{format_time(sent.time_s)}, {sent.hidden_share:.0%} of it hidden"
        facts["Bus bandwidth"] = (
            f"{format_bandwidth(sent.busbw_bytes_per_s)} in training, "
            f"{format_bandwidth(sent.idle_busbw_bytes_per_s)} for the same sizes alone"
        )
    if run.stragglers is not None and run.world_size > 1:
        facts["Stragglers"] = stragglers(run) or "none"
    return facts


def _gpus(run: Train) -> dict[str, str]:
    uses, facts = run.gpu_use or [], {}
    if busy := [each.utilisation for each in uses if each.utilisation is not None]:
        facts["GPU utilisation"] = f"{fmean(busy):.0%}, which counts a waiting NCCL kernel as busy"
    if clocks := [each.sm_clock_hz / 1e6 for each in uses if each.sm_clock_hz]:
        facts["SM clock"] = f"{fmean(clocks):,.0f} MHz, and {min(clocks):,.0f} on the slowest GPU"
    if powers := [each.power_w for each in uses if each.power_w]:
        facts["Power"] = f"{fmean(powers):,.0f} W a GPU"
    if run.energy_per_sample_j:
        facts["Energy"] = f"{run.energy_per_sample_j:.3g} J a sample, in the GPUs alone"
    return facts
