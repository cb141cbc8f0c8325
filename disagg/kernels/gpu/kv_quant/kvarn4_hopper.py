"""The producer of the Hopper prefill kernel for `kvarn4`.

The planner gives all the queries of a work the same unquantised tiles: the sink, and their own. The others are copied
to shared memory one tile ahead, and then dequantised into the stages that the consumers read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.attention.gqa_hopper import Shared
from disagg.kernels.gpu.attention.prefill_work import Work
from disagg.kernels.gpu.kv_quant.kvarn4_write import RESIDUAL_TOKENS, TILE, in_residual, tile_block, tile_row

_HALF = gl.constexpr(TILE.value // 2)
# Gives 1024 plus the code, in float16, for one nibble of each of four bytes.
UNPACK = """{
.reg .b32 codes;
shr.u32 codes, $2, SHIFT;
and.b32 codes, codes, 0x0F0F0F0F;
prmt.b32 $0, codes, 0x64, 0x4140;
prmt.b32 $1, codes, 0x64, 0x4342;
}"""
_NIBBLES = gl.constexpr(tuple(UNPACK.replace("SHIFT", shift) for shift in "04"))


@gluon.jit
def _unquantized_tiles(
    shared: Shared,
    step: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    work: Work,
    cache: gl.tensor,
    table: gl.tensor,
    extra: gl.tuple,
    SIZES: gl.constexpr,
) -> gl.tensor:
    """Copy some tiles, last first, from residual blocks and from this step's own KV. Return the next step."""
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    HEAD_DIM: gl.constexpr = shared.key_tiles.shape[2]
    step_kv, span = extra[0], extra[1] + 2 * work.request_index
    start, first_token = gl.load(span), gl.load(span + 1)
    for tile in range(end - 1, first - 1, -1):
        keys = tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
        stored = in_residual(cache, table, keys, SIZES.block_stride, HEAD_DIM)
        own = step_kv + ((first_token + keys - start) * SIZES.kv_heads + work.kv_head) * 2 * HEAD_DIM
        # Without the hint, Triton 3.9 does not see that either choice is aligned.
        rows, valid = gl.multiple_of(gl.where(keys < start, stored, own), 16), keys < work.end_key
        stage = hopper.wait_empty(shared.key_ring, step)
        hopper.fetch_rows(shared.key_tiles.index(stage), rows, valid)
        hopper.mark_full(shared.key_ring, stage)
        stage = hopper.wait_empty(shared.value_ring, step)
        to_values = gl.where(keys < start, RESIDUAL_TOKENS, 1) * HEAD_DIM
        hopper.fetch_rows(shared.value_tiles.index(stage), rows + to_values, valid)
        hopper.mark_full(shared.value_ring, stage)
        step += 1
    return step


@gluon.jit
def _make_staging(HEAD_DIM: gl.constexpr) -> gl.tuple:
    """Room for one tile's keys or values: the codes, and factors for each channel and for each token."""
    return (
        gl.allocate_shared_memory(gl.uint8, [_HALF, HEAD_DIM], hopper.CODE_ROWS),
        gl.allocate_shared_memory(gl.float16, [2 * HEAD_DIM], hopper.UNSWIZZLED),
        gl.allocate_shared_memory(gl.float16, [2 * TILE], hopper.UNSWIZZLED),
    )


@gluon.jit
def _start_copy(staged: gl.tuple, cache: gl.tensor, block: gl.tensor, SIZES: gl.constexpr, PART: gl.constexpr) -> None:
    """Start to copy a quantised tile's keys or values, and their factors."""
    codes, by_channel, by_token = staged
    HEAD_DIM: gl.constexpr = codes.shape[1]
    row, channel_factors, token_factors = tile_row(cache, block, SIZES.block_stride, HEAD_DIM)
    rows = PART * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, hopper.row_major(64, 8)))
    hopper.fetch_rows(codes, row + rows * HEAD_DIM, rows >= 0)
    # Of three factors, keys have the first two for each channel and the last for each token. Values have the others.
    layout: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    hopper.async_load(by_channel, channel_factors + PART * HEAD_DIM + gl.arange(0, 2 * HEAD_DIM, layout))
    hopper.async_load(by_token, token_factors + (1 - PART) * TILE + gl.arange(0, 2 * TILE, layout))
    async_copy.commit_group()


@gluon.jit
def _dequantize(staged: gl.tuple, LATE: gl.constexpr, PART: gl.constexpr) -> gl.tensor:
    """Dequantise a tile's early or late half."""
    codes, by_channel, by_token = staged
    HEAD_DIM: gl.constexpr = codes.shape[1]
    layout: gl.constexpr = hopper.row_major(min(HEAD_DIM, 128))
    across: gl.constexpr = gl.SliceLayout(0, layout)
    down: gl.constexpr = gl.SliceLayout(1, layout)
    last_by_channel = by_channel.slice(HEAD_DIM, HEAD_DIM).load(across)[None, :]
    last_by_token = by_token.slice(TILE + LATE * _HALF, _HALF).load(down)[:, None]
    if PART == 0:
        step, offset, scale = by_channel.slice(0, HEAD_DIM).load(across)[None, :], last_by_channel, last_by_token
    else:
        step, offset, scale = by_token.slice(LATE * _HALF, _HALF).load(down)[:, None], last_by_token, last_by_channel
    lifted = gl.inline_asm_elementwise(_NIBBLES[LATE], "=r,=r,r", [codes.load(layout)], gl.float16, True, 4)
    return ((lifted - 1024) * step + offset) * scale


@gluon.jit
def fetch(
    shared: Shared,
    step: gl.tensor,
    work: Work,
    cache: gl.tensor,
    table: gl.tensor,
    extra: gl.tuple,
    SIZES: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.key_tiles.shape[1]  # a whole quantised tile, or half of one
    HEAD_DIM: gl.constexpr = shared.key_tiles.shape[2]
    staged = _make_staging(HEAD_DIM), _make_staging(HEAD_DIM)
    first, end = work.first_key // KEYS, gl.cdiv(work.end_key, KEYS)
    low = gl.minimum(gl.maximum(first, TILE // KEYS), end)  # the quantised tiles are from `low` to `high`
    high = gl.minimum(gl.maximum(work.position // TILE * (TILE // KEYS), low), end)
    if low < high:
        for part in gl.static_range(2):
            _start_copy(staged[part], cache, tile_block(table, (high - 1) * KEYS // TILE), SIZES, part)
    step = _unquantized_tiles(shared, step, high, end, work, cache, table, extra, SIZES)
    for tile in range(high - 1, low - 1, -1):
        next_block = tile_block(table, gl.maximum(tile - 1, low) * KEYS // TILE)
        for part in gl.static_range(2):
            ring, tiles = (shared.value_ring, shared.value_tiles) if part else (shared.key_ring, shared.key_tiles)
            stage = hopper.wait_empty(ring, step)
            async_copy.wait_group(1)
            hopper.barrier()
            if KEYS == TILE:
                for late in gl.static_range(2):
                    tiles.index(stage).slice(late * _HALF, _HALF).store(_dequantize(staged[part], late, part))
            elif tile % 2 == 0:
                tiles.index(stage).store(_dequantize(staged[part], 0, part))
            else:
                tiles.index(stage).store(_dequantize(staged[part], 1, part))
            hopper.mark_written(ring, stage)
            _start_copy(staged[part], cache, next_block, SIZES, part)
        step += 1
    async_copy.wait_group(0)
    _unquantized_tiles(shared, step, first, low, work, cache, table, extra, SIZES)
