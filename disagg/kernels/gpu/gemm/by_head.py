"""MLA's absorbed up-projections, in which each head has a matrix of its own."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention.softmax import dot
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import padded
from disagg.kernels.reference import attention as reference

_TOKENS, _TILE_BYTES = 16, 16384  # a program's tokens, and its weights
_MAX_PROGRAMS = 512  # for a larger product, cuBLAS is quicker


@triton.jit(do_not_specialize=["tokens"])
def _project_heads(
    x: tl.tensor,
    weights: tl.tensor,
    appended: tl.tensor,
    out: tl.tensor,
    tokens: int,
    X_STRIDES: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    APPENDED: tl.constexpr,
    PADDED_APPENDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Unlike cuBLAS, this loads its weights while the kernels before it still run."""
    rows, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    columns, inputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    own = weights + head * WEIGHT_STRIDES[0] + inputs[:, None] * WEIGHT_STRIDES[1] + columns * WEIGHT_STRIDES[2]
    matrix = tl.load(own, (inputs < INPUTS)[:, None] & (columns < OUTPUTS), 0.0)
    wait_for_earlier_kernels(USE_PDL)
    valid, vectors = rows < tokens, rows * tl.num_programs(2) + head
    values = tl.load(x + rows * X_STRIDES[0] + head * X_STRIDES[1] + inputs, valid & (inputs < INPUTS), 0.0)
    results = out + vectors * (OUTPUTS + APPENDED)
    if appended is not None and tl.program_id(1) == 0:
        channels = tl.arange(0, PADDED_APPENDED)[None, :]
        is_copied = valid & (channels < APPENDED)
        tl.store(results + OUTPUTS + channels, tl.load(appended + vectors * APPENDED + channels, is_copied), is_copied)
    tl.store(results + columns, dot(values, matrix), valid & (columns < OUTPUTS))


def project_heads(x: Tensor, weights: Tensor, out: Tensor, appended: Tensor | None = None) -> Tensor:
    tokens, (heads, inputs, outputs) = len(x), weights.shape
    depth, extra = padded(inputs), 0 if appended is None else appended.shape[2]
    columns = padded(min(_TILE_BYTES // (depth * x.itemsize), outputs))
    tiles = triton.cdiv(outputs, columns)
    if padded(tokens) * tiles * heads > _MAX_PROGRAMS * _TOKENS:
        return reference.project_heads(x, weights, out, appended)
    _project_heads[(triton.cdiv(tokens, _TOKENS), tiles, heads)](
        x, weights, appended, out, tokens, x.stride(), weights.stride(), inputs, depth, outputs, extra, padded(extra),
        _TOKENS, columns, **pdl_arguments(x.device),
    )  # fmt: skip
    return out
