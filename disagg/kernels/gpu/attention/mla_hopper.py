"""MLA decode for Hopper, for 64 heads at a time. With fewer heads, a tile has those of several tokens.

One warp group's registers cannot hold 64 accumulators of 512 channels, so each of the two consumers takes half of the
channels. The first also computes the softmax, and passes its weights to the second through shared memory.
With quantised KV, the producer dequantises the tiles to float16, and the consumers are the same.
"""

from importlib import import_module
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.softmax import LOG2_E, MIN_ROW_SUM, Segment, read_segment
from disagg.kernels.gpu.hopper import ROWS, Ring
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.interface import AttentionMetadata

HALF, ROTARY, KEYS = gl.constexpr(256), gl.constexpr(64), gl.constexpr(64)
ENTRY = gl.constexpr(2 * HALF.value + ROTARY.value)


class Sizes(NamedTuple):
    heads: int
    block_size: int
    block_stride: int
    picked_block_rows: int  # if the tables list sparse attention's picks, and 0 if they list blocks


class Entries(NamedTuple):
    """Tiles of cache entries in shared memory: the two halves of the latent, and the rotary key."""

    parts: gl.tuple
    ring: Ring


class Relay(NamedTuple):
    """What the first consumer passes to the second: once for each tile of keys, and once at each segment's end."""

    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    ring: Ring


@gluon.jit
def _make_parts(dtype: gl.constexpr, STAGES: gl.constexpr) -> gl.tuple:
    low, high = hopper.make_tiles(dtype, STAGES, ROWS, HALF), hopper.make_tiles(dtype, STAGES, ROWS, HALF)
    return low, high, hopper.make_tiles(dtype, STAGES, ROWS, ROTARY)


