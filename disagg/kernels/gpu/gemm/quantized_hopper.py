"""Large GEMMs with quantised weights, for Hopper. Each of two consumer warp groups takes half of a tile's channels.

After every 128 inputs, a consumer must scale its accumulators or dequantise more codes, and meanwhile the tensor cores
can work for the other one. Plain Triton would keep the two in lockstep. A program is persistent: it goes from tile to
tile, so the next tile is loaded while this one is stored.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.gemm.hopper_mainloop import GROUP_SIZE, Shared, Sizes, accumulate
from disagg.kernels.gpu.gemm.tiles import locate
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.hopper import ROWS
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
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
    WEIGHT_BYTES: gl.constexpr = codes.block_type.nbytes + scales.block_type.nbytes
    for done in range(_own_tiles(tiles, SIZES)):
        tile, column = _own_tile(done, tiles, SIZES)
        expert, channel = 0 if tile_experts is None else gl.load(tile_experts + tile), column * shared.codes.shape[2]
        if tile_rows is not None:
            rows, valid = _rows(tile_rows, tile, count, TOKENS, gl.SliceLayout(1, hopper.row_major(1024 // BITS, BITS)))
            inputs = x + (rows.to(gl.uint32) // SIZES.outputs_per_row).to(gl.uint64) * (SIZES.groups * GROUP_SIZE)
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
            source = [(expert * SIZES.scales + group % SIZES.scales) * PARTS, channel]
            hopper.tma_load(scales, source, full, shared.scales.index(stage))
            if tile_rows is None:
                hopper.tma_load(x, [tile * TOKENS, group * GROUP_SIZE], full, shared.inputs.index(stage))
            else:
                hopper.fetch_rows(shared.inputs.index(stage), inputs + group * GROUP_SIZE, valid)
                hopper.mark_full(shared.ring, stage)


@gluon.jit
def _silu(x: gl.tensor) -> gl.tensor:
    """SiLU to within `x / 4096`, with one special-function instruction where a sigmoid takes two."""
    half = 0.5 * x
    return half + half * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], gl.float32, True, 1)


@gluon.jit
def _compute(
    shared: Shared,
    out: gl.tensor,
    bias: gl.tensor,
    tile_rows: gl.tensor,
    count: gl.tensor,
    tiles: gl.tensor,
    SIZES: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    STORED: gl.constexpr = hopper.row_major(ROWS)
    MODEL_DTYPE: gl.constexpr = out.dtype.element_ty
    for done in range(_own_tiles(tiles, SIZES)):
        tile, column = _own_tile(done, tiles, SIZES)
        accs = accumulate(shared, done, SIZES, MODEL_DTYPE, CONSUMER)
        rows, valid = _rows(tile_rows, tile, count, shared.inputs.shape[1], gl.SliceLayout(1, STORED))
        if shared.codes.shape[1] == 2:
            accs = (_silu(accs[0]) * accs[1],)
        for block in gl.static_range(len(accs)):
            acc, channel = accs[block], column * shared.codes.shape[2] + (2 * block + CONSUMER) * ROWS
            if bias is not None:
                channels = channel + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
                acc += gl.load(bias + channels, channels < SIZES.width, 0.0).to(gl.float32)[:, None]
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
    bias: gl.tensor,
    out: gl.tensor,
    count: int,
    tile_rows: gl.tensor,
    tile_experts: gl.tensor,
    used_tiles: gl.tensor,
    SIZES: gl.constexpr,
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
            (_compute, (shared, out, bias, tile_rows, count, tiles, SIZES, gl.constexpr(0))),
            (_compute, (shared, out, bias, tile_rows, count, tiles, SIZES, gl.constexpr(1))),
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
    expert_tiles: tuple[Tensor | None, ...] = (None, None, None),
) -> Tensor:
    """Multiply `x` by a quantised matrix, into `out`.

    If `out` is half as wide as the matrix, it gets the gated activation, which needs tiles of 256 channels.
    """
    (count, width), row_bytes = out.shape, weight.codes.shape[-1]
    parts = weight.outputs // width
    codes = _tma_descriptor(weight.codes.view(-1, width, row_bytes), [parts, tiling.columns // parts, row_bytes])
    scales = _tma_descriptor(weight.scales.view(torch.int32).view(-1, width), codes.block_shape[:2], swizzled=False)
    inputs = _tma_descriptor(x, [tiling.rows, GROUP_SIZE.value]) if expert_tiles[0] is None else x
    columns = -(-weight.outputs // tiling.columns)
    sizes = Sizes(width, columns, weight.groups, weight.scales.shape[-3], count // len(x), x_scales is not None)
    _hopper_gemm[(hardware(x.device).multiprocessors,)](
        inputs, x_scales, codes, scales, bias, out, count, *expert_tiles, sizes, tiling.rows, tiling.stages,
        **pdl_arguments(x.device),
    )  # fmt: skip
    return out
