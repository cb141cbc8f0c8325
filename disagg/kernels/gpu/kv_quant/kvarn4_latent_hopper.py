"""The producer of the Hopper MLA kernel for `kvarn4`. A stage takes the early or the late half of a quantised tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from disagg.config.kv_formats import KVARN_LATENT_GROUP
from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.attention.mla_hopper import ENTRY, HALF, KEYS, ROTARY, Entries, copy_entries
from disagg.kernels.gpu.attention.softmax import Segment
from disagg.kernels.gpu.kv_quant.kvarn4_hopper import UNPACK
from disagg.kernels.gpu.kv_quant.kvarn4_latent_rows import row_parts
from disagg.kernels.gpu.kv_quant.kvarn4_write import TILE, in_residual, tile_block

_GROUP, _GROUPS = gl.constexpr(KVARN_LATENT_GROUP), gl.constexpr(2 * HALF.value // KVARN_LATENT_GROUP)
_ROW_SIZES = gl.constexpr((2 * HALF.value, KVARN_LATENT_GROUP, ROTARY.value, ROTARY.value))
_GROUPS_IN_FLIGHT = gl.constexpr(2)  # whose codes and factors wait in registers
_NIBBLES = gl.constexpr(UNPACK.replace("SHIFT", "$3"))
# Each thread has eight channels of eight neighbouring tokens, so it needs few factors and loads each kind at once.
_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _load_group(row: gl.tensor, late: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """One group's codes, its channels' steps and offsets, and its tokens' scales."""
    tokens, channels = gl.arange(0, KEYS, gl.SliceLayout(1, _LAYOUT)), gl.arange(0, _GROUP, gl.SliceLayout(0, _LAYOUT))
    _, by_channel, by_token = row_parts(row, _ROW_SIZES)
    return (
        gl.load(row + GROUP * KEYS * _GROUP + (tokens[:, None] * _GROUP + channels[None, :])),
        gl.load(by_channel + 2 * GROUP * _GROUP + channels),
        gl.load(by_channel + (2 * GROUP + 1) * _GROUP + channels),
        gl.load(by_token + GROUP * TILE + late * KEYS + tokens),
    )


@gluon.jit
def _dequantize_entries(entries: Entries, step: gl.tensor, row: gl.tensor, late: gl.tensor) -> None:
    loaded: gl.tuple = ()
    for group in gl.static_range(_GROUPS_IN_FLIGHT):
        loaded += (_load_group(row, late, group),)
    stage = hopper.wait_empty(entries.ring, step)
    tokens = late * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
    hopper.fetch_rows(entries.parts[2].index(stage), row_parts(row, _ROW_SIZES)[0] + tokens * ROTARY, tokens >= 0)
    async_copy.commit_group()
    for group in gl.static_range(_GROUPS):
        codes, steps, offsets, scales = loaded[group]
        shifts = gl.full(codes.shape, 4, gl.int32, _LAYOUT) * late
        lifted = gl.inline_asm_elementwise(_NIBBLES, "=r,=r,r,r,r,r,r", [codes, shifts], gl.float16, True, 4)
        tile = entries.parts[group * _GROUP // HALF].index(stage).slice(group * _GROUP % HALF, _GROUP, dim=1)
        tile.store(((lifted - 1024) * steps[None, :] + offsets[None, :]) * scales[:, None])
        if group + _GROUPS_IN_FLIGHT < _GROUPS:
            loaded += (_load_group(row, late, group + _GROUPS_IN_FLIGHT),)
    async_copy.wait_group(0)
    hopper.mark_written(entries.ring, stage)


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
    """`extra` is this step's entries in float16, `kvarn.Plan.spans`, and the queries' positions."""
    step_kv, span, end = extra[0], extra[1] + 2 * segment.request_index, segment.end_key
    first_new, first_token = gl.load(span), gl.load(span + 1)
    high = gl.minimum(gl.load(extra[2] + segment.token), end) // TILE  # the tiles from 1 to this one are quantised
    block = tile_block(table, gl.minimum(segment.first_key // TILE, high - 1))
    for start in range(segment.first_key, end, KEYS):
        row = cache + block.to(gl.int64) * SIZES.block_stride
        block = tile_block(table, gl.minimum((start + KEYS) // TILE, high - 1))
        if start >= TILE and start // TILE < high:
            _dequantize_entries(entries, step, row, start // KEYS % 2)
        else:
            keys = start + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
            stored = in_residual(cache, table, keys, SIZES.block_stride, ENTRY)
            own = step_kv + (first_token + keys - first_new) * ENTRY
            copy_entries(entries, step, gl.multiple_of(gl.where(keys < first_new, stored, own), 16), keys < end)
        step += 1
