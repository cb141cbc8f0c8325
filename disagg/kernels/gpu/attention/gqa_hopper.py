"""GQA prefill for Hopper. Each of the two consumer warp groups takes half of a tile's rows.

A consumer issues two matmuls together: the scores of the next tile, and the weighted values of the previous one. The
tensor cores run them while the other consumer computes its softmax. Plain Triton waits for each matmul in turn, which
leaves the tensor cores idle.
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
    """Load the KV tiles from the last to the first, so that the few that need a mask come first."""
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    HEAD_DIM: gl.constexpr = shared.key_tiles.shape[2]
    steps = gl.cdiv(end, KEYS)
    for step in range(steps):
        keys = (steps - 1 - step) * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
        blocks = gl.load(table + keys // BLOCK_SIZE, keys < end, 0).to(gl.int64)
        entries = cache + blocks * block_stride + keys % BLOCK_SIZE * HEAD_DIM
        stage = hopper.wait_empty(shared.key_ring, step)
        hopper.fetch_rows(shared.key_tiles.index(stage), entries, keys < end)
        hopper.mark_full(shared.key_ring, stage)
        hopper.wait_empty(shared.value_ring, step)
        hopper.fetch_rows(shared.value_tiles.index(stage), entries + BLOCK_SIZE * HEAD_DIM, keys < end)
        hopper.mark_full(shared.value_ring, stage)


@gluon.jit
def _start_scores(shared: Shared, query: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tensor:
    keys = shared.key_tiles.index(hopper.wait_full(shared.key_ring, step))
    return warpgroup_mma(query, keys.permute((1, 0)), hopper.zeros(keys.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def _step(
    state: gl.tuple,
    shared: Shared,
    query: gl.shared_memory_descriptor,
    step: gl.tensor,
    last_visible: gl.tensor,
    scale: float,
) -> gl.tuple:
    previous_weights, row_max, row_sum, acc = state
    scores = _start_scores(shared, query, step)
    values = shared.value_tiles.index(hopper.wait_full(shared.value_ring, step - 1))
    acc = warpgroup_mma(previous_weights, values, acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    hopper.mark_empty(shared.key_ring, step)
    if last_visible is not None:
        scores = hopper.mask_after(scores, last_visible)
    weights, decay, row_max, row_sum = hopper.softmax(scores, row_max, row_sum, scale)
    acc, previous_weights = warpgroup_mma_wait(0, deps=[acc, previous_weights])
    hopper.mark_empty(shared.value_ring, step - 1)
    return hopper.as_operand(weights, values), row_max, row_sum, hopper.scale_rows(acc, decay)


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
    GQA_RATIO: gl.constexpr,
    FIRST_ROW: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    HEAD_DIM: gl.constexpr = shared.key_tiles.shape[2]
    layout: gl.constexpr = hopper.row_major(HEAD_DIM)
    rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    offsets = (rows // GQA_RATIO * HEADS + rows % GQA_RATIO) * HEAD_DIM
    offsets += gl.arange(0, HEAD_DIM, gl.SliceLayout(0, layout))[None, :]
    query.store(gl.load(q + offsets, rows // GQA_RATIO < count, 0.0))
    fence_async_shared()

    steps = gl.cdiv(position + count, KEYS)
    masked_steps = gl.maximum(steps - (position + 1) // KEYS, 1)
    tokens = (FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, hopper.accumulator(KEYS))))[:, None] // GQA_RATIO
    last_visible = position + tokens - (steps - 1) * KEYS  # counted from the last tile's start
    scores = warpgroup_mma_wait(0, deps=[_start_scores(shared, query, 0)])
    hopper.mark_empty(shared.key_ring, 0)
    row_max, row_sum = hopper.init_softmax(KEYS)
    weights, _, row_max, row_sum = hopper.softmax(hopper.mask_after(scores, last_visible), row_max, row_sum, scale)
    state = hopper.as_operand(weights, query), row_max, row_sum, hopper.zeros(HEAD_DIM)
    for step in range(1, masked_steps):
        state = _step(state, shared, query, step, last_visible + step * KEYS, scale)
    for step in range(masked_steps, steps):
        state = _step(state, shared, query, step, None, scale)
    acc = warpgroup_mma(state[0], shared.value_tiles.index(hopper.wait_full(shared.value_ring, steps - 1)), state[3])
    # Through shared memory, so that each thread stores a whole vector.
    query.store(hopper.scale_rows(acc, 1 / state[2]).to(query.dtype))
    gl.store(out + offsets, query.load(layout), rows // GQA_RATIO < count)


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
    GQA_RATIO: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    kv_head, tile = gl.program_id(0), tiles + gl.program_id(1) * 4
    token, count, position, request_index = gl.load(tile), gl.load(tile + 1), gl.load(tile + 2), gl.load(tile + 3)
    if count == 0:
        return
    dtype: gl.constexpr = q.dtype.element_ty
    keys, values = hopper.make_tiles(dtype, STAGES, KEYS, HEAD_DIM), hopper.make_tiles(dtype, STAGES, KEYS, HEAD_DIM)
    upper = hopper.make_tiles(dtype, 1, ROWS, HEAD_DIM).index(0)
    lower = hopper.make_tiles(dtype, 1, ROWS, HEAD_DIM).index(0)
    shared = Shared(keys, values, hopper.make_ring(STAGES), hopper.make_ring(STAGES))
    origin = (token.to(gl.int64) * HEADS + kv_head * GQA_RATIO) * HEAD_DIM
    q, out = q + origin, out + origin
    cache, table = cache + kv_head * 2 * BLOCK_SIZE * HEAD_DIM, tables + request_index * table_stride
    gl.warp_specialize(
        [
            (_attend, (shared, upper, q, out, count, position, scale, HEADS, GQA_RATIO, gl.constexpr(0))),
            (_attend, (shared, lower, q, out, count, position, scale, HEADS, GQA_RATIO, ROWS)),
            (_fetch, (shared, cache, table, position + count, block_stride, BLOCK_SIZE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )
