"""Large GEMMs with quantised weights, for Hopper. Each of two consumer warp groups takes half of a tile's channels.

After every 128 inputs, a consumer must scale its accumulators or dequantise more codes, and meanwhile the tensor cores
can work for the other one. Plain Triton would keep the two in lockstep. A program is persistent: it goes from tile to
tile, so the next tile is loaded while this one is stored.
"""

import math

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from disagg.kernels.activation import Activation
from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.gemm.fp4 import CODE_UNIT
from disagg.kernels.gpu.gemm.hopper_mainloop import GROUP_SIZE, Shared, Sizes, accumulate
from disagg.kernels.gpu.gemm.tiles import locate
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.hopper import ROWS
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.rows import activation_terms
from disagg.kernels.gpu.tiles import Tiling
from disagg.kernels.quantized import QuantizedMatrix


@gluon.jit
def _own_tiles(tiles: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    return gl.cdiv(tiles * SIZES.columns - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _own_tile(done: gl.tensor, tiles: gl.tensor, SIZES: gl.constexpr) -> gl.tuple:
    """The tile of tokens and the column of channels that this program takes after `done` others."""
    return locate(gl.program_id(0) + done * gl.num_programs(0), tiles, SIZES.columns)


@gluon.jit
def _rows(
    tile_rows: gl.tensor, tile: gl.tensor, count: gl.tensor, TOKENS: gl.constexpr, layout: gl.constexpr
) -> gl.tuple:
    """A tile's rows in the output, and which of them are valid."""
    rows = tile * TOKENS + gl.arange(0, TOKENS, layout)
    if tile_rows is not None:
        rows = gl.load(tile_rows + rows)
    return rows, rows < count if tile_rows is None else rows >= 0


@gluon.jit
def _fetch(
    shared: Shared,
    x: gl.tensor,
    x_scales: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    tile_rows: gl.tensor,
    tile_experts: gl.tensor,
    count: gl.tensor,
    tiles: gl.tensor,
    SIZES: gl.constexpr,
) -> None:
    """The producer's loop.

    It gathers an expert's tokens. For a dense matrix `x` is a TMA descriptor, which is quicker.
    """
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    BITS: gl.constexpr = shared.inputs.dtype.primitive_bitwidth
    PARTS: gl.constexpr = shared.codes.shape[1]
    RUN: gl.constexpr = shared.codes.shape[2] // shared.scales.shape[2]
    WEIGHT_BYTES: gl.constexpr = codes.block_type.nbytes + scales.block_type.nbytes
    for done in range(_own_tiles(tiles, SIZES)):
        tile, column = _own_tile(done, tiles, SIZES)
        expert, channel = 0 if tile_experts is None else gl.load(tile_experts + tile), column * shared.codes.shape[2]
        if tile_rows is not None:
            rows, valid = _rows(tile_rows, tile, count, TOKENS, gl.SliceLayout(1, hopper.row_major(1024 // BITS, BITS)))
            inputs = x + (rows.to(gl.uint32) // SIZES.outputs_per_row).to(gl.uint64) * SIZES.inputs
        if x_scales is not None:
            scaled, has_scale = _rows(
                tile_rows, tile, count, TOKENS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
            )
            scale_stage = hopper.wait_empty(shared.token_scale_ring, done)
            token_scales = x_scales + scaled // SIZES.outputs_per_row
            hopper.async_load(shared.token_scales.index(scale_stage), token_scales, has_scale)
            hopper.mark_full(shared.token_scale_ring, scale_stage)
        for group in range(SIZES.groups):
            stage = hopper.wait_empty(shared.ring, done * SIZES.groups + group)
            full = shared.ring.full.index(stage)
            mbarrier.expect(full, WEIGHT_BYTES + (x.block_type.nbytes if tile_rows is None else 0))
            source = [(expert * SIZES.groups + group) * PARTS, channel, 0]
            hopper.tma_load(codes, source, full, shared.codes.index(stage))
            source = [(expert * SIZES.scales + group % SIZES.scales) * PARTS, channel // RUN, 0]
            hopper.tma_load(scales, source, full, shared.scales.index(stage))
            if tile_rows is None:
                hopper.tma_load(x, [tile * TOKENS, group * GROUP_SIZE], full, shared.inputs.index(stage))
            else:
                length = SIZES.inputs - group * GROUP_SIZE if SIZES.inputs % GROUP_SIZE else None
                hopper.fetch_rows(shared.inputs.index(stage), inputs + group * GROUP_SIZE, valid, length)
                hopper.mark_full(shared.ring, stage)


@gluon.jit
def _activated(gate: gl.tensor, up: gl.tensor, ACTIVATION: gl.constexpr) -> gl.tensor:
    """The sigmoid is exact to within 1/4096. It takes one special-function instruction, where Triton's takes two."""
    gate, argument, up = activation_terms(gate, up, ACTIVATION)
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * argument], gl.float32, True, 1)
    return (0.5 * gate + 0.5 * gate * tanh) * up


@gluon.jit
def _scale_and_shift(
    acc: gl.tensor, by_channel: gl.tuple, row: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr
) -> gl.tensor:
    """`by_channel` is the output scales and the biases, in rows of `WIDTH`. `acc` starts at `first` in its `row`."""
    channels = row * WIDTH + gl.minimum(first + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout)), WIDTH - 1)
    if by_channel[0] is not None:
        acc *= (gl.load(by_channel[0] + channels) * (1 / CODE_UNIT))[:, None]
    if by_channel[1] is not None:
        acc += gl.load(by_channel[1] + channels).to(gl.float32)[:, None]
    return acc


@gluon.jit
def _compute(
    shared: Shared,
    out: gl.tensor,
    by_channel: gl.tuple,
    tile_rows: gl.tensor,
    tile_experts: gl.tensor,
    count: gl.tensor,
    tiles: gl.tensor,
    SIZES: gl.constexpr,
    ACTIVATION: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    STORED: gl.constexpr = hopper.row_major(ROWS)
    MODEL_DTYPE: gl.constexpr = out.dtype.element_ty
    PARTS: gl.constexpr = shared.codes.shape[1]
    for done in range(_own_tiles(tiles, SIZES)):
        tile, column = _own_tile(done, tiles, SIZES)
        expert = 0 if tile_experts is None else gl.load(tile_experts + tile)
        accs = accumulate(shared, done, SIZES, MODEL_DTYPE, CONSUMER)
        rows, valid = _rows(tile_rows, tile, count, shared.inputs.shape[1], gl.SliceLayout(1, STORED))
        for block in gl.static_range(len(accs) // PARTS):
            channel = column * shared.codes.shape[2] + (2 * block + CONSUMER) * ROWS
            acc = _scale_and_shift(accs[block], by_channel, expert * PARTS, channel, SIZES.width)
            if PARTS == 2:
                up = _scale_and_shift(accs[1], by_channel, expert * PARTS + 1, channel, SIZES.width)
                acc = _activated(acc, up, ACTIVATION)
            results = acc.to(MODEL_DTYPE).permute(1, 0)
            if tile_rows is not None:  # an expert's tiles are short, and a layout conversion would take many rounds
                shared.staging.index(CONSUMER).store(results)
                results = shared.staging.index(CONSUMER).load(STORED)
            columns = channel + gl.arange(0, ROWS, gl.SliceLayout(0, STORED))[None, :]
            destination = out + rows.to(gl.int64)[:, None] * SIZES.width + columns
            gl.store(destination, gl.convert_layout(results, STORED), valid[:, None] & (columns < SIZES.width))


@gluon.jit
def _make_stages(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=["count"])
def _hopper_gemm(
    x: gl.tensor,
    x_scales: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    by_channel: gl.tuple,
    out: gl.tensor,
    count: int,
    tile_rows: gl.tensor,
    tile_experts: gl.tensor,
    used_tiles: gl.tensor,
    SIZES: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TOKENS: gl.constexpr,
    STAGES: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Compute the `count` rows of `out`. For experts, each of the `used_tiles` has its rows and its expert listed."""
    WARPS: gl.constexpr = 1 if tile_rows is None else 4  # the producer's
    inputs = hopper.make_tiles(x.dtype if tile_rows is None else x.dtype.element_ty, STAGES, TOKENS, GROUP_SIZE)
    ring = hopper.make_ring(STAGES, 1 if tile_rows is None else 32 * WARPS + 1)  # one thread expects the TMA's bytes
    # A barrier that is initialised must be used. Otherwise its memory is reused, and a context switch between processes
    # writes the barrier's state there.
    token_scale_ring = ring if x_scales is None else hopper.make_ring(2, 32 * WARPS)
    fence_async_shared()
    token_scales = gl.allocate_shared_memory(gl.float32, [2, TOKENS], hopper.UNSWIZZLED)
    staging = hopper.make_tiles(out.dtype.element_ty, 2, 8 if tile_rows is None else TOKENS, ROWS)
    stages = _make_stages(codes, STAGES), _make_stages(scales, STAGES)
    shared = Shared(inputs, *stages, ring, token_scales, token_scale_ring, staging)
    wait_for_earlier_kernels(USE_PDL)
    tiles = gl.cdiv(count, TOKENS) if tile_rows is None else gl.load(used_tiles)
    gl.warp_specialize(
        [
            (
                _compute,
                (shared, out, by_channel, tile_rows, tile_experts, count, tiles, SIZES, ACTIVATION, gl.constexpr(0)),
            ),
            (
                _compute,
                (shared, out, by_channel, tile_rows, tile_experts, count, tiles, SIZES, ACTIVATION, gl.constexpr(1)),
            ),
            (_fetch, (shared, x, x_scales, codes, scales, tile_rows, tile_experts, count, tiles, SIZES)),
        ],
        worker_num_warps=[4, WARPS],
        worker_num_regs=[224, 56] if tile_rows is not None and inputs.dtype == out.dtype.element_ty else [232, 40],
    )


def _tma_descriptor(tensor: Tensor, block: list[int], swizzled: bool = True) -> TensorDescriptor:
    swizzle = min(block[-1] * tensor.itemsize, 128) if swizzled else 0
    return TensorDescriptor.from_tensor(tensor, block, gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(block)))


def hopper_gemm(
    x: Tensor,
    x_scales: Tensor | None,
    weight: QuantizedMatrix,
    out: Tensor,
    tiling: Tiling,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    expert_tiles: tuple[Tensor | None, ...] = (None, None, None),
) -> Tensor:
    """Multiply `x` by a quantised matrix, into `out`.

    With an `activation`, `out` is half as wide as the matrix, and a tile must have 256 channels.
    """
    (count, width), row_bytes = out.shape, weight.codes.shape[-1]
    parts = weight.outputs // width
    codes = _tma_descriptor(weight.codes.view(-1, width, row_bytes), [parts, tiling.columns // parts, row_bytes])
    # A side of a TMA block has at most 256 elements. NVFP4 has two words a channel, so the channels are cut into runs.
    words, run = weight.scales.view(torch.int32), math.gcd(width, 128)
    words = words.view(-1, width // run, run * words.shape[-1])
    scales = _tma_descriptor(words, [parts, tiling.columns // parts // run, words.shape[-1]], swizzled=False)
    inputs = _tma_descriptor(x, [tiling.rows, GROUP_SIZE.value]) if expert_tiles[0] is None else x
    columns = -(-weight.outputs // tiling.columns)
    sizes = Sizes(
        width, columns, x.shape[1], weight.groups, weight.scales.shape[-3], weight.fp4_blocks, count // len(x),
        x_scales is not None,
    )  # fmt: skip
    _hopper_gemm[(hardware(x.device).multiprocessors,)](
        inputs, x_scales, codes, scales, (weight.output_scales, bias), out, count, *expert_tiles, sizes, activation,
        tiling.rows, tiling.stages, **pdl_arguments(x.device),
    )  # fmt: skip
    return out
