"""Which pairs `scaling.links` times together: every pair once, and nobody twice in a round."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from scaling.bench.groups import by_node
from scaling.records.links import Between
from scaling.records.runs import Rank


@dataclass(frozen=True)
class Match:
    between: Between
    a: int
    b: int
    rails: list[tuple[int, int]]  # the ranks that send to each other, all at once


def round_robin(players: Sequence[int]) -> list[list[tuple[int, int]]]:
    """The circle method: one player stays, and the others move round by a place each time."""
    circle: list[int | None] = [*players, None][: len(players) + len(players) % 2]
    rounds = []
    for _ in range(len(circle) - 1):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        rounds.append(
            [(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None]
        )
        circle.insert(1, circle.pop())
    return [pairs for pairs in rounds if pairs]


def schedule(ranks: Sequence[Rank], between: str) -> list[list[Match]]:
    """By default the pairs of ranks inside every node, and then the pairs of nodes."""
    nodes = by_node(ranks)
    rounds = []
    if between != "nodes":
        sets = [[rank.rank for rank in ranks]] if between == "ranks" else nodes
        for together in zip_longest(*map(round_robin, sets), fillvalue=()):
            rounds.append([Match("ranks", a, b, [(a, b)]) for pairs in together for a, b in pairs])
    if between != "ranks":
        rounds += [
            [Match("nodes", a, b, list(zip(nodes[a], nodes[b], strict=False))) for a, b in pairs]
            for pairs in round_robin(range(len(nodes)))
        ]
    return rounds
