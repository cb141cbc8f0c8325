"""Picks each token's best groups from their scores. It is exact, never sorts, and usually reads the scores twice.

The first read folds a row into a few times as many maxima as there are picks. The lowest of the best maxima is a bound
that every pick reaches, and that few other scores do. The second read lists the scores that reach it. That list fits in
registers, where bisection finds the exact threshold. If it does not fit, bisection reads the whole row at each step.

A bound is held as its *ordinal*, an integer that has the same order as the floats. NaN counts as above any bound, so
that even a row that has it gets all its picks from its own request.
"""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.interface import AttentionMetadata, IndexShape

ROW_UNIT = tl.constexpr(16)  # a row of scores has room for a multiple of this, so that it is read in whole vectors

_ABSENT = tl.constexpr(-float("inf"))


@triton.jit
def _ordinal(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(ordinal: tl.tensor) -> tl.tensor:
    return tl.where(ordinal < 0, -ordinal | -(2**31), ordinal).to(tl.float32, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Their mean, rounded up and without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _threshold(scores: tl.tensor, lowest: tl.tensor, BEST: tl.constexpr, ENOUGH: tl.constexpr) -> tl.tensor:
    """A bound that at least `BEST` scores reach. Either at most `ENOUGH` do, or it is the highest such bound."""
    low, high = _ordinal(lowest), _ordinal(tl.max(scores))
    while low < high:
        middle = _middle(low, high)
        reached = tl.sum(tl.where(scores < _score_of(middle), 0.0, 1.0))  # floats have twice the units that integers do
        low = tl.where(reached >= BEST, middle, low)
        high = tl.where(reached < BEST, middle - 1, tl.where(reached <= ENOUGH, middle, high))
    return low


@triton.jit
def _row_threshold(
    row: tl.tensor, end: tl.tensor, low: tl.tensor, high: tl.tensor, BEST: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    while low < high:
        middle, reached = _middle(low, high), tl.zeros([WIDTH], tl.float32)
        for start in range(0, end, WIDTH):
            groups = start + tl.arange(0, WIDTH)
            reached += tl.where(tl.load(row + groups, groups < end, _ABSENT) < _score_of(middle), 0.0, 1.0)
        is_enough = tl.sum(reached) >= BEST
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
    return low


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    pairs = words - (words >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return ((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _list_scores(
    row: tl.tensor,
    end: tl.tensor,
    bound: tl.tensor,
    bitmap: tl.tensor,
    listed: tl.tensor,
    found: tl.tensor,
    ROOM: tl.constexpr,
    THREADS: tl.constexpr,
    TIES: tl.constexpr,
) -> tl.tensor:
    """Add to the `found` indices those of the scores above the bound, or with `TIES` at it. Return their new number.

    A running sum over all the scores would take far longer than reading them. So they are first reduced to a bitmap,
    and the sum is over its words.
    """
    bits, limit, num_words = tl.arange(0, 32)[None, :], _score_of(bound), tl.cdiv(end, 32)
    for first in range(0, num_words, THREADS):
        own = first + tl.arange(0, THREADS)
        indices = own[:, None] * 32 + bits
        scores = tl.load(row + indices, indices < end, _ABSENT)
        flags = tl.where(scores == limit, 1 << bits, 0) if TIES else tl.where(scores <= limit, 0, 1 << bits)
        tl.store(bitmap + own, tl.sum(flags, 1), own < num_words)
    tl.debug_barrier()
    for first in range(0, num_words, THREADS):
        own = first + tl.arange(0, THREADS)
        words = tl.load(bitmap + own, own < num_words, 0).to(tl.uint32, bitcast=True)
        counts = _count_bits(words)
        places = found + tl.cumsum(counts, 0) - counts
        for _ in range(tl.max(counts)):
            others = words & words - 1
            lowest_bit = ((words ^ others).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(listed + places, own * 32 + lowest_bit, (words != 0) & (places < ROOM))
            words, places = others, places + 1
        found += tl.sum(counts)
    tl.debug_barrier()
    return found


@triton.jit
def _list_best(
    row: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    bitmap: tl.tensor,
    listed: tl.tensor,
    BEST: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """List the scores above the threshold, and fill up with the first of those at it."""
    found = _list_scores(row, end, threshold, bitmap, listed, 0 * end, BEST, THREADS, False)
    if found < BEST:
        _list_scores(row, end, threshold, bitmap, listed, found, BEST, THREADS, True)


@triton.jit
def _keep_candidates(
    row: tl.tensor,
    end: tl.tensor,
    bitmap: tl.tensor,
    candidates: tl.tensor,
    BEST: tl.constexpr,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """List up to `WIDTH` groups that include the best, and move their scores to the row's start. Return how many."""
    lanes, maxima = tl.arange(0, WIDTH), tl.full([WIDTH], _ABSENT, tl.float32)
    for start in tl.range(0, end, WIDTH, loop_unroll_factor=2):
        maxima = tl.maximum(maxima, tl.load(row + start + lanes, start + lanes < end, _ABSENT))
    bound = _threshold(maxima, tl.min(maxima), BEST, 2 * BEST)
    found = _list_scores(row, end, bound - 1, bitmap, candidates, 0 * end, WIDTH, THREADS, False)
    if found > WIDTH:
        threshold = _row_threshold(row, end, bound, _ordinal(tl.max(maxima)), BEST, WIDTH)
        _list_best(row, end, threshold, bitmap, candidates, BEST, THREADS)
        found = BEST + 0 * end
    scores = tl.load(row + tl.load(candidates + lanes, lanes < found, 0), lanes < found, _ABSENT)
    tl.debug_barrier()
    tl.store(row + lanes, scores, lanes < end)
    tl.debug_barrier()
    return found


@triton.jit
def _store_picks(
    picks: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    valid: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    tl.store(picks, tl.load(table + positions // BLOCK_SIZE, valid, 0) * BLOCK_ROWS + positions % BLOCK_SIZE, valid)


@triton.jit
def _pick_best(
    scores: tl.tensor,
    scratch: tl.tensor,
    picks: tl.tensor,
    tables: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    scores_stride: int,
    scratch_stride: int,
    picks_stride: int,
    table_stride: int,
    BEST: tl.constexpr,
    PADDED_BEST: tl.constexpr,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
    POOLED: tl.constexpr,
    PADDED_POOLED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A row of `scratch` has the candidates' groups, then the indices of the best candidates, and then a bitmap."""
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BEST)
    request = tl.load(requests + token)
    length = tl.where(request < 0, 0, tl.load(positions + token) + 1)
    count, table, own_picks = length // POOLED, tables + request * table_stride, picks + token * picks_stride
    row, candidates = scores + token * scores_stride, scratch + token * scratch_stride
    chosen, bitmap = candidates + WIDTH, candidates + WIDTH + PADDED_BEST
    groups, valid = places, places < tl.minimum(count, BEST)
    wait_for_earlier_kernels(USE_PDL)
    if count > BEST:
        end, padding = tl.cdiv(count, ROW_UNIT) * ROW_UNIT, count + tl.arange(0, ROW_UNIT)
        tl.store(row + padding, _ABSENT, padding < end)
        tl.debug_barrier()
        found, lanes = count, tl.arange(0, WIDTH)
        if count > WIDTH:
            found = _keep_candidates(row, end, bitmap, candidates, BEST, WIDTH, THREADS)
        end = tl.cdiv(found, ROW_UNIT) * ROW_UNIT
        kept = tl.load(row + lanes, lanes < end, _ABSENT)
        threshold = _threshold(kept, tl.min(tl.where(lanes < found, kept, -_ABSENT)), BEST, BEST)
        _list_best(row, end, threshold, bitmap, chosen, BEST, THREADS)
        groups = tl.load(chosen + places, valid, 0)
        if count > WIDTH:
            groups = tl.load(candidates + groups)
    for member in tl.static_range(POOLED):
        _store_picks(
            own_picks + places * POOLED + member, table, groups * POOLED + member, valid, BLOCK_SIZE, BLOCK_ROWS
        )
    if POOLED > 1:
        rest = tl.arange(0, PADDED_POOLED)
        ungrouped, after = count * POOLED + rest, own_picks + tl.minimum(count, BEST) * POOLED + rest
        _store_picks(after, table, ungrouped, ungrouped < length, BLOCK_SIZE, BLOCK_ROWS)


def pick_best(scores: Tensor, tokens: slice, metadata: AttentionMetadata, shape: IndexShape) -> None:
    """Fill in these tokens' picks, from the first rows of `scores`, which it overwrites."""
    plan, tables, best = metadata.plan, metadata.block_tables, shape.budget // shape.pooled
    requests, padded_best = plan.requests[tokens], triton.next_power_of_2(best)
    width = max(4 * padded_best, 32)
    warps = min(max(width // 256, 1), 32)
    bitmap_words = triton.cdiv(scores.shape[1], 32 * ROW_UNIT.value) * ROW_UNIT.value
    scratch = requests.new_empty(len(requests), width + padded_best + bitmap_words)
    _pick_best[(len(requests),)](
        scores, scratch, plan.picks[tokens], tables, requests, metadata.positions[tokens], scores.stride(0),
        scratch.stride(0), plan.picks.stride(0), tables.stride(0), best, padded_best, width, 32 * warps, shape.pooled,
        triton.next_power_of_2(shape.pooled), shape.layout.block_size, plan.block_rows, num_warps=warps, num_stages=1,
        **pdl_arguments(scores.device),
    )  # fmt: skip
