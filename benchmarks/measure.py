"""Timing on the GPU, and printing tables."""

import statistics
import time
from collections.abc import Callable
from itertools import chain, pairwise

import torch


def graph_seconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time of `work` as a CUDA graph, replayed back to back, so that no launch is counted."""
    return statistics.median(_replay(_capture(work), repeats))


def seconds_in_turn(works: list[Callable[[], object]]) -> list[float]:
    """The same for several, in three rounds, since the card's clock falls as it warms."""
    graphs = [_capture(work) for work in works]
    time.sleep(0.3)  # a capture frees memory, and whatever is timed straight after that runs slow
    rounds = [[_replay(graph, 10) for graph in graphs] for _ in range(3)]
    return [statistics.median(chain(*times)) for times in zip(*rounds, strict=True)]


def _capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, repeats: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 3)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events[2:])]


def require_same(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    if not error < 1e-2:
        raise SystemExit(f"the outputs differ by {error:.3g}, so their times mean nothing")


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
