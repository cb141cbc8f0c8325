"""The producer of the Hopper MLA kernel for FP8 KV. It loads a tile's codes while it waits for a free stage."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.attention.mla_hopper import ENTRY, HALF, KEYS, Entries
from disagg.kernels.gpu.attention.softmax import Segment, within_block
from disagg.kernels.gpu.kv_quant.fp8 import scale_pairs


@gluon.jit
def _look_up(table: gl.tensor, keys: gl.tensor, end: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    columns = keys if SIZES.picked_block_rows else keys.to(gl.uint32) // SIZES.block_size
    return gl.load(table + columns, keys < end, 0).to(gl.uint32)


@gluon.jit
def fetch(
    entries: Entries,
    step: gl.tensor,
    segment: Segment,
    cache: gl.tensor,
    table: gl.tensor,
    extra: gl.tuple,
    SIZES: gl.constexpr,
) -> None:
    layout: gl.constexpr = hopper.row_major(64, 8)
    within_tile, end = gl.arange(0, KEYS, gl.SliceLayout(1, layout)), segment.end_key
    listed = _look_up(table, segment.first_key + within_tile, end, SIZES)
    for start in range(segment.first_key, end, KEYS):
        keys = start + within_tile
        if SIZES.picked_block_rows:
            blocks, tokens = listed // SIZES.picked_block_rows, listed % SIZES.picked_block_rows
        else:
            blocks, tokens = listed, within_block(keys, SIZES.block_size)
        rows = cache + blocks.to(gl.int64) * SIZES.block_stride
        codes: gl.tuple = ()
        pairs = gl.load(scale_pairs(rows, tokens, ENTRY, SIZES.block_size), keys < end, 0)
        for part in gl.static_range(3):
            columns = part * HALF + gl.arange(0, entries.parts[part].shape[2], gl.SliceLayout(0, layout))
            codes += (gl.load((rows + tokens * ENTRY)[:, None] + columns[None, :], (keys < end)[:, None], 0),)
        listed = _look_up(table, keys + KEYS, end, SIZES)
        stage = hopper.wait_empty(entries.ring, step)
        for part in gl.static_range(3):
            scales = (pairs >> part // 2 * 16).to(gl.int16).to(gl.float16, bitcast=True)
            values = codes[part].to(gl.float8e4nv, bitcast=True).to(gl.float16)
            entries.parts[part].index(stage).store(values * scales[:, None])
        hopper.mark_written(entries.ring, stage)
        step += 1
