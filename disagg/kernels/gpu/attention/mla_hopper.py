"""MLA decode for Hopper, for 64 heads at a time.

One warp group's registers cannot hold 64 accumulators of 512 channels, so each of the two consumers takes half of the
channels. Both compute the same scores, which costs less than waiting for each other would.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.attention.softmax import read_segment
from disagg.kernels.gpu.hopper import ROWS, Ring

_HALF, _ROTARY, _KEYS = gl.constexpr(256), gl.constexpr(64), gl.constexpr(64)


class Vectors(NamedTuple):
    """Queries or cache entries in shared memory: the two halves of the latent, and the rotary part."""

    parts: gl.tuple
    ring: Ring


@gluon.jit
def _make_vectors(dtype: gl.constexpr, STAGES: gl.constexpr) -> Vectors:
    low, high = hopper.make_tiles(dtype, STAGES, ROWS, _HALF), hopper.make_tiles(dtype, STAGES, ROWS, _HALF)
    return Vectors((low, high, hopper.make_tiles(dtype, STAGES, ROWS, _ROTARY)), hopper.make_ring(STAGES))


@gluon.jit
def _fill(vectors: Vectors, step: gl.tensor, latents: gl.tensor, rotaries: gl.tensor, valid: gl.tensor) -> None:
    stage = hopper.wait_empty(vectors.ring, step)
    hopper.fetch_rows(vectors.parts[0].index(stage), latents, valid)
    hopper.fetch_rows(vectors.parts[1].index(stage), latents + _HALF, valid)
    hopper.fetch_rows(vectors.parts[2].index(stage), rotaries, valid)
    hopper.mark_full(vectors.ring, stage)


@gluon.jit
def _fetch(
    queries: Vectors,
    entries: Vectors,
    segments: gl.tensor,
    count: gl.tensor,
    q: gl.tensor,
    q_rotary: gl.tensor,
    cache: gl.tensor,
    tables: gl.tensor,
    table_stride: int,
    block_stride: gl.constexpr,
    HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, hopper.row_major(64)))
    heads = gl.program_id(0) * ROWS + rows
    step = 0
    for segment in range(count):
        token, request_index, first, end, _ = read_segment(segments, segment)
        for start in range(first, end, _KEYS):
            keys = start + rows
            blocks = gl.load(tables + request_index * table_stride + keys // BLOCK_SIZE, keys < end, 0).to(gl.int64)
            sources = cache + blocks * block_stride + keys % BLOCK_SIZE * (2 * _HALF + _ROTARY)
            _fill(entries, step, sources, sources + 2 * _HALF, keys < end)
            step += 1
            if start == first:  # the queries have one stage, which is in use until the previous segment ends
                vectors = token * HEADS + heads
                _fill(queries, segment, q + vectors * 2 * _HALF, q_rotary + vectors * _ROTARY, heads < HEADS)


@gluon.jit
def _attend(
    queries: Vectors,
    entries: Vectors,
    segments: gl.tensor,
    count: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    partial_lse: gl.tensor,
    scale: float,
    HEADS: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    step = 0
    for segment in range(count):
        token, _, first, end, partial = read_segment(segments, segment)
        row_max, row_sum = hopper.init_softmax(_KEYS)
        acc = hopper.zeros(_HALF)
        hopper.wait_full(queries.ring, segment)
        for start in range(first, end, _KEYS):
            stage = hopper.wait_full(entries.ring, step)
            scores = hopper.zeros(_KEYS)
            # This is 0. If it were a constant, the queries' 36 descriptors would be kept in registers, and would spill.
            only_stage = start >> 30
            for part in gl.static_range(3):
                keys = entries.parts[part].index(stage).permute((1, 0))
                query = queries.parts[part].index(only_stage)
                scores = warpgroup_mma(query, keys, scores, use_acc=part > 0, is_async=True)
            scores = hopper.mask_after(warpgroup_mma_wait(0, deps=[scores]), end - 1 - start)
            weights, decay, row_max, row_sum = hopper.softmax(scores, row_max, row_sum, scale)
            values = entries.parts[PART].index(stage)
            acc = warpgroup_mma(hopper.as_operand(weights, values), values, hopper.scale_rows(acc, decay))
            hopper.mark_empty(entries.ring, step)
            step += 1
        hopper.mark_empty(queries.ring, segment)

        acc = hopper.scale_rows(acc, 1 / row_sum)
        heads = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
        columns = PART * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, acc.type.layout))[None, :]
        if partial < 0:
            gl.store(out + (token * HEADS + heads[:, None]) * 2 * _HALF + columns, acc, heads[:, None] < HEADS)
        else:
            gl.store(partials + (partial * HEADS + heads[:, None]) * 2 * _HALF + columns, acc, heads[:, None] < HEADS)
            lse = gl.convert_layout(row_max + gl.log2(row_sum), heads.type.layout)
            gl.store(partial_lse + partial * HEADS + heads, lse, (heads < HEADS) & (PART == 0))


@gluon.jit
def decode(
    q: gl.tensor,
    q_rotary: gl.tensor,
    out: gl.tensor,
    cache: gl.tensor,
    tables: gl.tensor,
    partitions: gl.tensor,
    segments: gl.tensor,
    partials: gl.tensor,
    partial_lse: gl.tensor,
    scale: float,
    table_stride: int,
    block_stride: gl.constexpr,
    HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    first = gl.load(partitions + gl.program_id(1))
    own, count = segments + first * 5, gl.load(partitions + gl.program_id(1) + 1) - first
    queries, entries = _make_vectors(q.dtype.element_ty, 1), _make_vectors(q.dtype.element_ty, 2)
    gl.warp_specialize(
        [
            (_attend, (queries, entries, own, count, out, partials, partial_lse, scale, HEADS, gl.constexpr(0))),
            (_attend, (queries, entries, own, count, out, partials, partial_lse, scale, HEADS, gl.constexpr(1))),
            (_fetch, (queries, entries, own, count, q, q_rotary, cache, tables, table_stride, block_stride, HEADS,
                      BLOCK_SIZE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[208, 48],
    )  # fmt: skip
