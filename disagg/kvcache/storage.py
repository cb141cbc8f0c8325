"""The pool's tensor."""

import torch

from disagg.protocol.layout import KVLayout


class KVStorage:
    """Block-major, so that a block is one contiguous region. Unwritten slots may hold anything, NaN included."""

    def __init__(self, layout: KVLayout, num_blocks: int, device: torch.device) -> None:
        self.layout = layout
        self.tensor = torch.empty((num_blocks, *layout.block_shape), dtype=getattr(torch, layout.dtype), device=device)
        self.layers = self.tensor.unbind(1)  # each [block, head, part, token, width]
