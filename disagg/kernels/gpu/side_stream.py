"""A second CUDA stream, on which a few small kernels run beside those of the step's own stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from disagg.kernels.interface import Rows, as_tensor

_TOKENS = range(2, 257)  # one token's kernels already overlap, and those of a larger step each fill the GPU


@cache
def _beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    # torch hands out the streams of one priority in turn. The hand-off's copies use -1, and must not join a graph.
    return torch.cuda.Stream(stream.device, priority=-2)


@contextmanager
def side_stream(x: Rows) -> Iterator[Callable[[], None]]:
    if len(x) not in _TOKENS or not (rows := as_tensor(x)).is_cuda:
        yield lambda: None
        return
    side = _beside(own := torch.cuda.current_stream(rows.device))
    side.wait_stream(own)  # which also makes it safe to reuse the memory of the last results
    with torch.cuda.stream(side):
        yield partial(own.wait_stream, side)
