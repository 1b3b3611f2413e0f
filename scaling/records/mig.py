"""The record of `scaling.mig`."""

from typing import Literal

from scaling.records.base import Fields
from scaling.records.runs import Run


class Tenant(Fields):
    """One rank's own training, on a slice or a whole GPU."""

    rank: int
    uuid: str | None
    whole: bool
    profile: str | None = None
    card: str | None = None
    alone_samples_per_s: float | None = None
    together_samples_per_s: float | None = None
    interference: float | None = None  # the share of its throughput that a slice lost
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    error: str | None = None
    samples_s: dict[str, list[float]] = {}


class Card(Fields):
    uuid: str
    name: str | None
    ranks: list[int]
    samples_per_s: float  # of its granted slices, all at once
    against_whole: float | None  # where a whole GPU of the same kind ran too


class Mig(Run):
    kind: Literal["mig"] = "mig"
    tenants: list[Tenant] = []
    cards: list[Card] = []
