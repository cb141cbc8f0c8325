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
    """Allocate temporaries on the side stream. Tensors to be kept may be written here, but not allocated."""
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
    """The one side stream of a device, so that each layer reuses the previous layer's memory."""
    return torch.cuda.Stream(device)
