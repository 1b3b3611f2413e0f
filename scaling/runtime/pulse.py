"""Whether this rank is getting anywhere, as another of its threads can tell without touching it."""

import sys
import threading
import time
from contextlib import suppress
from typing import Literal, NamedTuple

import torch.distributed as dist

# working: it has moved, or computes. helped: it waits for something of its own, such as a compiler
# or a loader. waiting: for other ranks or a GPU. still: it stands in a user's code.
State = Literal["working", "helped", "waiting", "still"]

_BUSY = 0.03  # of a core. gloo's threads take under 1% while it waits


class Place(NamedTuple):
    module: str
    function: str
    line: int | None


class Pulse:
    """The main thread sets the attributes, and calls `tick` wherever every rank passes."""

    def __init__(self) -> None:
        self.doing = "meeting the other ranks"
        self.advice: str | None = None  # for a hang in what it is doing
        self.spins = False  # CUDA and NCCL keep a core busy while they wait, in any call
        self._ticks = 0
        self._progress = self.progress()
        self._places: list[Place] = []
        self._looked_at, self._cpu_s = time.monotonic(), time.process_time()

    def tick(self) -> None:
        self._ticks += 1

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
            return "working"
        packages = {place.module.partition(".")[0] for place in places}
        if packages & sys.stdlib_module_names:
            return "helped"
        return "waiting" if self.spins or packages & {"torch", "scaling"} else "still"

    def place(self) -> str:
        return "".join(f"{each.module}.{each.function}, line {each.line}" for each in _places()[:1])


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