@gluon.jit
def _own_heads(
    query_lens: gl.tensor, token: gl.tensor, HEADS: gl.constexpr, layout: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each row's head, and which rows are valid. The heads of later tokens continue the numbering."""
    heads = gl.program_id(0) * ROWS + gl.arange(0, ROWS, layout)
    return heads, heads < HEADS * (1 if query_lens is None else gl.load(query_lens + token))


@gluon.jit
def copy_entries(entries: Entries, step: gl.tensor, sources: gl.tensor, valid: gl.tensor) -> None:
    """Fill a stage with entries that need no conversion."""
    stage = hopper.wait_empty(entries.ring, step)
    for part in gl.static_range(3):
        hopper.fetch_rows(entries.parts[part].index(stage), sources + part * HALF, valid)
    hopper.mark_full(entries.ring, stage)


@gluon.jit
def _fetch_plain(
    entries: Entries,
    step: gl.tensor,
    segment: Segment,
    cache: gl.tensor,
    table: gl.tensor,
    extra: gl.tuple,
    SIZES: gl.constexpr,
) -> None:
    """Load a segment's tiles, which take the ring's stages from `step` on. Each quantised format has its own."""
    for start in range(segment.first_key, segment.end_key, KEYS):
        keys = start + gl.arange(0, KEYS, gl.SliceLayout(1, hopper.row_major(64)))
        blocks = gl.load(table + keys // SIZES.block_size, keys < segment.end_key, 0).to(gl.int64)
        sources = cache + blocks * SIZES.block_stride + keys % SIZES.block_size * ENTRY
        copy_entries(entries, step, sources, keys < segment.end_key)
        step += 1


@gluon.jit
def _produce(
    entries: Entries,
    segments: gl.tensor,
    count: gl.tensor,
    cache: gl.tensor,
    tables: gl.tensor,
    table_stride: int,
    extra: gl.tuple,
    SIZES: gl.constexpr,
    FETCH: gl.constexpr,
) -> None:
    step = 0
    for index in range(count):
        segment = read_segment(segments, index)
        FETCH(entries, step, segment, cache, tables + segment.request_index * table_stride, extra, SIZES)
        step += gl.cdiv(segment.end_key - segment.first_key, KEYS)


@gluon.jit
def _load_queries(queries: gl.tuple, q: gl.tuple, token: gl.tensor, query_lens: gl.tensor, HEADS: gl.constexpr) -> None:
    """Bring a segment's queries into shared memory, in the entries' type. `q` has the absorbed and the rotary ones."""
    layout: gl.constexpr = hopper.row_major(64)
    heads, valid = _own_heads(query_lens, token, HEADS, gl.SliceLayout(1, layout))
    vectors = (token * HEADS + heads)[:, None]
    loaded: gl.tuple = ()
    for part in gl.static_range(3):
        rows = q[0] + vectors * (2 * HALF) + part * HALF if part < 2 else q[1] + vectors * ROTARY
        columns = gl.arange(0, queries[part].shape[2], gl.SliceLayout(0, layout))[None, :]
        loaded += (gl.load(rows + columns, valid[:, None], 0.0),)
    for part in gl.static_range(3):
        queries[part].index(0).store(loaded[part].to(queries[part].dtype))
    fence_async_shared()
    hopper.barrier()


@gluon.jit
def _pass_on(relay: Relay, message: gl.tensor, factors: gl.tensor, weights: gl.tensor) -> None:
    """Give the second consumer the factors for its accumulator, and any weights to add to it after that."""
    hopper.wait_empty(relay.ring, message)
    relay.factors.store(factors)
    if weights is not None:
        relay.weights.store(weights)
        fence_async_shared()
    hopper.barrier()
    mbarrier.arrive(relay.ring.full.index(0))


@gluon.jit
def _store(
    acc: gl.tensor, segment: Segment, query_lens: gl.tensor, results: gl.tuple, HEADS: gl.constexpr, PART: gl.constexpr
) -> None:
    heads, valid = _own_heads(query_lens, segment.token, HEADS, gl.SliceLayout(1, acc.type.layout))
    heads, valid = heads[:, None], valid[:, None]
    columns = PART * HALF + gl.arange(0, HALF, gl.SliceLayout(0, acc.type.layout))[None, :]
    if segment.partial < 0:
        gl.store(results[0] + (segment.token * HEADS + heads) * 2 * HALF + columns, acc, valid)
    else:
        gl.store(results[1] + (segment.partial * HEADS + heads) * 2 * HALF + columns, acc, valid)


@gluon.jit
def _lead(
    q: gl.tuple,
    queries: gl.tuple,
    entries: Entries,
    relay: Relay,
    segments: gl.tensor,
    count: gl.tensor,
    query_lens: gl.tensor,
    positions: gl.tensor,
    results: gl.tuple,
    scale: float,
    HEADS: gl.constexpr,
) -> None:
    step = 0
    for index in range(count):
        segment = read_segment(segments, index)
        _load_queries(queries, q, segment.token, query_lens, HEADS)
        row_max, row_sum = hopper.init_softmax(KEYS)
        acc = hopper.zeros(HALF)
        heads, valid = _own_heads(query_lens, segment.token, HEADS, gl.SliceLayout(1, hopper.accumulator(KEYS)))
        last_visible = segment.end_key - 1
        if query_lens is not None:
            last_visible = gl.minimum(last_visible, gl.load(positions + segment.token) + heads // HEADS)[:, None]
        for start in range(segment.first_key, segment.end_key, KEYS):
            stage = hopper.wait_full(entries.ring, step)
            scores = hopper.zeros(KEYS)
            # This is 0. If it were a constant, the queries' 36 descriptors would be kept in registers, and would spill.
            only_stage = start >> 30
            for part in gl.static_range(3):
                keys = entries.parts[part].index(stage).permute((1, 0))
                query = queries[part].index(only_stage)
                scores = warpgroup_mma(query, keys, scores, use_acc=part > 0, is_async=True)
            scores = hopper.mask_after(warpgroup_mma_wait(0, deps=[scores]), last_visible - start)
            weights, decay, row_max, row_sum = hopper.softmax(scores, row_max, row_sum, scale)
            values = entries.parts[0].index(stage)
            _pass_on(relay, step + index, decay, weights.to(values.dtype))
            acc = warpgroup_mma(hopper.as_operand(weights, values), values, hopper.scale_rows(acc, decay))
            hopper.mark_empty(entries.ring, step)
            step += 1
        row_sum = gl.maximum(row_sum, MIN_ROW_SUM)
        _pass_on(relay, step + index, 1 / row_sum, None)
        _store(hopper.scale_rows(acc, 1 / row_sum), segment, query_lens, results, HEADS, 0)
        lse = row_max + gl.log2(row_sum)
        gl.store(results[2] + segment.partial * HEADS + heads, lse, valid & (segment.partial >= 0))
        if results[3] is not None:
            gl.store(results[3] + segment.token * HEADS + heads, lse, valid & (segment.partial < 0))


@gluon.jit
def _follow(
    entries: Entries,
    relay: Relay,
    segments: gl.tensor,
    count: gl.tensor,
    query_lens: gl.tensor,
    results: gl.tuple,
    HEADS: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, hopper.accumulator(HALF))
    step = 0
    for index in range(count):
        segment = read_segment(segments, index)
        acc = hopper.zeros(HALF)
        for _ in range(segment.first_key, segment.end_key, KEYS):
            stage = hopper.wait_full(entries.ring, step)
            hopper.wait_full(relay.ring, step + index)
            acc *= relay.factors.load(by_row)[:, None]
            acc = warpgroup_mma(relay.weights, entries.parts[1].index(stage), acc)
            hopper.mark_empty(entries.ring, step)
            hopper.mark_empty(relay.ring, step + index)
            step += 1
        hopper.wait_full(relay.ring, step + index)
        acc *= relay.factors.load(by_row)[:, None]
        hopper.barrier()
        hopper.mark_empty(relay.ring, step + index)
        _store(acc, segment, query_lens, results, HEADS, 1)


@gluon.jit
def decode(
    q: gl.tuple,
    results: gl.tuple,
    cache: gl.tensor,
    tables: gl.tensor,
    partitions: gl.tensor,
    segments: gl.tensor,
    query_lens: gl.tensor,
    positions: gl.tensor,
    extra: gl.tuple,
    scale: float,
    table_stride: int,
    SIZES: gl.constexpr,
    FETCH: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """`results` are the output, the partial results, their log-sum-exp, and the output's if that is wanted."""
    first = gl.load(partitions + gl.program_id(1))
    own, count = segments + first * 5, gl.load(partitions + gl.program_id(1) + 1) - first
    IS_PLAIN: gl.constexpr = cache.dtype == q[0].dtype
    HEADS: gl.constexpr = SIZES.heads
    dtype: gl.constexpr = cache.dtype.element_ty if IS_PLAIN else gl.float16
    queries, entries = _make_parts(dtype, 1), Entries(_make_parts(dtype, 2), hopper.make_ring(2))
    factors = gl.allocate_shared_memory(gl.float32, [ROWS], hopper.UNSWIZZLED)
    relay = Relay(hopper.make_tiles(dtype, 1, ROWS, KEYS).index(0), factors, hopper.make_ring(1, 1, 1))
    wait_for_earlier_kernels(USE_PDL)
    gl.warp_specialize(
        [
            (_lead, (q, queries, entries, relay, own, count, query_lens, positions, results, scale, HEADS)),
            (_follow, (entries, relay, own, count, query_lens, results, HEADS)),
            (_produce, (entries, own, count, cache, tables, table_stride, extra, SIZES, FETCH)),
        ],
        worker_num_warps=[4, 4],
        # A tile of codes waits in the producer's registers, since no shared memory is left for it.
        worker_num_regs=[200, 64] if IS_PLAIN else [160, 112],
    )


def launch(
    q: tuple[Tensor, Tensor],
    out: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    plan: Plan,
    scale: float,
    picked_block_rows: int = 0,
    extra: tuple[Tensor, ...] = (),
) -> None:
    """A quantised format has a module with its own `fetch`, which is also given `extra`."""
    layout, tables, schedule, heads = metadata.layout, metadata.block_tables, plan.decodes[0], out.shape[1]
    module = f"disagg.kernels.gpu.kv_quant.{layout.format}_latent_hopper"
    fetch = _fetch_plain if layout.format == "plain" else import_module(module).fetch
    decode[(-(-heads // ROWS.value), len(schedule.partitions) - 1)](
        q, (out, plan.partials, plan.partial_lse, plan.lse), cache, tables, schedule.partitions, schedule.segments,
        plan.query_lens if plan.queries > 1 else None, metadata.positions, extra, scale * LOG2_E, tables.stride(0),
        Sizes(heads, layout.block_size, cache.stride(0), picked_block_rows), fetch, **pdl_arguments(out.device),
    )  # fmt: skip
