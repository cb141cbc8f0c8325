"""CUDA graphs of the forward pass, for steps so small that launching kernels one by one would outlast them."""

from bisect import bisect_left
from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor

_LARGEST_MIXED = 640  # tokens; from here on the GPU is slower than Python


class StepKind(IntEnum):
    """Each kind of step runs other kernels, and so has graphs of its own."""

    DECODE = 0
    MIXED = 1
    VERIFY = 2


def graph_sizes(most_tokens: int, kind: StepKind) -> list[int]:
    """Token counts to capture. Padding is nearly free while a step is bound by reading the weights."""
    if kind is StepKind.MIXED:
        limit, sizes = min(most_tokens, _LARGEST_MIXED), [16, *range(32, 256, 32), *range(256, _LARGEST_MIXED, 64)]
    else:
        limit, sizes = most_tokens, [1, 2, 4, 8, *range(16, 256, 16), *range(256, most_tokens, 64)]
    return [*(size for size in sizes if size < limit), limit]


class Graphs:
    """The graphs share one memory pool and one output, so a result must be used before the next replay."""

    def __init__(self, stream: torch.cuda.Stream, output: Tensor) -> None:
        self._stream, self._output = stream, output
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[int, StepKind], torch.cuda.CUDAGraph] = {}
        self._sizes: dict[StepKind, list[int]] = {kind: [] for kind in StepKind}

    def capture(self, size: int, kind: StepKind, forward: Callable[[], Tensor], warm_up: bool) -> None:
        """Capture the largest graph first, so that the others fit in its memory. Warming up compiles the kernels."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if warm_up:
                forward()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._output[:size] = forward()
            finally:
                graph.capture_end()
            graph.replay()  # the first launch uploads it
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[size, kind] = graph
        self._sizes[kind] = sorted([*self._sizes[kind], size])

    def size_for(self, tokens: int, kind: StepKind) -> int | None:
        sizes = self._sizes[kind]
        index = bisect_left(sizes, tokens)
        return sizes[index] if index < len(sizes) else None

    def replay(self, size: int, kind: StepKind) -> Tensor:
        self._graphs[size, kind].replay()
        return self._output
