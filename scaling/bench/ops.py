"""The collectives, a row each: how to call one, and what each rank should hold afterwards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist
from torch import Tensor

from scaling.bench.patterns import Patterns

Call = Callable[[], object]

# torch 2.13 renamed these two, and warns of the old names on every call.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}


@dataclass(frozen=True)
class Party:
    """One rank's part in a collective. `rank` and `root` count within the group."""

    group: dist.ProcessGroup | None
    members: list[int]
    rank: int
    root: int
    reduction: dist.ReduceOp.RedOpType

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_root(self) -> bool:
        return self.rank == self.root

    def member(self, rank: int) -> int:
        """torch names peers by their rank in the world."""
        return self.members[rank % self.size]


@dataclass(frozen=True)
class Op:
    bind: Callable[[Tensor, Tensor, Party], Call]  # given what is sent and what is received
    expected: Callable[[Patterns, Party, int], Tensor | None]  # in a shard of what is received
    in_place: tuple[bool, ...]  # what torch offers
    sends_shards: bool = False  # a shard for each rank, and not one
    receives_shards: bool = False
    reduces: bool = False
    rooted: bool = False

    @property
    def divided(self) -> bool:
        return self.sends_shards or self.receives_shards


def _gather(sent: Tensor, received: Tensor, party: Party) -> Call:
    shards = list(received.chunk(party.size)) if party.is_root else None
    return partial(dist.gather, sent, shards, party.member(party.root), party.group)


def _scatter(sent: Tensor, received: Tensor, party: Party) -> Call:
    shards = list(sent.chunk(party.size)) if party.is_root else None
    return partial(dist.scatter, received, shards, party.member(party.root), party.group)


def _sendrecv(sent: Tensor, received: Tensor, party: Party) -> Call:
    # One batch: sends that each waited for their receive would deadlock the ring.
    ring = [
        dist.P2POp(dist.irecv, received, party.member(party.rank - 1), party.group),
        dist.P2POp(dist.isend, sent, party.member(party.rank + 1), party.group),
    ]
    return partial(exchange, ring)


def exchange(transfers: list[dist.P2POp]) -> None:
    """Under NCCL the wait orders streams, and does not block the host."""
    for request in dist.batch_isend_irecv(transfers):
        request.wait()


_IN, _OUT, _BOTH = (True,), (False,), (False, True)

OPS = {
    "all_reduce": Op(
        lambda _, data, p: partial(dist.all_reduce, data, p.reduction, p.group),
        lambda data, p, shard: data.reduced(),
        _IN,
        reduces=True,
    ),
    "all_gather": Op(
        lambda sent, received, p: partial(_ALL_GATHER, received, sent, p.group),
        lambda data, p, shard: data.sent(shard),
        _BOTH,
        receives_shards=True,
    ),
    "reduce_scatter": Op(
        lambda sent, received, p: partial(_REDUCE_SCATTER, received, sent, p.reduction, p.group),
        lambda data, p, shard: data.reduced(p.rank),
        _BOTH,
        sends_shards=True,
        reduces=True,
    ),
    "all_to_all": Op(
        lambda sent, received, p: partial(dist.all_to_all_single, received, sent, group=p.group),
        lambda data, p, shard: data.sent(shard, p.rank),
        _OUT,
        sends_shards=True,
        receives_shards=True,
    ),
    "broadcast": Op(
        lambda _, data, p: partial(dist.broadcast, data, p.member(p.root), p.group),
        lambda data, p, shard: data.sent(p.root),
        _IN,
        rooted=True,
    ),
    "reduce": Op(
        lambda _, data, p: partial(dist.reduce, data, p.member(p.root), p.reduction, p.group),
        lambda data, p, shard: data.reduced() if p.is_root else None,
        _IN,
        reduces=True,
        rooted=True,
    ),
    "gather": Op(
        _gather,
        lambda data, p, shard: data.sent(shard) if p.is_root else None,
        _BOTH,
        receives_shards=True,
        rooted=True,
    ),
    "scatter": Op(
        _scatter,
        lambda data, p, shard: data.sent(p.root, p.rank),
        _BOTH,
        sends_shards=True,
        rooted=True,
    ),
    "sendrecv": Op(_sendrecv, lambda data, p, shard: data.sent((p.rank - 1) % p.size), _OUT),
}
