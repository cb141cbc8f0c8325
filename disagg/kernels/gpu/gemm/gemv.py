"""Matrix-vector products, for steps so small that reading the weights is their only real cost.

A program takes a few output channels over all of the inputs, so nothing is left to be summed afterwards. It loads its
first weights while earlier kernels still run. It also does the work of the small kernels around it: the norm and the
quantisation of its input, the gated activation, and the weighted sum of a token's experts.

A *lane* takes one *vector* of a channel at a time, which is eight weights, or sixteen at 4 bits. A tile is a tuple of
*parts*, which on a GPU have one channel each. They then all have the input's layout, and stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.activation import Activation
from disagg.kernels.gpu.gemm.activations import take_norm
from disagg.kernels.gpu.gemm.gemv_inputs import ELEMENTS, Shape, measure_inputs
from disagg.kernels.gpu.gemm.gemv_mainloop import load_tile, locate_vectors, multiply, stack
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.launching import pdl_arguments, prefetch, wait_for_earlier_kernels, wait_then_let_next_start
from disagg.kernels.gpu.rows import activated
from disagg.kernels.interface import Rows
from disagg.kernels.quantized import Matrix, QuantizedMatrix

# Every program would compute the norm, which is more than a larger matrix of 4-bit weights has time for.
_MAX_4_BIT_OUTPUTS_WITH_NORM = 8192


@triton.jit
def _channels(listed: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The matrix's rows for these places in the order of work, in which each gate is followed by its up projection."""
    if S.outputs % S.channels:
        listed = tl.minimum(listed, S.outputs - 1)
    return listed // 2 + listed % 2 * (S.outputs // 2) if S.gated else listed


