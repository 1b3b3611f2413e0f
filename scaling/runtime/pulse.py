"""Whether this rank is getting anywhere, as another of its threads can tell without touching it."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch.distributed as dist

# working: it has moved, or computes. occupied: it waits for something of its own, such as a
# compiler or a loader, or is in a call that leaves traces. waiting: for other ranks or a GPU.
# still: it stands in a user's code.
State = Literal["working", "occupied", "waiting", "still"]

_BUSY = 0.03  # of a core. gloo's threads take under 1% while it waits
_GROWTH_BYTES = 2**22


class Place(NamedTuple):
    module: str
    function: str
    line: int | None


class Traces(NamedTuple):
    """All that shows of a long call, where a busy core proves nothing: a model that is built on
    the host fills memory, and NCCL logs each stage of its start."""

    resident_bytes: int
    logged_bytes: int

    def grown_from(self, earlier: "Traces") -> bool:
        filled = self.resident_bytes > earlier.resident_bytes + _GROWTH_BYTES
        return filled or self.logged_bytes > earlier.logged_bytes


class Pulse:
    """The main thread sets the attributes, and calls `tick` wherever every rank passes."""

    def __init__(self) -> None:
        self.doing = "meeting the other ranks"
        self.advice: str | None = None  # for a hang in what it is doing
        self.spins = False  # CUDA and NCCL keep a core busy while they wait, in any call
        self.log: Path | None = None  # NCCL's
        self._ticks = 0
        self._halted = False
        self._progress = self.progress()
        self._places: list[Place] = []
        self._traces: Traces | None = None
        self._looked_at, self._cpu_s = time.monotonic(), time.process_time()

    def tick(self) -> None:
        while self._halted:
            time.sleep(1)
        self._ticks += 1

    def halt(self) -> None:
        """The main thread gets no further than its next tick."""
        self._halted = True

    def begin(self, doing: str, advice: str | None = None) -> None:
        self.doing, self.advice = doing, advice
        self.tick()

    def progress(self) -> tuple[int, int]:
        """Of two ranks, the one that is behind has less."""
        queued = 0
        with suppress(AttributeError, RuntimeError):  # there is no group just now
            queued = dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
        return self._ticks, queued

    def state(self) -> State:
        """Since the last call."""
        progress, now, cpu_s = self.progress(), time.monotonic(), time.process_time()
        places = _places() if progress == self._progress else []
        moved = progress != self._progress or bool(self._places and places != self._places)
        computed = not self.spins and cpu_s - self._cpu_s > _BUSY * (now - self._looked_at)
        self._progress, self._places, self._looked_at, self._cpu_s = progress, places, now, cpu_s
        if moved or computed:
            self._traces = None
            return "working"
        earlier, self._traces = self._traces, self._look()
        packages = {place.module.partition(".")[0] for place in places}
        if packages & sys.stdlib_module_names or (earlier and self._traces.grown_from(earlier)):
            return "occupied"
        return "waiting" if self.spins or packages & {"torch", "scaling"} else "still"

    def place(self) -> str:
        return "".join(f"{each.module}.{each.function}, line {each.line}" for each in _places()[:1])

    def _look(self) -> Traces:
        logged = 0
        with suppress(OSError):  # NCCL has not begun it
            logged = self.log.stat().st_size if self.log else 0
        return Traces(psutil.Process().memory_info().rss, logged)


def _places() -> list[Place]:
    """Where the main thread stands, and then autograd's, which Python did not start."""
    main = threading.main_thread().ident
    aside = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")}
    frames = sorted(sys._current_frames().items(), key=lambda each: each[0] != main)
    return [
        Place(frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame.f_lineno)
        for thread, frame in frames
        if thread == main or thread not in aside
    ]
