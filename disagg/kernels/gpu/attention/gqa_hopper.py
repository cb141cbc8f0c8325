"""GQA prefill for Hopper. Each of the two consumer warp groups takes half of a tile's rows, or of a wide head.

A consumer issues two matmuls together: the scores of the next tile, and the weighted values of the previous one. The
tensor cores run them while the other consumer computes its softmax. Plain Triton waits for each matmul in turn, which
leaves the tensor cores idle. With quantised KV, the producer dequantises the tiles, and the consumers are the same.
"""

from importlib import import_module
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.prefill_work import Work, find_vectors, own_waves, read_work
from disagg.kernels.gpu.attention.softmax import LOG2_E, MIN_ROW_SUM, cap_scores, share_of_keys
from disagg.kernels.gpu.attention.wide_hopper import MAX_CHANNELS, exchange_scores, make_exchange_barrier, own_channels
from disagg.kernels.gpu.hopper import ROWS, Ring
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import Tiling
from disagg.kernels.interface import AttentionMetadata


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    block_size: int
    block_stride: int
    head_stride: int
    window: int
    cap: float  # on the unscaled scores, or 0


class Shared(NamedTuple):
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    key_ring: Ring
    value_ring: Ring
    exchange_barrier: gl.shared_memory_descriptor | None  # only for wide heads


@gluon.jit
def _read_work(tiles: gl.tensor, wave: gl.tensor, KEYS: gl.constexpr, SIZES: gl.constexpr) -> Work:
    """With a window, its keys start with the tile that holds the oldest one that its first query sees."""
    work = read_work(tiles, wave, SIZES.kv_heads)
    if SIZES.window > 0:
        first_key = gl.maximum(work.position - SIZES.window + 1, 0) // KEYS * KEYS
        work = Work(
            work.kv_head,
            work.first_query,
            work.queries,
            work.position,
            work.request_index,
            first_key,
            work.end_key,
            work.split,
        )
    return work


