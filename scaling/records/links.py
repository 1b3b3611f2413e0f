"""The record of `scaling.links`."""

from typing import Literal

from pydantic import PositiveFloat

from scaling.records.base import Fields
from scaling.records.runs import Run

Between = Literal["ranks", "nodes"]


class Pair(Fields):
    """Two ranks, or two nodes numbered in the order of their first ranks."""

    between: Between
    a: int
    b: int
    path: str  # pairs with one path should be equally fast
    size_bytes: int
    latency_s: float
    bandwidth_bytes_per_s: PositiveFloat  # in the slower direction
    a_to_b_bytes_per_s: float
    b_to_a_bytes_per_s: float
    wrong: int
    samples_s: dict[str, list[float]]


class Suspect(Fields):
    kind: Literal["rank", "node", "link", "compute"]
    ranks: list[int]
    hosts: list[str]
    share: float  # of its peers' speed
    message: str


class Links(Run):
    kind: Literal["links"] = "links"
    pairs: list[Pair] = []
    matmul_flops_per_s: list[float] | None = None
    suspects: list[Suspect] | None = None

    def hosts(self) -> list[str]:
        return list(dict.fromkeys(rank.host for rank in self.ranks or []))

    def flaw(self) -> str | None:
        ranks, speeds = self.ranks or [], self.matmul_flops_per_s
        ends = {"ranks": range(len(ranks)), "nodes": range(len(self.hosts()))}
        for pair in self.pairs:
            if pair.a not in ends[pair.between] or pair.b not in ends[pair.between]:
                return f"pairs: {pair.between} {pair.a} and {pair.b} are not both in ranks"
        if speeds and any(each.rank not in range(len(speeds)) for each in ranks):
            return "matmul_flops_per_s: there is not one for each rank"
        return None
