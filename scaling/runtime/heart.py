"""What the ranks' watchdogs say to each other through the store. Any call may block for ever.

Each rank listens to the next one's heart, so a beat costs the same at any size and no rank is
special. Whoever finds trouble raises the alarm, every rank then gives its account, and the first
to have spoken draws the verdict.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from scaling.runtime.causes import Account, Roll, cause_of
from scaling.runtime.control import append, appended
from scaling.runtime.launch import Launch
from scaling.runtime.pulse import State

PATIENCE = 10  # times `timeout`: for a rank that may be slow and not stuck
ROLL_CALL_S = 3
_INTERIM_S = 0.5  # mpirun sends SIGKILL a second after SIGTERM


class Verdict(NamedTuple):
    cause: str
    speaker: int  # the lowest live rank: rank 0, or else the likeliest to share its files


class Heart:
    def __init__(self, store: dist.Store, launch: Launch, host: str, timeout_s: float) -> None:
        self._store = dist.PrefixStore("watchdog", store)
        self._launch, self._timeout_s = launch, timeout_s
        self._heard = self._work = 0
        self._silent_s = self._quiet_s = self._still_s = 0.0
        # torchrun numbers a node's ranks in a row, which places even one that never arrives.
        here = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        append(self._store, "hosts", [launch.rank, host, launch.rank - launch.local_rank, here])

    def alarmed(self) -> bool:
        return self._store.add("alarm", 0) > 0  # unlike `get`, it does not wait for the key

    def beat(self, state: State, seconds: float) -> dict[str, Any] | None:
        """What is wrong, as fields of an account.

        Time is counted in this rank's own beats, so a machine that starves it slows its clock.
        """
        rank, following = self._launch.rank, (self._launch.rank + 1) % self._launch.size
        self._store.add(f"beats/{rank}", 1)
        heard = self._store.add(f"beats/{following}", 0)
        work = self._store.add("work", int(state in ("working", "occupied")))
        self._silent_s = self._silent_s + seconds if heard == self._heard else 0
        self._quiet_s = self._quiet_s + seconds if work == self._work else 0
        self._still_s = self._still_s + seconds if state != "working" else 0
        self._heard, self._work = heard, work
        if self._silent_s >= self._timeout_s:
            return {"missed": following}
        if state == "waiting" and self._quiet_s >= self._timeout_s:
            return {"stalled_s": self._timeout_s}
        if self._still_s >= PATIENCE * self._timeout_s:
            return {"stalled_s": PATIENCE * self._timeout_s}
        return None

    def inquest(self, account: Account, interim: Callable[[str], None]) -> Verdict:
        """`interim` gets a first cause if the roll call drags on: a launcher may cut it short
        once a rank has died, or it has sent a signal."""
        append(self._store, "accounts", account.model_dump())
        if self._store.add("alarm", 1) == 1:
            hurried = account.signal or account.error
            if hurried and not self._all_answer(_INTERIM_S):
                roll = self._roll()
                interim(cause_of(roll, self._timeout_s, name_absent=len(roll.absent()) == 1))
            self._all_answer(ROLL_CALL_S)
            roll = self._roll()
            speaker = min(each.rank for each in roll.accounts)
            self._store.set("verdict", json.dumps([cause_of(roll, self._timeout_s), speaker]))
        return Verdict(*json.loads(self._store.get("verdict")))

    def leave(self, verdict: Verdict, seconds: float) -> None:
        """A launcher kills all ranks once one has failed, so none goes before the speaker."""
        if verdict.speaker == self._launch.rank:
            self._store.set("said", "")
        with suppress(dist.DistError):
            self._store.wait(["said"], timedelta(seconds=seconds))

    def _all_answer(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._store.add("alarm", 0) < self._launch.size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _roll(self) -> Roll:
        arrivals = appended(self._store, "hosts")
        nodes = {(host, first, count) for _, host, first, count in arrivals}
        hosts = {first + place: host for host, first, count in nodes for place in range(count)}
        return Roll(
            size=self._launch.size,
            hosts=hosts | {rank: host for rank, host, *_ in arrivals},
            arrived={rank for rank, *_ in arrivals},
            accounts=appended(self._store, "accounts"),
        )
