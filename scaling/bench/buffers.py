"""One rank's buffers for a collective: the calls on them, and the check of their data."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from scaling.bench import groups, patterns
from scaling.bench.ops import OPS, REDUCTIONS, Call, Party
from scaling.config.settings import Settings
from scaling.errors import UsageError
from scaling.runtime.world import World

_SHARD_ALIGNMENT = 16  # bytes, as in nccl-tests


class Buffers:
    """A `count` is nccl-tests': the elements in one shard."""

    def __init__(self, world: World, settings: Settings) -> None:
        self.op = OPS[settings.op]
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.groups = groups.split(world.ranks, settings.group)
        members = next(each for each in self.groups.values() if world.rank in each)
        if self.op.rooted and settings.root >= len(members):
            raise UsageError(f"root={settings.root} is not among ranks 0 to {len(members) - 1}")
        if settings.op == "sendrecv" and len(members) == 1:
            raise UsageError("op=sendrecv needs two ranks or more: start it with torchrun")
        if settings.in_place not in (None, *self.op.in_place):
            place = "in place" if self.op.in_place[0] else "out of place"
            raise UsageError(f"torch offers {settings.op} only {place}: leave in_place out")
        self.placements = [each for each in self.op.in_place if settings.in_place in (None, each)]

        group = None
        if len(self.groups) > 1:
            group, _ = dist.new_subgroups_by_enumeration(list(self.groups.values()), world.timeout)
        rank, reduction = members.index(world.rank), REDUCTIONS[settings.reduction]
        self.party = Party(group, members, rank, settings.root, reduction)
        self._shards = len(members) if self.op.divided else 1
        self._data = patterns.Patterns(
            self.dtype, len(members), world.device, settings.reduction if self.op.reduces else None
        )
        self._sent = self._received = torch.empty(0, dtype=self.dtype, device=world.device)

    def count_for(self, requested_bytes: int) -> int:
        unit = _SHARD_ALIGNMENT // self.dtype.itemsize if self.op.divided else 1
        return requested_bytes // self.dtype.itemsize // self._shards // unit * unit

    def size_of(self, count: int) -> int:
        return count * self._shards * self.dtype.itemsize

    def allocate(self, count: int) -> None:
        """Timed calls run on zeros: a sum of anything else overflows when repeated in place."""
        self._received = self._sent = self._sent.new_zeros(count * self._shards)
        if False in self.placements:
            self._sent = torch.zeros_like(self._received)

    def calls(self, count: int, in_place: bool, number: int) -> list[Call]:
        """Each moves on through the buffers, so that small sizes are not served from cache."""
        return [
            self.op.bind(*self._slot(count, in_place, index), self.party) for index in range(number)
        ]

    def check(self, count: int, in_place: bool, prepare: Callable[[list[Call]], list[Call]]) -> int:
        """The wrong elements on this rank after one call, made as `prepare` makes timed ones."""
        sent, received = self._slot(count, in_place, 0)
        calls = prepare(self.calls(count, in_place, 1))
        for shard, piece in enumerate(sent.split(count)):
            patterns.fill(piece, self._data.sent(self.party.rank, shard))
        for call in calls:
            call()
        wrong = 0
        for shard, piece in enumerate(received.split(count)):
            if (right := self.op.expected(self._data, self.party, shard)) is not None:
                wrong += patterns.count_wrong(piece, right, self._data.tolerance)
        sent.zero_()
        received.zero_()  # which no pattern is, so an output that is never written is counted
        return wrong

    def _slot(self, count: int, in_place: bool, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        whole = count * self._shards
        start = index % (len(self._received) // whole) * whole
        # In place, the side that is one shard lies at this rank's place in the other.
        own = start + (self.party.rank * count if in_place and self.op.divided else 0)

        def part(buffer: torch.Tensor, every_shard: bool) -> torch.Tensor:
            return buffer[start : start + whole] if every_shard else buffer[own : own + count]

        source = self._received if in_place else self._sent
        return part(source, self.op.sends_shards), part(self._received, self.op.receives_shards)