@gluon.jit
def _fetch_plain(
    shared: Shared,
    step: gl.tensor,
    work: Work,
    cache: gl.tensor,
    table: gl.tensor,
    extra: gl.tuple,
    SIZES: gl.constexpr,
) -> None:
    """Load a work's KV tiles from the last to the first, so that the few that need a mask come first.

    They take the rings' stages from `step` on. Each quantised format has such a function too.
    """
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    HEAD_DIM: gl.constexpr = shared.key_tiles.shape[2]
    for tile in range(gl.cdiv(work.end_key, KEYS) - 1, work.first_key // KEYS - 1, -1):
        keys = tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
        valid = keys < work.end_key
        if SIZES.window > 0:  # a block before the window may have been freed, and hold NaN
            valid &= keys > work.position - SIZES.window
        blocks = gl.load(table + keys // SIZES.block_size, valid, 0).to(gl.int64)
        entries = cache + blocks * SIZES.block_stride + keys % SIZES.block_size * HEAD_DIM
        stage = hopper.wait_empty(shared.key_ring, step)
        hopper.fetch_rows(shared.key_tiles.index(stage), entries, valid)
        hopper.mark_full(shared.key_ring, stage)
        stage = hopper.wait_empty(shared.value_ring, step)
        hopper.fetch_rows(shared.value_tiles.index(stage), entries + SIZES.block_size * HEAD_DIM, valid)
        hopper.mark_full(shared.value_ring, stage)
        step += 1


@gluon.jit
def _produce(
    shared: Shared,
    tiles: gl.tensor,
    cache: gl.tensor,
    tables: gl.tensor,
    table_stride: int,
    extra: gl.tuple,
    SIZES: gl.constexpr,
    FETCH: gl.constexpr,
) -> None:
    step = 0
    for wave in range(own_waves(tiles, SIZES.kv_heads)):
        work = _read_work(tiles, wave, shared.key_tiles.shape[1], SIZES)
        own, table = cache + work.kv_head * SIZES.head_stride, tables + work.request_index * table_stride
        FETCH(shared, step, work, own, table, extra, SIZES)
        step += gl.cdiv(work.end_key - work.first_key, shared.key_tiles.shape[1])


@gluon.jit
def _start_scores(
    shared: Shared, query: gl.shared_memory_descriptor, step: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tensor:
    keys = own_channels(shared.key_tiles.index(hopper.wait_full(shared.key_ring, step)), CONSUMER)
    return warpgroup_mma(query, keys.permute((1, 0)), hopper.zeros(keys.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def _finish_scores(shared: Shared, scores: gl.tensor, step: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    if shared.exchange_barrier is not None:
        keys = shared.key_tiles.index(step % shared.key_tiles.shape[0])
        scores = exchange_scores(scores, keys, shared.exchange_barrier, step, CONSUMER)
    hopper.mark_empty(shared.key_ring, step)
    return scores


@gluon.jit
def _wait_for_values(shared: Shared, step: gl.tensor, CONSUMER: gl.constexpr) -> gl.shared_memory_descriptor:
    return own_channels(shared.value_tiles.index(hopper.wait_full(shared.value_ring, step)), CONSUMER)


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round pairs of weights into words. If a loop carried them as 16-bit values, each step would repack them."""
    even, odd = weights.reshape(ROWS, weights.shape[1] // 2, 2).split()
    code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.uint32, True, 1)


@gluon.jit
def _unpack(words: gl.tensor, dtype: gl.constexpr, HEAD_DIM: gl.constexpr) -> gl.tensor:
    weights = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).reshape(ROWS, 2 * words.shape[1])
    operand: gl.constexpr = gl.DotOperandLayout(0, hopper.accumulator(HEAD_DIM), 2)
    return gl.convert_layout(weights.to(dtype, bitcast=True), operand, assert_trivial=True)


@gluon.jit
def _cap_and_mask(scores: gl.tensor, last_visible: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    scores = cap_scores(scores, SIZES.cap)
    if last_visible is not None:
        scores = hopper.mask_after(scores, last_visible)
        if SIZES.window > 0:
            columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
            scores = gl.where(columns[None, :] > last_visible - SIZES.window, scores, -float("inf"))
    return scores


@gluon.jit
def _step(
    state: gl.tuple,
    shared: Shared,
    query: gl.shared_memory_descriptor,
    step: gl.tensor,
    last_visible: gl.tensor,
    scale: float,
    SIZES: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    packed, row_max, row_sum, acc = state
    previous_weights = _unpack(packed, query.dtype, query.shape[1])
    scores = _start_scores(shared, query, step, CONSUMER)
    acc = warpgroup_mma(previous_weights, _wait_for_values(shared, step - 1, CONSUMER), acc, is_async=True)
    scores = _finish_scores(shared, warpgroup_mma_wait(1, deps=[scores]), step, CONSUMER)
    scores = _cap_and_mask(scores, last_visible, SIZES)
    weights, decay, row_max, row_sum = hopper.softmax(scores, row_max, row_sum, scale)
    acc, previous_weights = warpgroup_mma_wait(0, deps=[acc, previous_weights])
    hopper.mark_empty(shared.value_ring, step - 1)
    return _pack(weights, query.dtype), row_max, row_sum, hopper.scale_rows(acc, decay)


@gluon.jit
def _attend(
    shared: Shared,
    query: gl.shared_memory_descriptor,
    first: gl.tensor,
    work: Work,
    scale: float,
    SIZES: gl.constexpr,
    CONSUMER: gl.constexpr,
    FIRST_ROW: gl.constexpr,
) -> gl.tuple:
    """Attend over a work's tiles, which take the rings' stages from `first` on. Return the result and its lse."""
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    last_tile = gl.cdiv(work.end_key, KEYS) - 1
    steps = last_tile + 1 - work.first_key // KEYS
    masked_steps = gl.minimum(gl.maximum(last_tile + 1 - (work.position + 1) // KEYS, 1), steps)
    rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, hopper.accumulator(KEYS)))
    # This is counted from the last tile's start.
    last_visible = (work.position - last_tile * KEYS + rows // (SIZES.heads // SIZES.kv_heads))[:, None]
    scores = _start_scores(shared, query, first, CONSUMER)
    scores = _finish_scores(shared, warpgroup_mma_wait(0, deps=[scores]), first, CONSUMER)
    row_max, row_sum = hopper.init_softmax(KEYS)
    scores = _cap_and_mask(scores, last_visible, SIZES)
    weights, _, row_max, row_sum = hopper.softmax(scores, row_max, row_sum, scale)
    state = _pack(weights, query.dtype), row_max, row_sum, hopper.zeros(query.shape[1])
    for step in range(1, masked_steps):
        state = _step(state, shared, query, first + step, last_visible + step * KEYS, scale, SIZES, CONSUMER)
    inner_steps = steps  # after these come the oldest tiles, which the window of some query cuts
    if SIZES.window > 0:
        seen_by_all = gl.cdiv(gl.maximum(work.position + work.queries - SIZES.window, 0), KEYS)
        inner_steps = gl.maximum(last_tile + 1 - seen_by_all, masked_steps)
    for step in range(first + masked_steps, first + inner_steps):
        state = _step(state, shared, query, step, None, scale, SIZES, CONSUMER)
    if SIZES.window > 0:
        for step in range(inner_steps, steps):
            state = _step(state, shared, query, first + step, last_visible + step * KEYS, scale, SIZES, CONSUMER)
    packed, row_max, row_sum, acc = state
    values = _wait_for_values(shared, first + steps - 1, CONSUMER)
    acc = warpgroup_mma(_unpack(packed, query.dtype, query.shape[1]), values, acc)
    hopper.mark_empty(shared.value_ring, first + steps - 1)
    row_sum = gl.maximum(row_sum, MIN_ROW_SUM)
    return hopper.scale_rows(acc, 1 / row_sum), row_max + gl.log2(row_sum)


@gluon.jit
def _consume(
    shared: Shared,
    query: gl.shared_memory_descriptor,
    tiles: gl.tensor,
    queries: gl.tensor,
    q: gl.tensor,
    results: gl.tuple,
    scale: float,
    SIZES: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    HEAD_DIM: gl.constexpr = shared.key_tiles.shape[2]
    CHANNELS: gl.constexpr = query.shape[1]
    FIRST_ROW: gl.constexpr = CONSUMER * ROWS if CHANNELS == HEAD_DIM else 0
    FIRST_CHANNEL: gl.constexpr = CONSUMER * (HEAD_DIM - CHANNELS)
    GQA_RATIO: gl.constexpr = SIZES.heads // SIZES.kv_heads
    layout: gl.constexpr = hopper.row_major(64)
    out, partials, partial_lse, sinks = results
    step = 0
    for wave in range(own_waves(tiles, SIZES.kv_heads)):
        work = _read_work(tiles, wave, shared.key_tiles.shape[1], SIZES)
        rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        columns = FIRST_CHANNEL + gl.arange(0, CHANNELS, gl.SliceLayout(0, layout))[None, :]
        vectors, valid = find_vectors(queries, work, rows, 0, SIZES.heads, GQA_RATIO)
        query.store(gl.load(q + vectors.to(gl.int64) * HEAD_DIM + columns, valid, 0.0).to(query.dtype))
        fence_async_shared()
        hopper.barrier()
        result, lse = _attend(shared, query, step, work, scale, SIZES, CONSUMER, FIRST_ROW)
        step += gl.cdiv(work.end_key - work.first_key, shared.key_tiles.shape[1])
        if work.split < 0:
            if sinks is not None:
                heads = work.kv_head * GQA_RATIO + (FIRST_ROW + gl.arange(0, ROWS, lse.type.layout)) % GQA_RATIO
                result = hopper.scale_rows(result, share_of_keys(lse, sinks, heads))
            # Through shared memory, so that each thread stores a whole vector.
            query.store(result.to(out.dtype.element_ty).to(query.dtype, bitcast=True))
            vectors, valid = find_vectors(queries, work, rows, 0, SIZES.heads, GQA_RATIO)
            rounded = query.load(layout).to(out.dtype.element_ty, bitcast=True)
            gl.store(out + vectors.to(gl.int64) * HEAD_DIM + columns, rounded, valid)
        else:
            own_rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))
            own_columns = FIRST_CHANNEL + gl.arange(0, CHANNELS, gl.SliceLayout(0, result.type.layout))[None, :]
            parts, has_part = find_vectors(queries, work, own_rows, 1, SIZES.heads, GQA_RATIO)
            gl.store(partials + parts[:, None] * HEAD_DIM + own_columns, result, has_part[:, None])
            gl.store(partial_lse + parts, gl.convert_layout(lse, parts.type.layout), has_part)


@gluon.jit
def _prefill(
    q: gl.tensor,
    results: gl.tuple,
    cache: gl.tensor,
    tables: gl.tensor,
    tiles: gl.tensor,
    queries: gl.tensor,
    extra: gl.tuple,
    scale: float,
    table_stride: int,
    SIZES: gl.constexpr,
    FETCH: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    KEYS: gl.constexpr,
    VALUE_STAGES: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    IS_PLAIN: gl.constexpr = cache.dtype == q.dtype
    dtype: gl.constexpr = q.dtype.element_ty if IS_PLAIN else gl.float16
    keys = hopper.make_tiles(dtype, 2, KEYS, HEAD_DIM)
    # Values are used a step later than their keys. With only two stages, the producer would wait for one of them.
    values = hopper.make_tiles(dtype, VALUE_STAGES, KEYS, HEAD_DIM)
    first_query = hopper.make_tiles(dtype, 1, ROWS, min(HEAD_DIM, MAX_CHANNELS)).index(0)
    second_query = hopper.make_tiles(dtype, 1, ROWS, min(HEAD_DIM, MAX_CHANNELS)).index(0)
    exchange_barrier = make_exchange_barrier() if HEAD_DIM > MAX_CHANNELS else None
    shared = Shared(keys, values, hopper.make_ring(2), hopper.make_ring(VALUE_STAGES), exchange_barrier)
    wait_for_earlier_kernels(USE_PDL)
    gl.warp_specialize(
        [
            (_consume, (shared, first_query, tiles, queries, q, results, scale, SIZES, gl.constexpr(0))),
            (_consume, (shared, second_query, tiles, queries, q, results, scale, SIZES, gl.constexpr(1))),
            (_produce, (shared, tiles, cache, tables, table_stride, extra, SIZES, FETCH)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56] if IS_PLAIN else [216, 72],
    )


def prefill(
    q: Tensor,
    results: tuple[Tensor | None, ...],
    cache: Tensor,
    metadata: AttentionMetadata,
    plan: Plan,
    scale: float,
    tiling: Tiling,
    window: int,
    cap: float = 0.0,
    extra: tuple[Tensor, ...] = (),
) -> None:
    """A quantised format has a module with its own `fetch`, which is also given `extra`."""
    assert plan.prefills is not None
    layout, tables, schedule, (_, heads, head_dim) = metadata.layout, metadata.block_tables, plan.prefills, q.shape
    is_plain = layout.format == "plain"
    fetch = _fetch_plain if is_plain else import_module(f"disagg.kernels.gpu.kv_quant.{layout.format}_hopper").fetch
    sizes = Sizes(heads, cache.shape[1], layout.block_size, cache.stride(0), cache.stride(1), window, cap)
    _prefill[(schedule.programs,)](
        q, results, cache, tables, schedule.tiles, schedule.queries, extra, scale * LOG2_E, tables.stride(0), sizes,
        fetch, head_dim, tiling.columns, tiling.stages, **pdl_arguments(q.device),
    )  # fmt: skip
