"""Random-looking numbers that depend on their keys alone, so that any rank can compute any."""

import numpy as np


def mixed(*keys: int | np.ndarray) -> np.ndarray:
    """Non-negative integers. Each key is folded in with the finaliser of SplitMix64."""
    state = np.zeros(1, dtype=np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)
