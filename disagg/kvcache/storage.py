"""The pool's tensor."""

import mmap
import os
import secrets
import weakref
from typing import NamedTuple

import torch

from disagg.protocol.layout import KVLayout

SPARE_BLOCKS = 2  # after the usable ones. Transports prove themselves by reading the first and writing the second


class MemoryFile(NamedTuple):
    """Memory that another process can map. It is in no folder, and goes with the last process that holds it."""

    name: str
    fd: int


class KVStorage:
    """Block-major, so that a block is one contiguous region. Unwritten slots may hold anything, NaN included."""

    def __init__(self, layout: KVLayout, num_blocks: int, device: torch.device) -> None:
        self.layout, self.num_blocks = layout, num_blocks
        self.file: MemoryFile | None = None
        raw = self._allocate((num_blocks + SPARE_BLOCKS) * layout.block_bytes, device)
        self.tensor = raw.view(getattr(torch, layout.dtype)).view(-1, *layout.block_shape)
        self.layers = self.tensor.unbind(1)  # each [block, head, part, token, width]
        # As integers, and wide ones, since a copy moves an element a thread and must keep every bit.
        self.rows = raw.view(-1, layout.row_bytes).view(torch.int32 if layout.row_bytes % 8 else torch.int64)

    def _allocate(self, size: int, device: torch.device) -> torch.Tensor:
        if device.type != "cpu" or not hasattr(os, "memfd_create"):
            return torch.empty(size, dtype=torch.uint8, device=device)
        name = f"disagg-kv-{secrets.token_hex(8)}"
        self.file = MemoryFile(name, os.memfd_create(name))
        weakref.finalize(self, os.close, self.file.fd)
        os.ftruncate(self.file.fd, size)
        return torch.frombuffer(mmap.mmap(self.file.fd, size), dtype=torch.uint8)
