"""Tile sizes for quantised weights. They are reasoned from an H100's registers and shared memory, and not measured."""

import math

import torch
import triton

from disagg.kernels.gpu.tiles import Tiling, _fit, multiprocessors
from disagg.kernels.packed import Packed

# From here on a product is bound by arithmetic, and has tiles enough for every multiprocessor.
MANY_TOKENS = 1024
_FEWEST_INPUTS = 512  # of one program, which would otherwise end before its pipeline had filled


def size_class(tokens: float) -> int:
    """Every choice follows from this alone, so steps of 1, 2, 4, ... tokens compile all that any step needs."""
    return min(max(16, triton.next_power_of_2(math.ceil(tokens))), MANY_TOKENS)


def packed_tiling(weight: Packed, size: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    """Rows are tokens, and columns are output channels."""
    if size <= 64:
        tiling = Tiling(size, 64, 4, 5 if size == 16 else 4, resident=4 if size <= 32 else 2)
    elif weight.is_fp8 and weight.narrow_inputs:
        tiling = Tiling(256 if size == MANY_TOKENS else 128, 128, 8, 4)
    else:
        tiling = Tiling(128, 128, 8, 3)
    return _fit(tiling, dtype.itemsize, device)


def splits(weight: Packed, size: int, tiling: Tiling, device: torch.device) -> int:
    """Into how many parts to cut the inputs, so that a small product still occupies the whole card."""
    programs = triton.cdiv(weight.outputs, tiling.columns) * triton.cdiv(size, tiling.rows)
    room = tiling.resident * multiprocessors(device) // programs
    return 1 if size == MANY_TOKENS else max(1, min(room, weight.groups * weight.group_size // _FEWEST_INPUTS))
