"""CUDA graphs of the forward pass, for steps so small that launching kernels one by one would outlast them."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

_LARGEST_MIXED = 640  # tokens; from here on the GPU is slower than Python


def graph_sizes(max_seqs: int, max_tokens: int, with_prompts: bool) -> list[int]:
    """Token counts to capture. Padding is nearly free while a step is bound by reading the weights."""
    if with_prompts:
        limit, sizes = min(max_tokens, _LARGEST_MIXED), [16, *range(32, 256, 32), *range(256, _LARGEST_MIXED, 64)]
    else:
        limit, sizes = max_seqs, [1, 2, 4, 8, *range(16, 256, 16), *range(256, max_seqs, 64)]
    return [*(size for size in sizes if size < limit), limit]


class Graphs:
    """They share one memory pool and one output, so a result must be used before the next replay."""

    def __init__(self, stream: torch.cuda.Stream, output: Tensor) -> None:
        self._stream, self._output = stream, output
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        self._sizes: dict[bool, list[int]] = {False: [], True: []}

    def capture(self, size: int, with_prompts: bool, forward: Callable[[], Tensor], rehearse: bool) -> None:
        """Capture the largest first, so that the others fit in its memory. A rehearsal compiles what it will need."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if rehearse:
                forward()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._output[:size] = forward()
            finally:
                graph.capture_end()
            graph.replay()  # the first launch uploads it
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[size, with_prompts] = graph
        self._sizes[with_prompts] = sorted([*self._sizes[with_prompts], size])

    def size_for(self, tokens: int, with_prompts: bool) -> int | None:
        sizes = self._sizes[with_prompts]
        index = bisect_left(sizes, tokens)
        return sizes[index] if index < len(sizes) else None

    def replay(self, size: int, with_prompts: bool) -> Tensor:
        self._graphs[size, with_prompts].replay()
        return self._output
