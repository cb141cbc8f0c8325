"""Large products with quantised weights, for Hopper. Each of two computing groups takes half of a tile's channels.

After every 128 inputs a group must scale its sums or unpack more codes, and the tensor cores can meanwhile work for the
other. Plain Triton keeps the two in step. A program goes on from tile to tile, so that the next one is being fetched
while this one is stored.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.gemm.hopper_mainloop import PLAIN, SIZE, Shared, Sizes, sums
from disagg.kernels.gpu.gemm.tiles import locate
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.hopper import ROWS
from disagg.kernels.gpu.tiles import Tiling
from disagg.kernels.quantized import QuantizedMatrix


@gluon.jit
def _own_tiles(tiles: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    return gl.cdiv(tiles * SIZES.columns - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _own_tile(done: gl.tensor, tiles: gl.tensor, SIZES: gl.constexpr) -> gl.tuple:
    """Its tokens' tile, and its column."""
    return locate(gl.program_id(0) + done * gl.num_programs(0), tiles, SIZES.columns)


@gluon.jit
def _rows(listed: gl.tensor, tile: gl.tensor, count: gl.tensor, TOKENS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Of the output, and which exist."""
    rows = tile * TOKENS + gl.arange(0, TOKENS, layout)
    if listed is not None:
        rows = gl.load(listed + rows)
    return rows, rows < count if listed is None else rows >= 0


@gluon.jit
def _fetch(
    shared: Shared,
    x: gl.tensor,
    x_scales: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    listed: gl.tensor,
    owners: gl.tensor,
    count: gl.tensor,
    tiles: gl.tensor,
    SIZES: gl.constexpr,
) -> None:
    """An expert's tokens are gathered. Otherwise `x` is a descriptor for the copy engine, which is quicker."""
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    BITS: gl.constexpr = shared.inputs.dtype.primitive_bitwidth
    PARTS: gl.constexpr = shared.codes.shape[1]
    WEIGHT_BYTES: gl.constexpr = codes.block_type.nbytes + scales.block_type.nbytes
    for done in range(_own_tiles(tiles, SIZES)):
        tile, column = _own_tile(done, tiles, SIZES)
        expert, channel = 0 if owners is None else gl.load(owners + tile), column * shared.codes.shape[2]
        if listed is not None:
            rows, real = _rows(listed, tile, count, TOKENS, gl.SliceLayout(1, hopper.row_major(1024 // BITS, BITS)))
            inputs = x + (rows.to(gl.uint32) // SIZES.picks_a_row).to(gl.uint64) * (SIZES.groups * SIZE)
        if x_scales is not None:
            scaled, exists = _rows(listed, tile, count, TOKENS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            slot = hopper.when_empty(shared.factor_ring, done)
            factors = x_scales + scaled // SIZES.picks_a_row
            hopper.async_load(shared.factors.index(slot), factors, exists)
            hopper.mark_full(shared.factor_ring, slot)
        for group in range(SIZES.groups):
            stage = hopper.when_empty(shared.ring, done * SIZES.groups + group)
            full = shared.ring.full.index(stage)
            mbarrier.expect(full, WEIGHT_BYTES + (x.block_type.nbytes if listed is None else 0))
            source = [(expert * SIZES.groups + group) * PARTS, channel, 0]
            hopper.tma_load(codes, source, full, shared.codes.index(stage))
            source = [(expert * SIZES.scales + group % SIZES.scales) * PARTS, channel]
            hopper.tma_load(scales, source, full, shared.scales.index(stage))
            if listed is None:
                hopper.tma_load(x, [tile * TOKENS, group * SIZE], full, shared.inputs.index(stage))
            else:
                hopper.fetch_rows(shared.inputs.index(stage), inputs + group * SIZE, real)
                hopper.mark_full(shared.ring, stage)


@gluon.jit
def _silu(x: gl.tensor) -> gl.tensor:
    """With one instruction on the slow unit, where a sigmoid takes two. It is within `x / 4096`."""
    half = 0.5 * x
    return half + half * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], gl.float32, True, 1)


@gluon.jit
def _compute(
    shared: Shared,
    out: gl.tensor,
    bias: gl.tensor,
    listed: gl.tensor,
    count: gl.tensor,
    tiles: gl.tensor,
    SIZES: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    STORED: gl.constexpr = hopper.row_major(ROWS)
    MODEL: gl.constexpr = out.dtype.element_ty
    for done in range(_own_tiles(tiles, SIZES)):
        tile, column = _own_tile(done, tiles, SIZES)
        totals = sums(shared, done, SIZES, MODEL, HALF)
        rows, real = _rows(listed, tile, count, shared.inputs.shape[1], gl.SliceLayout(1, STORED))
        if shared.codes.shape[1] == 2:
            totals = (_silu(totals[0]) * totals[1],)
        for block in gl.static_range(len(totals)):
            total, channel = totals[block], column * shared.codes.shape[2] + (2 * block + HALF) * ROWS
            if bias is not None:
                channels = channel + gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))
                total += gl.load(bias + channels, channels < SIZES.width, 0.0).to(gl.float32)[:, None]
            results = total.to(MODEL).permute(1, 0)
            if listed is not None:  # whose tiles are short, and which a conversion would take through in many pieces
                shared.staging.index(HALF).store(results)
                results = shared.staging.index(HALF).load(STORED)
            columns = channel + gl.arange(0, ROWS, gl.SliceLayout(0, STORED))[None, :]
            target = out + rows.to(gl.int64)[:, None] * SIZES.width + columns
            gl.store(target, gl.convert_layout(results, STORED), real[:, None] & (columns < SIZES.width))


@gluon.jit
def _make_stages(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=["count"])
def _large_product(
    x: gl.tensor,
    x_scales: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    bias: gl.tensor,
    out: gl.tensor,
    count: int,
    listed: gl.tensor,
    owners: gl.tensor,
    used_tiles: gl.tensor,
    SIZES: gl.constexpr,
    TOKENS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """`out` has `count` rows. For experts, each of the `used_tiles` has its rows `listed`, and one of them as owner."""
    tiles = gl.cdiv(count, TOKENS) if listed is None else gl.load(used_tiles)
    WARPS: gl.constexpr = 1 if listed is None else 4  # that fetch
    inputs = hopper.make_tiles(x.dtype if listed is None else x.dtype.element_ty, STAGES, TOKENS, SIZE)
    ring = hopper.make_ring(STAGES, 1 if listed is None else 32 * WARPS + 1)  # one thread expects the engine's bytes
    # A barrier that is set up must be used. Or its memory is reused, and a switch of processes writes its state there.
    factor_ring = ring if x_scales is None else hopper.make_ring(2, 32 * WARPS)
    fence_async_shared()
    factors = gl.allocate_shared_memory(gl.float32, [2, TOKENS], PLAIN)
    staging = hopper.make_tiles(out.dtype.element_ty, 2, 8 if listed is None else TOKENS, ROWS)
    stages = _make_stages(codes, STAGES), _make_stages(scales, STAGES)
    shared = Shared(inputs, *stages, ring, factors, factor_ring, staging)
    gl.warp_specialize(
        [
            (_compute, (shared, out, bias, listed, count, tiles, SIZES, gl.constexpr(0))),
            (_compute, (shared, out, bias, listed, count, tiles, SIZES, gl.constexpr(1))),
            (_fetch, (shared, x, x_scales, codes, scales, listed, owners, count, tiles, SIZES)),
        ],
        worker_num_warps=[4, WARPS],
        worker_num_regs=[224, 56] if listed is not None and inputs.dtype == out.dtype.element_ty else [232, 40],
    )


def _described(tensor: Tensor, block: list[int], swizzled: bool = True) -> TensorDescriptor:
    swizzle = min(block[-1] * tensor.itemsize, 128) if swizzled else 0
    return TensorDescriptor.from_tensor(tensor, block, gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(block)))


def large_product(
    x: Tensor,
    x_scales: Tensor | None,
    weight: QuantizedMatrix,
    out: Tensor,
    tiling: Tiling,
    bias: Tensor | None = None,
    lists: tuple[Tensor | None, ...] = (None, None, None),
) -> Tensor:
    """If `out` is half as wide as the matrix, it gets the gated activation. That takes tiles of 256 channels."""
    (count, width), row_bytes = out.shape, weight.codes.shape[-1]
    parts = weight.outputs // width
    codes = _described(weight.codes.view(-1, width, row_bytes), [parts, tiling.columns // parts, row_bytes])
    scales = _described(weight.scales.view(torch.int32).view(-1, width), codes.block_shape[:2], swizzled=False)
    inputs = _described(x, [tiling.rows, SIZE.value]) if lists[0] is None else x
    columns = -(-weight.outputs // tiling.columns)
    sizes = Sizes(width, columns, weight.groups, weight.scales.shape[-3], count // len(x), x_scales is not None)
    _large_product[(hardware(x.device).multiprocessors,)](
        inputs, x_scales, codes, scales, bias, out, count, *lists, sizes, tiling.rows, tiling.stages
    )
    return out
