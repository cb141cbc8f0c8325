"""How a GEMV reads its input, which it norms and quantises on the way. The tensors are `[1, lane, element]`."""

from typing import NamedTuple

import triton
import triton.language as tl

from disagg.kernels.gpu.gemm.activations import quantization_scale
from disagg.kernels.gpu.gemm.mainloop import upcast_fp8

ELEMENTS = tl.constexpr(8)  # in a vector


class Shape(NamedTuple):
    """What is fixed about a GEMV when it is compiled. Its kernels call it `S`."""

    inputs: int
    outputs: int  # of the matrix, and so twice those of a gated result
    gated: bool
    summed: int  # how many experts' results are added up in each output row
    outputs_per_row: int  # output rows for each input row
    vectors: int  # in one channel's weights
    group_vectors: int = 0  # in a group of quantised inputs, or 0 for a plain matrix
    scales: int = 0  # for each channel
    shared_rows: int = 1
    is_4_bit: bool = False
    fp4_blocks: int = 0  # in each half of a group, or 0 unless the weights are FP4
    quantizes: bool = False  # whether the input is rounded to FP8
    in_halves: bool = False  # whether a vector is multiplied in float16, with inline PTX
    channels: int = 0  # that one program takes
    parts: int = 0  # the tensors among which they are divided
    lanes: int = 0  # for each of the experts that are summed
    prefetches: bool = False  # whether each step asks the L2 cache for the next one's weights


@triton.jit
def _load(x: tl.tensor, norm: tl.tuple, row: tl.tensor, vectors: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Load the input with its residual added, and also that sum times the norm's gain."""
    columns = vectors * ELEMENTS + tl.arange(0, ELEMENTS)[None, None, :]
    values = tl.load(x + columns, columns < S.inputs, 0.0)
    if norm[0] is not None:
        values += tl.load(norm[0] + row * S.inputs + columns, columns < S.inputs, 0.0)
    gained = values.to(tl.float32)
    if norm[1] is not None:
        gained *= tl.load(norm[1] + columns, columns < S.inputs, 0.0).to(tl.float32)
    return columns, values, gained


@triton.jit
def measure_inputs(
    x: tl.tensor, norm: tl.tuple, row: tl.tensor, vectors: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of the input's root mean square, and each lane's scale in FP8. Each is 1 if it is not needed."""
    LANES: tl.constexpr = S.lanes
    inverse_rms, scale = 1.0, 1.0
    if norm[1] is not None or S.quantizes:
        squares, largest = tl.zeros(vectors.shape, tl.float32), tl.zeros(vectors.shape, tl.float32)
        for step in tl.static_range((S.inputs + LANES * ELEMENTS - 1) // (LANES * ELEMENTS)):
            _, values, gained = _load(x, norm, row, step * LANES + vectors, S)
            squares += tl.sum(values.to(tl.float32) * values.to(tl.float32), 2, keep_dims=True)
            largest = tl.maximum(largest, tl.max(tl.abs(gained), 2, keep_dims=True))
        if norm[1] is not None:
            inverse_rms = tl.rsqrt(tl.sum(tl.sum(squares, 1)) / S.inputs + norm[2])
        if S.quantizes:
            if S.summed == 1:
                largest = tl.max(tl.max(largest, 1))
            else:
                by_expert = largest.reshape(vectors.shape[1] // LANES, LANES)
                largest = tl.max(by_expert, 1, keep_dims=True).broadcast_to(by_expert.shape).reshape(vectors.shape)
            scale = quantization_scale((largest * inverse_rms).to(x.dtype.element_ty).to(tl.float32))
    return inverse_rms, scale


@triton.jit
def read_inputs(
    x: tl.tensor, norm: tl.tuple, row: tl.tensor, vectors: tl.tensor, factors: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """Load inputs in float32, normed and rounded as separate kernels would leave them, but without their scale.

    A row's first program also stores the norm's results.
    """
    columns, values, gained = _load(x, norm, row, vectors, S)
    if norm[1] is not None:
        normed = (gained * factors[0]).to(values.dtype)
        if tl.program_id(1) == 0:
            tl.store(norm[3] + row * S.inputs + columns, normed, columns < S.inputs)
            if norm[0] is not None:
                tl.store(norm[4] + row * S.inputs + columns, values, columns < S.inputs)
        gained = normed.to(tl.float32)
    if S.quantizes:
        gained = upcast_fp8((gained * tl.div_rn(1.0, factors[1])).to(tl.float8e4nv))
    return gained
