"""Small messages between ranks, through the store and not through the fabric under test."""

import itertools
import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from scaling.errors import RunError
from scaling.runtime.launch import Launch, meeting_point


def connect(launch: Launch, timeout: timedelta, guest: bool) -> dist.Store:
    """A guest was started by a rank, and meets the other guests in that run's store."""
    if launch.size == 1:
        return dist.HashStore()
    address, port = meeting_point(os.environ, launch)
    hosted_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        store = dist.TCPStore(
            address,
            port,
            is_master=launch.rank == 0 and not hosted_by_torchrun and not guest,
            timeout=timeout,
            wait_for_workers=False,
        )
    except dist.DistError as error:
        raise RunError(f"cannot meet the other ranks at {address}:{port}: {error}") from None
    # torchrun's store outlives a restart of its workers, and holds their old keys.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{attempt}/{'guests' if guest else 'ranks'}", store)


class Control:
    """Every rank makes the same calls in the same order. Values are anything that JSON holds."""

    def __init__(self, store: dist.Store, launch: Launch, timeout: timedelta) -> None:
        self._store = dist.PrefixStore("control", store)
        self._launch = launch
        self._timeout = timeout
        self._turns = itertools.count()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0. The other ranks get an empty list, and do not wait."""
        turn = next(self._turns)
        self._store.set(f"{turn}/{self._launch.rank}", json.dumps(value))
        if self._launch.rank:
            return []
        keys = [f"{turn}/{rank}" for rank in range(self._launch.size)]
        try:
            self._store.wait(keys, self._timeout)
        except dist.DistStoreError:
            late = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
            raise RunError(self._silence(late)) from None
        return [json.loads(each) for each in self._store.multi_get(keys)]

    def agree(self, value: Any, decide: Callable[[list[Any]], Any] = list) -> Any:
        """What `decide`, called on rank 0 with every rank's value, returns: on every rank."""
        values = self.gather(value)
        key = str(next(self._turns))
        if self._launch.rank == 0:
            self._store.set(key, json.dumps(decide(values)))
        try:
            # Longer than rank 0 waits, so that it is rank 0 that names a missing rank.
            self._store.wait([key], self._timeout + timedelta(seconds=5))
        except dist.DistStoreError:
            raise RunError(self._silence(["0"])) from None
        return json.loads(self._store.get(key))

    def _silence(self, ranks: list[str]) -> str:
        named = ", ".join(ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
        return f"no word from rank {named} within timeout={self._timeout.total_seconds():g} s"
