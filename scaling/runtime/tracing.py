"""One rank's trace, and the named ranges that show in it and in Nsight."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function


@contextmanager
def named(name: str) -> Iterator[None]:
    """A range for torch.profiler and, once CUDA is in use, for NVTX."""
    nvtx = torch.cuda.nvtx.range(name) if torch.cuda.is_initialized() else nullcontext()
    with record_function(name), nvtx:
        yield


@contextmanager
def trace(out: Path, rank: int) -> Iterator[None]:
    """Writes what happens inside to traces/rank<N>.json in `out`, which Perfetto opens."""
    on_gpu = torch.cuda.is_initialized()
    with profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu) as profiler:
        yield
        if on_gpu:
            torch.cuda.synchronize()
    (out / "traces").mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(out / "traces" / f"rank{rank}.json"))


@contextmanager
def nsight_capture() -> Iterator[None]:
    """Tells Nsight what to record. It cannot run beside `trace`: both need CUPTI to themselves."""
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        yield
        torch.cuda.synchronize()
