"""The parts of a `train` record. docs/training.md describes each field."""

from typing import Literal

from scaling.records.base import Fields


class Gradient(Fields):
    size_bytes: int
    ready_s: float  # from the start of the forward pass


class Bucket(Gradient):
    done_s: float | None = None
    idle_time_s: float | None = None  # its all-reduce with nothing else running


class Communication(Fields):
    time_s: float
    hidden_share: float
    busbw_bytes_per_s: float
    idle_busbw_bytes_per_s: float


class Straggler(Fields):
    rank: int
    host: str
    cause: Literal["compute", "input"]
    late_s: float


class GpuUse(Fields):
    rank: int
    samples: int
    utilisation: float | None = None
    sm_clock_hz: float | None = None
    lowest_sm_clock_hz: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    throttled: dict[str, float] | None = None  # each reason's share of the samples