@triton.jit
def _of_each_expert(values: tl.tensor, channels: tl.tuple, experts: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Load the entry of `[expert, out]` that belongs to each of the sums."""
    parts: tl.tuple = ()
    for part in tl.static_range(len(channels)):
        parts += (tl.load(values + experts * S.outputs + channels[part]).to(tl.float32),)
    return stack(parts).reshape(parts[0].shape[0], parts[0].shape[1], len(parts))


@triton.jit
def _prefetch_tile(
    matrix: tl.tuple, first: tl.tensor, experts: tl.tensor, vectors: tl.tensor, S: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Start to bring a later tile into the L2 cache. Eight lanes share 64 bytes, so each asks for other channels."""
    for eighth in tl.static_range((S.channels + 7) // 8):
        channel = _channels(first + (8 * eighth + vectors % 8) % S.channels, S)
        words, scales = locate_vectors(matrix, experts, tl.minimum(vectors, S.vectors - 1), S)
        prefetch(words + channel * S.group_vectors, USE_PDL)
        if eighth == 0:
            prefetch(scales + channel * max(S.fp4_blocks, 1), USE_PDL)


@triton.jit
def _gemv(
    x: tl.tensor,
    norm: tl.tuple,
    matrix: tl.tuple,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    base: tl.tensor,
    base_gate: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    S: tl.constexpr,
    ALL_LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`norm` is (residual, gain, epsilon, normed, new residual).

    `matrix` is (codes, scales, bias, the outputs' scales).
    """
    CHANNELS: tl.constexpr = S.channels
    PARTS: tl.constexpr = S.parts
    row, first = tl.program_id(0), tl.program_id(1).to(tl.uint32) * CHANNELS
    channels: tl.tuple = ()
    for part in tl.static_range(PARTS):
        channels += (_channels(first + part + tl.arange(0, CHANNELS // PARTS)[:, None, None], S),)
    lanes = tl.arange(0, ALL_LANES)[None, :, None]
    vectors = lanes % S.lanes
    pairs = row if S.summed == 1 else row * S.summed + tl.minimum(lanes // S.lanes, S.summed - 1)
    # The experts' first product follows the routing, and must wait for it. The second then has no need to.
    FOLLOWS_ROUTING: tl.constexpr = topk_ids is not None and topk_weights is None
    if FOLLOWS_ROUTING:
        wait_then_let_next_start(USE_PDL)
    experts = 0
    if topk_ids is not None:
        experts = tl.load(topk_ids + pairs).to(tl.int64)
        if tl.load(topk_ids + row * S.summed) < 0:  # a graph's padding
            wait_for_earlier_kernels(USE_PDL)
            return
    tile = load_tile(matrix, channels, experts, vectors, S)
    STEPS: tl.constexpr = (S.vectors + S.lanes - 1) // S.lanes
    if S.prefetches and STEPS > 1:
        _prefetch_tile(matrix, first, experts, S.lanes + vectors, S, USE_PDL)
    for index in tl.static_range(2, 4):  # the biases and the outputs' scales, which would otherwise stall the last step
        if matrix[index] is not None:
            prefetch(matrix[index] + experts * S.outputs + _channels(first + vectors % CHANNELS, S), USE_PDL)
    if norm[1] is not None:
        prefetch(norm[1] + tl.minimum(lanes * 32, S.inputs - 1), USE_PDL)
    if not FOLLOWS_ROUTING:
        wait_for_earlier_kernels(USE_PDL)

    x += pairs // S.outputs_per_row * X_STRIDE
    factors = measure_inputs(x, norm, row, vectors, S)
    sums = multiply(tile, x, norm, row, vectors, factors, S)
    for step in tl.range(1, STEPS, num_stages=1):
        later = step * S.lanes + vectors
        if S.prefetches and STEPS > 2:
            _prefetch_tile(matrix, first, experts, later + S.lanes, S, USE_PDL)
        sums += multiply(load_tile(matrix, channels, experts, later, S), x, norm, row, later, factors, S)
    gains = factors[1]
    if topk_weights is not None:
        # Each expert has its own scales and biases, so they are applied before the sum. Its first lane adds the bias.
        if matrix[3] is not None:
            sums *= _of_each_expert(matrix[3], channels, experts, S)
        if matrix[2] is not None:
            sums += tl.where(vectors == 0, _of_each_expert(matrix[2], channels, experts, S) / gains, 0.0)
        sums *= gains * tl.load(topk_weights + pairs) * (lanes < S.summed * S.lanes)
    results = tl.sum(sums, 1).reshape(CHANNELS)
    if topk_weights is None:
        results *= gains
        if matrix[3] is not None:
            results *= tl.load(matrix[3] + experts * S.outputs + _channels(first + tl.arange(0, CHANNELS), S))
        if matrix[2] is not None:
            results += tl.load(matrix[2] + experts * S.outputs + _channels(first + tl.arange(0, CHANNELS), S))
    if S.gated:
        gate, up = results.reshape(CHANNELS // 2, 2).split()
        results = activated(gate, up, ACTIVATION)
    WIDTH: tl.constexpr = S.outputs // 2 if S.gated else S.outputs
    columns = tl.program_id(1) * results.shape[0] + tl.arange(0, results.shape[0])
    if base is not None:
        gain = 1.0 if base_gate is None else tl.sigmoid(tl.load(base_gate + row).to(tl.float32))
        results += gain * tl.load(base + row * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, results, columns < WIDTH)


def takes(matrix: Matrix) -> bool:
    return not isinstance(matrix, QuantizedMatrix) or matrix.order is None


def gemv(
    x: Rows,
    matrix: Matrix,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    topk_ids: Tensor | None = None,
    combine: tuple[Tensor | None, ...] = (None, None, None),
) -> Tensor:
    """Multiply each row by the matrix, and so read the matrix once for each.

    With `topk_ids` it is a stack of experts, and each token gets a row for each of its own. If `combine` has their
    weights, a base and the base's gate, then `x` has those rows, and each token gets their weighted sum.
    """
    is_busy = (
        isinstance(matrix, QuantizedMatrix) and not matrix.is_fp8 and matrix.outputs > _MAX_4_BIT_OUTPUTS_WITH_NORM
    )
    x, norm = take_norm(x, topk_ids is None and not is_busy)
    x = x if x.stride(1) == 1 else x.contiguous()
    gated = activation is not None
    summed = topk_ids.shape[1] if topk_ids is not None and combine[0] is not None else 1
    rows = (len(x) if topk_ids is None else topk_ids.numel()) // summed
    shape, warps = _tiled(_shape(x, matrix, gated, summed, rows * summed // len(x)), rows, x.device)
    tensors: tuple[Matrix | None, ...] = matrix, None, bias, None
    if isinstance(matrix, QuantizedMatrix):
        tensors = matrix.codes.view(torch.uint8), matrix.scales, bias, matrix.output_scales
    out = x.new_empty(rows, shape.outputs // (2 if gated else 1), dtype=out_dtype)
    _gemv[(rows, triton.cdiv(shape.outputs, shape.channels))](
        x, norm, tensors, topk_ids, *combine, out, x.stride(0), shape,
        triton.next_power_of_2(summed) * shape.lanes, activation, num_warps=warps, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


def _shape(x: Tensor, matrix: Matrix, gated: bool, summed: int, outputs_per_row: int) -> Shape:
    inputs = x.shape[1]
    if not isinstance(matrix, QuantizedMatrix):
        return Shape(inputs, matrix.shape[-2], gated, summed, outputs_per_row, triton.cdiv(inputs, ELEMENTS.value))
    group_vectors = matrix.codes.shape[-1] // ELEMENTS.value
    has_instructions = not triton.knobs.runtime.interpret and (hardware(x.device).has_fp8 or not matrix.is_fp8)
    shares_scales = matrix.outputs % (matrix.shared_rows * (2 if gated else 1)) == 0
    return Shape(
        inputs, matrix.outputs, gated, summed, outputs_per_row, matrix.groups * group_vectors, group_vectors,
        matrix.scales.shape[-3], matrix.shared_rows if shares_scales else 1, not matrix.is_fp8, matrix.fp4_blocks,
        matrix.quantize_inputs, has_instructions and x.itemsize == 2,
    )  # fmt: skip


def _tiled(shape: Shape, rows: int, device: torch.device) -> tuple[Shape, int]:
    """Choose a program's channels and lanes, and its warps."""
    experts = triton.next_power_of_2(shape.summed)
    if not shape.group_vectors or (shape.fp4_blocks and shape.summed > 1):
        channels, warps = 8, 8
    elif shape.fp4_blocks and shape.outputs_per_row > 1:  # the experts' first product, which cannot load ahead
        channels, warps = 8, 2
    elif shape.is_4_bit and shape.gated and shape.outputs_per_row == 1 and shape.outputs > 16384:
        # Here programs of two warps are the quickest, but only if they prefetch. Elsewhere prefetching costs time.
        shape, channels, warps = shape._replace(prefetches=True), 16 if shape.fp4_blocks else 8, 2
    elif shape.fp4_blocks and max(shape.inputs, shape.outputs) <= 4096:
        channels, warps = 8, 4
    elif shape.is_4_bit:
        channels, warps = (8, 8) if shape.inputs > 8192 else (16, 4)
    elif shape.summed > 1:
        channels, warps = (8, 16) if rows == 1 else (16, 4)
    else:
        channels, warps = (16, 4) if rows > 16 else (16, 8)
    programs = triton.next_power_of_2(rows) * shape.outputs // channels
    while channels > (2 if shape.gated else 1) and programs < hardware(device).multiprocessors:
        channels, programs = channels // 2, programs * 2
    lanes, parts = min(max(32 * warps // experts, 1), triton.next_power_of_2(shape.vectors)), channels
    if shape.fp4_blocks and lanes > 32 and -shape.vectors % lanes > shape.vectors // 4:
        lanes //= 2  # or many of them would have nothing to do in the last step
    if triton.knobs.runtime.interpret:  # which is slow for each program and each part, and not for each element
        channels, parts = min(triton.next_power_of_2(shape.outputs), 256), 1
    return shape._replace(channels=channels, parts=parts, lanes=lanes), min(max(lanes * experts // 32, 1), warps)
