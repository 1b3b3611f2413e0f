"""An imported profiler trace as text."""

from scaling.records.runs import Trace, Train
from scaling.records.units import format_time
from scaling.report.console import cell


def trace_facts(run: Train, trace: Trace) -> dict[str, str]:
    step_s = run.step_time_s or 0
    facts = {
        "Rank": cell(trace.rank),
        "Steps": cell(trace.steps),
        "Step time": f"{format_time(step_s)}, with the profiler's own cost",
    }
    for part, seconds in (run.breakdown_s or {}).items():
        share = f" ({seconds / step_s:.0%})" if step_s else ""
        facts[f"  {part.replace('_', ' ')}"] = format_time(seconds) + share
    if trace.communication_s:
        hidden = f"{trace.overlap_s / trace.communication_s:.1%} of it hidden behind compute"
        facts["All communication"] = f"{format_time(trace.communication_s)}, {hidden}"
    return facts
