"""GQA prefill for Hopper. Each computing group takes half of a tile's rows.

A group issues the scores of the next tile and the values of the last one together, and the tensor cores run those
while the other group is at its softmax. Plain Triton waits for each product in turn, which leaves them idle.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.hopper import ROWS, Ring


class Shared(NamedTuple):
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    key_ring: Ring
    value_ring: Ring


@gluon.jit
def _fetch(
    shared: Shared,
    cache: gl.tensor,
    table: gl.tensor,
    end: gl.tensor,
    block_stride: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    """Tiles go from the last to the first, so that the few that need a mask come first."""
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    WIDTH: gl.constexpr = shared.key_tiles.shape[2]
    turns = gl.cdiv(end, KEYS)
    for turn in range(turns):
        keys = (turns - 1 - turn) * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
        blocks = gl.load(table + keys // BLOCK_SIZE, keys < end, 0).to(gl.int64)
        entries = cache + blocks * block_stride + keys % BLOCK_SIZE * WIDTH
        stage = hopper.when_empty(shared.key_ring, turn)
        hopper.fetch_rows(shared.key_tiles.index(stage), entries, keys < end)
        hopper.mark_full(shared.key_ring, stage)
        hopper.when_empty(shared.value_ring, turn)
        hopper.fetch_rows(shared.value_tiles.index(stage), entries + BLOCK_SIZE * WIDTH, keys < end)
        hopper.mark_full(shared.value_ring, stage)


@gluon.jit
def _start_scores(shared: Shared, query: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.tensor:
    keys = shared.key_tiles.index(hopper.when_full(shared.key_ring, turn))
    return warpgroup_mma(query, keys.permute((1, 0)), hopper.zeros(keys.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def _turn(
    state: gl.tuple,
    shared: Shared,
    query: gl.shared_memory_descriptor,
    turn: gl.tensor,
    last_seen: gl.tensor,
    scale: float,
) -> gl.tuple:
    earlier, peak, mass, total = state
    scores = _start_scores(shared, query, turn)
    values = shared.value_tiles.index(hopper.when_full(shared.value_ring, turn - 1))
    total = warpgroup_mma(earlier, values, total, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    hopper.mark_empty(shared.key_ring, turn)
    if last_seen is not None:
        scores = hopper.hide_after(scores, last_seen)
    weights, decay, peak, mass = hopper.softmax(scores, peak, mass, scale)
    total, earlier = warpgroup_mma_wait(0, deps=[total, earlier])
    hopper.mark_empty(shared.value_ring, turn - 1)
    return hopper.as_operand(weights, values), peak, mass, hopper.scale_rows(total, decay)


@gluon.jit
def _attend(
    shared: Shared,
    query: gl.shared_memory_descriptor,
    q: gl.tensor,
    out: gl.tensor,
    count: gl.tensor,
    position: gl.tensor,
    scale: float,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    FIRST_ROW: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    WIDTH: gl.constexpr = shared.key_tiles.shape[2]
    layout: gl.constexpr = hopper.row_major(WIDTH)
    rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    offsets = (rows // GROUP * HEADS + rows % GROUP) * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    query.store(gl.load(q + offsets, rows // GROUP < count, 0.0))
    fence_async_shared()

    turns = gl.cdiv(position + count, KEYS)
    masked_turns = gl.maximum(turns - (position + 1) // KEYS, 1)
    tokens = (FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, hopper.accumulator(KEYS))))[:, None] // GROUP
    last_seen = position + tokens - (turns - 1) * KEYS  # counted from the last tile's start
    scores = warpgroup_mma_wait(0, deps=[_start_scores(shared, query, 0)])
    hopper.mark_empty(shared.key_ring, 0)
    peak, mass = hopper.start_softmax(KEYS)
    weights, _, peak, mass = hopper.softmax(hopper.hide_after(scores, last_seen), peak, mass, scale)
    state = hopper.as_operand(weights, query), peak, mass, hopper.zeros(WIDTH)
    for turn in range(1, masked_turns):
        state = _turn(state, shared, query, turn, last_seen + turn * KEYS, scale)
    for turn in range(masked_turns, turns):
        state = _turn(state, shared, query, turn, None, scale)
    total = warpgroup_mma(state[0], shared.value_tiles.index(hopper.when_full(shared.value_ring, turns - 1)), state[3])
    query.store(hopper.scale_rows(total, 1 / state[2]).to(query.dtype))  # to come back in rows, for wide stores
    gl.store(out + offsets, query.load(layout), rows // GROUP < count)


@gluon.jit
def prefill(
    q: gl.tensor,
    out: gl.tensor,
    cache: gl.tensor,
    tables: gl.tensor,
    tiles: gl.tensor,
    scale: float,
    table_stride: int,
    block_stride: gl.constexpr,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    kv_head, tile = gl.program_id(0), tiles + gl.program_id(1) * 4
    token, count, position, request_index = gl.load(tile), gl.load(tile + 1), gl.load(tile + 2), gl.load(tile + 3)
    if count == 0:
        return
    dtype: gl.constexpr = q.dtype.element_ty
    keys, values = hopper.make_tiles(dtype, STAGES, KEYS, WIDTH), hopper.make_tiles(dtype, STAGES, KEYS, WIDTH)
    upper, lower = hopper.make_tiles(dtype, 1, ROWS, WIDTH).index(0), hopper.make_tiles(dtype, 1, ROWS, WIDTH).index(0)
    shared = Shared(keys, values, hopper.make_ring(STAGES), hopper.make_ring(STAGES))
    origin = (token.to(gl.int64) * HEADS + kv_head * GROUP) * WIDTH
    q, out = q + origin, out + origin
    cache, table = cache + kv_head * 2 * BLOCK_SIZE * WIDTH, tables + request_index * table_stride
    gl.warp_specialize(
        [
            (_attend, (shared, upper, q, out, count, position, scale, HEADS, GROUP, gl.constexpr(0))),
            (_attend, (shared, lower, q, out, count, position, scale, HEADS, GROUP, ROWS)),
            (_fetch, (shared, cache, table, position + count, block_stride, BLOCK_SIZE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )
