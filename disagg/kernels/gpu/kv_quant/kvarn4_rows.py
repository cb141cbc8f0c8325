"""Writing `kvarn4`'s rows: tokens to pages, and finished tiles to 4 bits."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import kvarn

TILE, PAGE, BEFORE_TILES, ROUNDS = map(tl.constexpr, (kvarn.TILE, kvarn.PAGE, kvarn.BEFORE_TILES, kvarn.ROUNDS))
FLAT, LEAST_SCALE, MOST_SCALE = map(tl.constexpr, (kvarn.FLAT, kvarn.LEAST_SCALE, kvarn.MOST_SCALE))

_PACKERS = 16  # for each head's keys, and for its values. A fixed number, so that one graph serves any step


@triton.jit
def tile_row(
    cache: tl.tensor, table: tl.tensor, tile: tl.tensor, block_stride: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its codes, and its numbers by channel and by token."""
    row = cache + tl.load(table + BEFORE_TILES + tile).to(tl.int64) * block_stride
    by_channel = row.to(tl.pointer_type(tl.float16)) + TILE * WIDTH // 2
    return row, by_channel, by_channel + 3 * WIDTH


@triton.jit
def in_pages(
    cache: tl.tensor, table: tl.tensor, positions: tl.tensor, block_stride: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Where these positions' keys are. Their values are a page's keys further on."""
    pages = tl.load(table + positions % TILE // PAGE + tl.where(positions < TILE, TILE // PAGE, 0))
    return cache.to(tl.pointer_type(tl.float16)) + pages.to(tl.int64) * (block_stride // 2) + positions % PAGE * WIDTH


@triton.jit
def load_unpacked(
    cache: tl.tensor,
    table: tl.tensor,
    fresh: tl.tensor,
    span: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    part: tl.tensor,
    block_stride: tl.constexpr,
    fresh_stride: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Float16 `[position, width]`, from this step or from pages, and 0 from `end` on."""
    start, first_token = tl.load(span), tl.load(span + 1)
    is_paged, channels = positions < tl.minimum(start, end), tl.arange(0, WIDTH)[None, :]
    paged = in_pages(cache, table, positions, block_stride, WIDTH) + part * PAGE * WIDTH
    older = tl.load(paged[:, None] + channels, is_paged[:, None], 0.0)
    own = fresh + (first_token + positions - start).to(tl.int64) * fresh_stride + part * WIDTH
    newer = tl.load(own[:, None] + channels, ((positions >= start) & (positions < end))[:, None], 0.0)
    return tl.where(is_paged[:, None], older, newer.to(tl.float16))


@triton.jit
def _deviation(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    mean = tl.sum(x, AXIS, keep_dims=True) / x.shape[AXIS]
    squares = tl.sum(x * x, AXIS, keep_dims=True) / x.shape[AXIS]
    return tl.sqrt(squares - mean * mean * (1 - FLAT) + 1e-20)  # FLAT is far more than the difference's rounding


@triton.jit
def _quantise(tile: tl.tensor, codes: tl.tensor, steps: tl.tensor, scales: tl.tensor, ALONG: tl.constexpr) -> None:
    """`tile` is `[token, width]`, and the method's rows run along that axis. The offsets follow the steps."""
    ACROSS: tl.constexpr = 1 - ALONG
    COLUMNS: tl.constexpr = tile.shape[ALONG]
    ROWS: tl.constexpr = tile.shape[ACROSS]
    WIDTH: tl.constexpr = tile.shape[1]
    scale = tl.expand_dims(tl.full([COLUMNS], 1.0, tl.float32), ACROSS)
    for _ in range(ROUNDS):
        x = tile * (1 / scale)
        scale *= _deviation(x * (1 / _deviation(x, ALONG)), ACROSS)
        scale = tl.clamp(scale / (tl.sum(scale) / COLUMNS), LEAST_SCALE, MOST_SCALE)
    scale = scale.to(tl.float16).to(tl.float32)
    x = tile / scale
    offset = tl.min(x, ALONG, keep_dims=True).to(tl.float16).to(tl.float32)
    step = tl.maximum((tl.max(x, ALONG, keep_dims=True) - offset) / 15, 2.0**-24).to(tl.float16).to(tl.float32)
    rounded = tl.clamp(tl.floor((x - offset) / step + 0.5), 0, 15).to(tl.int32)
    pairs = tl.sum(tl.reshape(rounded, [2, TILE // 2, WIDTH]) << 4 * tl.arange(0, 2)[:, None, None], 0)
    tl.store(codes + tl.arange(0, TILE // 2)[:, None] * WIDTH + tl.arange(0, WIDTH), pairs.to(tl.uint8))
    rows = tl.expand_dims(tl.arange(0, ROWS), ALONG)
    tl.store(steps + rows, step)
    tl.store(steps + ROWS + rows, offset)
    tl.store(scales + tl.expand_dims(tl.arange(0, COLUMNS), ACROSS), scale)


@triton.jit
def _pack(
    cache: tl.tensor,
    tables: tl.tensor,
    fresh: tl.tensor,
    spans: tl.tensor,
    packs: tl.tensor,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    fresh_stride: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, part = tl.program_id(0) // 2, tl.program_id(0) % 2
    cache += head * head_stride
    for index in range(tl.program_id(1), tl.load(packs), tl.num_programs(1)):
        request_index, tile = tl.load(packs + 2 * index + 2), tl.load(packs + 2 * index + 3)
        table, positions = tables + request_index * table_stride, tile * TILE + tl.arange(0, TILE)
        x = load_unpacked(
            cache, table, fresh + head * 2 * WIDTH, spans + 2 * request_index, positions, (tile + 1) * TILE, part,
            block_stride, fresh_stride, WIDTH,
        ).to(tl.float32)  # fmt: skip
        row, by_channel, by_token = tile_row(cache, table, tile, block_stride, WIDTH)
        if part == 0:
            _quantise(x, row, by_channel, by_token + 2 * TILE, 0)
        else:
            _quantise(x, row + TILE // 2 * WIDTH, by_token, by_channel + 2 * WIDTH, 1)


def pack_finished(cache: Tensor, tables: Tensor, plan: kvarn.Plan) -> None:
    _, heads, _, width = plan.fresh.shape
    _pack[(2 * heads, _PACKERS)](
        cache, tables, plan.fresh, plan.spans, plan.packs, tables.stride(0), *cache.stride()[:2],
        plan.fresh.stride(0), width, num_warps=width // 16, num_stages=1,
    )  # fmt: skip


@triton.jit
def _store(
    cache: tl.tensor,
    fresh: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        parts, channels = tl.arange(0, 2)[:, None], tl.arange(0, WIDTH)[None, :]
        entry = tl.load(fresh + ((token * tl.num_programs(1) + head) * 2 + parts) * WIDTH + channels)
        page = (cache + slot // PAGE * block_stride + head * head_stride).to(tl.pointer_type(tl.float16))
        tl.store(page + (parts * PAGE + slot % PAGE) * WIDTH + channels, entry.to(tl.float16))


def store_unfinished(cache: Tensor, plan: kvarn.Plan) -> None:
    tokens, heads, _, width = plan.fresh.shape
    _store[(tokens, heads)](cache, plan.fresh, plan.slots, *cache.stride()[:2], width, num_warps=1)
