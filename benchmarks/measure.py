"""Timing on the GPU, and printing tables."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch


def graph_seconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time of `work` as a CUDA graph, replayed back to back, so that no launch is counted."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 3)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events[2:])) / 1e3


def require_same(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    if not error < 1e-2:
        raise SystemExit(f"the outputs differ by {error:.3g}, so their times mean nothing")


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
