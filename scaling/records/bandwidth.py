"""nccl-tests' arithmetic (doc/PERFORMANCE.md and src/*.cu in NVIDIA/nccl-tests)."""

from collections.abc import Callable

BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "all_gather": lambda ranks: (ranks - 1) / ranks,
    "reduce_scatter": lambda ranks: (ranks - 1) / ranks,
    "all_to_all": lambda ranks: (ranks - 1) / ranks,
    "broadcast": lambda ranks: 1,
    "reduce": lambda ranks: 1,
    "gather": lambda ranks: (ranks - 1) / ranks,
    "scatter": lambda ranks: (ranks - 1) / ranks,
    "sendrecv": lambda ranks: 1,
}


def bandwidths(
    op: str, ranks: int, size_bytes: int, time_s: float
) -> tuple[float | None, float | None]:
    """Algorithm and bus bandwidth. One rank moves nothing over a link, so it has neither."""
    if ranks == 1:
        return None, None
    algbw = size_bytes / time_s
    return algbw, algbw * BUS_FACTORS[op](ranks)
