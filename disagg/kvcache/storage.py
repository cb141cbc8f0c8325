"""The tensor that holds a pool's blocks."""

import mmap
import os
import secrets
import weakref
from contextlib import suppress
from typing import NamedTuple

import torch

from disagg.protocol.layout import KVLayout

SPARE_BLOCKS = 2  # after the usable ones. Transports prove themselves by reading the first and writing the second


class MemoryFile(NamedTuple):
    """Memory that another process can map. It is in no folder, and goes with the last process that holds it."""

    name: str
    fd: int


def shareable(size: int) -> tuple[torch.Tensor, MemoryFile | None]:
    """Allocate host memory that other processes can map, if the system can. Its file closes with the last view."""
    if not hasattr(os, "memfd_create"):
        return torch.empty(size, dtype=torch.uint8), None
    name = f"disagg-kv-{secrets.token_hex(8)}"
    file = MemoryFile(name, os.memfd_create(name))
    os.ftruncate(file.fd, size)
    memory = mmap.mmap(file.fd, size)
    weakref.finalize(memory, os.close, file.fd)
    return torch.frombuffer(memory, dtype=torch.uint8), file


def private(size: int) -> torch.Tensor:
    """Allocate host memory that starts at a page. It is in huge pages if the system has them, which pin faster."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class KVStorage:
    """Each block is one contiguous region of it. Slots that were never written may hold anything, NaN included."""

    def __init__(self, layout: KVLayout, num_blocks: int, device: torch.device, is_shared: bool = True) -> None:
        self.layout, self.num_blocks = layout, num_blocks
        size = (num_blocks + SPARE_BLOCKS) * layout.block_bytes
        if device.type == "cpu":
            raw, self.file = shareable(size) if is_shared else (private(size), None)
        else:
            raw, self.file = torch.empty(size, dtype=torch.uint8, device=device), None
        if layout.is_bytes:
            self.tensor = raw.view(-1, *layout.block_shape[:2], layout.row_bytes)
        else:
            self.tensor = raw.view(getattr(torch, layout.dtype)).view(-1, *layout.block_shape)
        self.layers = self.tensor.unbind(1)  # each [block, head, ...]
        # As integers, and wide ones, since a copy moves an element a thread and must keep every bit.
        self.rows = raw.view(-1, layout.row_bytes).view(torch.int32 if layout.row_bytes % 8 else torch.int64)

    def scramble(self, blocks: int | None = None) -> None:
        """Fill the first blocks with finite noise, for timing: a GPU's clock depends on the values."""
        if self.layout.is_bytes:
            self.tensor[:blocks].random_(256).bitwise_and_(0xB7)  # under 1, in floats of any width
        else:
            self.tensor[:blocks].normal_()
