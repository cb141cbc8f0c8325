"""Scores every group of tokens that a query can see, and has the best of them picked."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention.softmax import dot
from disagg.kernels.gpu.gemm.mainloop import upcast_fp8
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.sparse.plan import SparsePlan
from disagg.kernels.gpu.sparse.top_k import ROW_UNIT, pick_best
from disagg.kernels.gpu.tiles import Tiling, for_element_size, launch_largest, padded
from disagg.kernels.interface import AttentionMetadata, IndexShape
from disagg.kernels.quantized import FP8
from disagg.kernels.reference.indexer import QUERY_CODE_UNIT, views

_MOST_SCORES = 2**28  # at one time. A step with more is scored and picked for some of its tokens at a time
_PROGRAMS_PER_MULTIPROCESSOR = 15  # so many that ragged contexts even out. Three or five fit at once
_MAX_QUERY_SHARE = 0.3  # of the shared memory
_MIN_FP8_DEPTH = 32  # of a matmul
_QUERY_CODE_UNIT = tl.constexpr(QUERY_CODE_UNIT)


@triton.jit
def _query_scales(queries: tl.tensor) -> tl.tensor:
    """For each row, the power of two by which it is divided before it is rounded to FP8."""
    exponent_bits = tl.max(tl.abs(queries), 1).to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent_bits.to(tl.float32, bitcast=True), 2.0**-100) / _QUERY_CODE_UNIT


@triton.jit(do_not_specialize=["num_tokens"])
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    num_tokens: int,
    weights_stride: int,
    table_stride: int,
    scores_stride: int,
    block_stride: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    POOLED: tl.constexpr,
    BEST: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Score one split of the keys of a few neighbouring tokens. Those of one request share a read of them.

    Keys are the rows of the matmul, so the sum over the heads stays within a few threads.
    """
    PLACES: tl.constexpr = COLUMNS // PADDED_HEADS  # more than `TOKENS`, if that few would not fill a matmul
    first, columns, channels = tl.program_id(0) * TOKENS, tl.arange(0, COLUMNS), tl.arange(0, PADDED_DIM)[None, :]
    end = tl.minimum(first + TOKENS, num_tokens)
    tokens, column_tokens, heads = first + tl.arange(0, PLACES), first + columns // PADDED_HEADS, columns % PADDED_HEADS
    owners = tl.load(requests + tokens, tokens < end, -1)
    visible = (tl.load(positions + tokens, tokens < end, 0) + 1) // POOLED
    wait_for_earlier_kernels(USE_PDL)
    is_query = (column_tokens < end) & (heads < HEADS)
    vectors = q + (column_tokens * HEADS + heads).to(tl.int64)[:, None] * DIM
    queries, factors = tl.load(vectors + channels, is_query[:, None] & (channels < DIM), 0.0), 1.0
    if weights is not None:
        factors = tl.load(weights + column_tokens * weights_stride + heads, is_query, 0.0).to(tl.float32)[None, :]
    if cache.dtype.element_ty == tl.float8e4nv:
        query_scales = _query_scales(queries)
        queries, factors = (queries * (1 / query_scales)[:, None]).to(tl.float8e4nv), factors * query_scales[None, :]
    queries, token = tl.trans(queries), first
    while token < end:
        request = tl.load(requests + token)
        is_own = (owners == request) & (tokens < end)
        token += tl.sum(is_own.to(tl.int32))
        ends = tl.where(is_own & (visible > BEST), visible, 0)  # a token that sees no more picks them all
        num_keys = tl.max(ends)
        share = tl.maximum(tl.cdiv(tl.cdiv(num_keys, KEYS), tl.num_programs(1)), 2) * KEYS
        low = tl.program_id(1) * share
        high, table = tl.minimum(low + share, num_keys), tables + request * table_stride
        # Blocks are looked up one tile ahead, so that the pipeline's stages are all for the keys.
        groups = low + tl.arange(0, KEYS)
        blocks = tl.load(table + (groups * POOLED + POOLED - 1) // BLOCK_SIZE, groups < high, 0)
        for start in tl.range(low, high, KEYS, num_stages=STAGES):  # with which Triton prefetches the scales too
            keys = start + tl.arange(0, KEYS)
            last = keys * POOLED + POOLED - 1
            rows = cache + blocks.to(tl.int64) * block_stride + last % BLOCK_SIZE * DIM
            if scales is not None:
                scale = tl.load(
                    scales + blocks.to(tl.int64) * (block_stride // 4) + last % BLOCK_SIZE, keys < high, 0.0
                )
            blocks = tl.load(table + (last + KEYS * POOLED) // BLOCK_SIZE, keys + KEYS < high, 0)
            tile = tl.load(rows[:, None] + channels, (keys < high)[:, None] & (channels < DIM), 0.0)
            if tile.dtype == tl.int8:
                tile = upcast_fp8(tile).to(queries.dtype)
            by_head = tl.maximum(dot(tile, queries), 0.0) * factors
            total = tl.sum(tl.reshape(by_head, [KEYS, PLACES, PADDED_HEADS]), 2)
            if scales is not None:
                total *= scale[:, None]
            own = scores + tokens[None, :].to(tl.int64) * scores_stride + keys[:, None]
            tl.store(own, total, keys[:, None] < ends[None, :])


def _tiling(heads: int, head_dim: int, has_runs: bool, q: Tensor) -> Tiling:
    """Its rows are the tokens times their padded heads."""
    room = int(_MAX_QUERY_SHARE * hardware(q.device).shared_bytes) // (2 * padded(head_dim))
    rows = max(min(1 << room.bit_length() - 1, 256), padded(heads)) if has_runs else padded(heads)
    return for_element_size(Tiling(rows, 64, 4, 3), q.itemsize, padded(heads))


def pick_keys(q: Tensor, weights: Tensor | None, cache: Tensor, metadata: AttentionMetadata, shape: IndexShape) -> None:
    plan: SparsePlan = metadata.plan
    (tokens, heads, head_dim), tables, size = q.shape, metadata.block_tables, shape.layout.block_size
    padded_heads, best = triton.next_power_of_2(heads), shape.budget // shape.pooled
    width = triton.cdiv(tables.shape[1] * size // shape.pooled, ROW_UNIT.value) * ROW_UNIT.value
    at_once = max(_MOST_SCORES // width // 64, 1) * 64
    scores = q.new_empty(min(tokens, at_once), width, dtype=torch.float32)
    (keys, scales), depth = views(cache, shape), padded(head_dim)
    if scales is not None:  # Triton refuses FP8 tensors on a GPU that has no such type, so there it is given bytes
        keys, depth = keys.view(FP8 if hardware(q.device).has_fp8 else torch.int8), max(depth, _MIN_FP8_DEPTH)

    def score(tiling: Tiling) -> None:
        together, count = tiling.rows // padded_heads if plan.has_runs else 1, min(at_once, tokens - part.start)
        tiles, multiprocessors = triton.cdiv(count, together), hardware(q.device).multiprocessors
        # A prompt's tiles fill the GPU unsplit, but those of the decodes beside it may have far longer contexts.
        splits = max(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // tiles, multiprocessors // 8)
        _score[(tiles, min(splits, triton.cdiv(width, 2 * tiling.columns)))](
            q[part], None if weights is None else weights[part], keys, scales, tables, plan.requests[part],
            metadata.positions[part], scores, count, 0 if weights is None else weights.stride(0), tables.stride(0),
            width, cache.stride(0), heads, padded_heads, head_dim, depth, shape.pooled, best, size, together,
            tiling.rows, tiling.columns, tiling.stages, **tiling.launch, **pdl_arguments(q.device),
        )  # fmt: skip

    for first in range(0, tokens, at_once):
        part = slice(first, first + at_once)
        launch_largest(score, _tiling(heads, head_dim, plan.has_runs, q), (q.device, shape, heads, cache.dtype))
        pick_best(scores, part, metadata, shape)
