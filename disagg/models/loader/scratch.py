"""Where the temporaries of loading live on a GPU.

Torch's allocator gives a segment back to the driver only when all of it is free. A weight that was cut from a freed
temporary's segment would keep the rest of that segment from the KV pool for good. The allocator never hands one
stream's segments to another stream, so temporaries are made on a stream of their own, and weights never are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def scratch(device: torch.device) -> Iterator[None]:
    """Tensors that are to be kept must be allocated outside this block. They may be written inside it."""
    if device.type != "cuda":
        yield
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Every layer uses the same one, so it reuses the memory of the layer before it."""
    return torch.cuda.Stream(device)
