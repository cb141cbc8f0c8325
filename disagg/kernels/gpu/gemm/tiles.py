"""Tile sizes for quantised weights. Those for groups of 128 inputs were measured on an H100."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.tiles import Tiling, for_element_size
from disagg.kernels.quantized import QuantizedMatrix

# From this size on, a GEMM is compute-bound and has enough tiles for every multiprocessor.
MANY_TOKENS = 1024
_MIN_SPLIT_INPUTS = 512  # with fewer inputs, a program would end before its pipeline had filled
_MIN_BUSY_SHARE = 0.7  # of the multiprocessors. Below it split-K pays, which only the portable kernel has
# By scheme, and by whether it is for experts: the tokens of a tile, and the stages that then fit in shared memory.
# FP4 has the tiles of W4A16.
_HOPPER_STAGES = {
    ("fp8", False): {256: 4, 128: 6},
    ("fp8", True): {128: 3},
    ("w4a16", False): {256: 3, 128: 5},
    ("w4a16", True): {128: 3, 64: 6},
    ("w4a8", False): {256: 5, 128: 8},
    ("w4a8", True): {128: 5, 64: 8},
}
_BAND = tl.constexpr(8)  # tiles of tokens that are worked on together, so that they find the weights in the L2 cache


def size_class(tokens: float) -> int:
    """Round a token count to the size that decides every tiling.

    Steps of 1, 2, 4, ... tokens therefore compile every kernel that any step needs.
    """
    return min(max(16, triton.next_power_of_2(math.ceil(tokens))), MANY_TOKENS)


def quantized_tiling(weight: QuantizedMatrix, size: int, dtype: torch.dtype) -> Tiling:
    """The tiling for the portable GEMM. Its rows are tokens, and its columns are output channels."""
    if size <= 64 and weight.is_fp8:
        tiling = Tiling(size, 64, 4, 5 if size == 16 else 4, resident=4 if size <= 32 else 2)
    elif size <= 64:
        tiling = Tiling(size, 64 if size == 64 and weight.outputs <= 4096 else 128, 4, 4, resident=2)
    elif weight.is_fp8 and weight.quantize_inputs:  # scales for each group need a second accumulator
        tiling = Tiling(256 if size == MANY_TOKENS and weight.scales.shape[-3] == 1 else 128, 128, 8, 4)
    else:
        tiling = Tiling(128, 128, 8, 3)
    return for_element_size(tiling, dtype.itemsize)


def hopper_tiling(weight: QuantizedMatrix, x: Tensor, size: int, experts: int = 0) -> Tiling | None:
    """The tiling for the Hopper GEMM, or None if it cannot take these inputs or would leave much of the card idle."""
    card = hardware(x.device)
    aligned = weight.group_size == 128 and x.shape[1] % 16 == weight.outputs % 16 == 0
    if not (aligned and x.itemsize == 2 and (weight.quantize_inputs or not weight.is_fp8) and card.runs_gluon):
        return None
    stages = _HOPPER_STAGES["fp8" if weight.is_fp8 else "w4a8" if weight.quantize_inputs else "w4a16", bool(experts)]
    columns = 256 if experts else 128  # an expert has fewer tokens
    for rows in stages:
        programs = max(experts, 1) * triton.cdiv(weight.outputs, columns) * (size // rows)
        if size == MANY_TOKENS or programs >= _MIN_BUSY_SHARE * card.multiprocessors:
            return Tiling(rows, columns, 4, stages[rows])
    return None


def num_splits(weight: QuantizedMatrix, size: int, tiling: Tiling, device: torch.device) -> int:
    """Into how many parts to split the inputs (split-K), so that a small GEMM still occupies the whole card."""
    programs = triton.cdiv(weight.outputs, tiling.columns) * triton.cdiv(size, tiling.rows)
    room = tiling.resident * hardware(device).multiprocessors // programs
    return 1 if size == MANY_TOKENS else max(1, min(room, weight.groups * weight.group_size // _MIN_SPLIT_INPUTS))


@triton.jit
def locate(index: tl.tensor, tiles: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile of tokens and the column of channels that have this index in the order of work."""
    first, within = index // (_BAND * COLUMNS) * _BAND, index % (_BAND * COLUMNS)
    height = tl.minimum(tiles - first, _BAND)
    return first + within % height, within // height
