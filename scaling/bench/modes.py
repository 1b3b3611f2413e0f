"""The ways to time a collective."""

import torch

from scaling.bench.ops import Call


def prepared(mode: str, calls: list[Call]) -> list[Call]:
    """What one sample runs, back to back, in place of `calls`."""
    return [_captured(calls)] if mode == "graph" else calls


def _captured(calls: list[Call]) -> Call:
    """Every rank captures and replays alike. NCCL cannot connect during a capture."""
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # The group's watchdog thread queries events, which the default mode forbids to all threads.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for call in calls:
            call()
    graph.replay()  # the first replay also uploads the graph
    return graph.replay
