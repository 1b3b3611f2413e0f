"""What the store carries and holds with many ranks. The store is real, and the ranks made up."""

import json
import random
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from scaling.errors import RunError
from scaling.records.machine import Gpu, Link, Topology
from scaling.records.runs import Rank
from scaling.records.silence import no_word_from, silent_in
from scaling.runtime import heart
from scaling.runtime.causes import Account, Roll, cause_of, peer_to_peer_advice
from scaling.runtime.control import Control
from scaling.runtime.launch import Launch

LONG = timedelta(seconds=300)


class Counted:
    """Counts one rank's requests, and the bytes that come back."""

    def __init__(self, store):
        self.store, self.counts = store, Counter()

    def __getattr__(self, name):
        def call(*arguments):
            answer = getattr(self.store, name)(*arguments)
            self.counts.update(requests=1, fetched=len(answer) if name == "get" else 0)
            return answer

        return call


def counted(party):
    party._store = Counted(party._store)
    return party


def controls(store, size, timeout=LONG):
    return [counted(Control(store, Launch(rank, size), timeout)) for rank in range(size)]


def test_a_gather_takes_a_few_requests_a_rank_and_leaves_nothing():
    store = dist.HashStore()
    ranks = controls(store, 1024)
    for _ in range(3):
        found = [each.gather([number] * 5) for number, each in reversed(list(enumerate(ranks)))]
        assert found == [[]] * 1023 + [[[number] * 5 for number in range(1024)]]
    assert store.num_keys() == 0
    assert max(each._store.counts["requests"] for each in ranks) <= 3 * 8
    assert not any(each._store.counts["fetched"] for each in ranks[1:])


def test_agreeing_leaves_one_answer_and_the_list_of_ranks_is_small():
    store, size, draw = dist.HashStore(), 128, random.Random(0)
    ranks = controls(store, size)
    sent = [
        Rank(
            rank=rank,
            host=f"gpu{rank // 8}",
            device=f"cuda:{rank % 8}",
            device_name="NVIDIA H100 80GB HBM3",
            gpu_uuid=f"GPU-{uuid.UUID(int=draw.getrandbits(128))}",
            cores=list(range(rank % 8 * 28, rank % 8 * 28 + 28)),
        ).model_dump()
        for rank in range(size)
    ]

    def take_part(control, own):
        return [control.agree(own["rank"], max) for _ in range(3)], control.agree(own)

    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(take_part, ranks, sent)) == [([size - 1] * 3, sent)] * size
    assert store.num_keys() == 1
    assert ranks[1]._store.counts["fetched"] < len(json.dumps(sent)) / 6


def test_a_gather_names_the_late():
    first, second, _ = controls(dist.HashStore(), 3, timedelta(seconds=0.01))
    second.gather(None)
    with pytest.raises(RunError, match="no word from rank 2 "):
        first.gather(None)


def test_a_dead_node_among_128_is_named_for_a_few_requests_a_rank(monkeypatch):
    monkeypatch.setattr(heart.Heart, "_all_answer", lambda *_: True)  # all have, when it asks
    store, dead = dist.HashStore(), range(8)
    hearts = {
        rank: counted(heart.Heart(store, Launch(rank, 1024, rank % 8), f"gpu{rank // 8}", 8))
        for rank in range(1024)
    }
    for each in hearts.values():
        each.beat("working", 1)
    for rank in dead:
        del hearts[rank]
    beats, troubles = 1, {}
    while not troubles:
        beats += 1
        troubles = {rank: found for rank in hearts if (found := hearts[rank].beat("working", 1))}
    assert (beats, troubles) == (9, {1023: {"missed": 0}})
    assert {each._store.counts["requests"] for each in hearts.values()} == {3 * beats}
    assert store.num_keys() == 1024 + 2

    shared = dist.PrefixStore("watchdog", store)
    for rank in range(1022, 7, -1):
        heart.append(shared, "accounts", Account(rank=rank, doing="timing").model_dump())
    verdict = hearts[1023].inquest(Account(rank=1023, doing="timing", missed=0), print)
    assert verdict.speaker == 8
    assert verdict.cause.startswith("no word from rank 0-7 on gpu0 ")


@given(st.sets(st.integers(0, 30), min_size=1, max_size=16))
def test_the_ranks_named_can_be_read_back(ranks):
    assert silent_in(f"{no_word_from(ranks)} on gpu7, gpu8 within 8 s") == sorted(ranks)


def roll(size, *accounts):
    hosts = {rank: f"box{rank}" for rank in range(size)}
    return Roll(size=size, hosts=hosts, arrived=set(hosts), accounts=list(accounts))


def test_a_host_that_hears_no_other_is_the_one_cut_off():
    cause = cause_of(roll(1024, Account(rank=0, doing="timing", missed=1)), 8)
    assert cause.startswith("box0 is cut off: no word from rank 1-1023 on box1")
    assert len(cause) < 200


def test_a_death_on_a_host_that_ran_out_of_memory():
    witness = roll(2, Account(rank=0, signal="SIGTERM", oom_kill=True))
    assert "out of memory" not in cause_of(witness, 8)
    witness.hosts[1] = "box0"
    assert "its host ran out of memory" in cause_of(witness, 8)


@pytest.mark.parametrize(
    ("used", "variables", "advised"),
    [
        ("ac", {}, True),
        ("ab", {}, False),
        ("a", {}, False),
        ("ac", {"NCCL_P2P_DISABLE": "1"}, False),
    ],
)
def test_peer_to_peer_is_suspected_only_over_pcie(used, variables, advised):
    gpus = [Gpu(index=index, uuid=name) for index, name in enumerate("abc")]
    links = [Link(a=0, b=1, label="NV4"), Link(a=0, b=2, label="PXB")]
    node = Topology(origin="measured", gpus=gpus, links=links)
    assert bool(peer_to_peer_advice(node, list(used), variables)) == advised
