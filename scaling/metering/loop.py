"""scaling.meter"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from scaling.errors import UsageError
from scaling.metering import session
from scaling.metering.standalone import Standalone
from scaling.metering.stopwatch import Batch

T = TypeVar("T")


def begin(
    batch: Batch,
    name: str | None = None,
    out: str | Path | None = None,
    warmup_steps: int = 5,
    steps: int = 30,
    trace: bool = False,
) -> session.Session:
    if warmup_steps < 0 or steps < 1:
        raise UsageError("the meter needs steps of 1 or more, and warmup_steps of 0 or more")
    current = session.current(lambda: Standalone(name, out, warmup_steps, steps, trace))
    current.loop_began()
    current.stopwatch.batch = batch
    current.stopwatch.resume()
    return current


def meter(
    batches: Iterable[T],
    batch_size: int | None = None,
    *,
    global_batch_size: int | None = None,
    name: str | None = None,
    out: str | Path | None = None,
    warmup_steps: int = 5,
    steps: int = 30,
    trace: bool = False,
) -> Iterator[T]:
    """Yield `batches` unchanged, time the loop over them, and write a `train` record.

        for batch in scaling.meter(loader):

    `batch_size` is the samples in one rank's batch, by default the DataLoader's own. A script that
    divides one batch among its ranks gives `global_batch_size` instead. Later calls, one for each
    epoch, go on with the same measurement. In a study, its settings replace the other arguments.
    """
    batch = Batch(batch_size or getattr(batches, "batch_size", None), global_batch_size)
    if not (batch.per_rank or batch.whole):
        raise UsageError("the meter cannot tell the samples in a batch: pass batch_size=...")
    current = begin(batch, name, out, warmup_steps, steps, trace)
    try:
        for each in batches:
            yield each
            current.stopwatch.step()
    finally:
        current.loop_ended()
