"""The sampling kernel. It makes a few passes over each row, with no sort and no synchronisation with the host."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import noise
from disagg.kernels.interface import SamplingTensors
from disagg.protocol import sampling

_MULTIPLIER_0, _MULTIPLIER_1 = (tl.constexpr(multiplier) for multiplier in noise.MULTIPLIERS)
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MULTIPLIER_0
    x = (x ^ (x >> 15)) * _MULTIPLIER_1
    return x ^ (x >> 16)


@triton.jit
def _gumbel(ids: tl.tensor, key0: tl.tensor, key1: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ key0) + key1)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners have tiny u, which 1 - u would round away.
    return -tl.log(tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _load(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < VOCAB, -_INFINITY).to(tl.float32)


@triton.jit
def _first_largest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, 2**31 - 1))


@triton.jit
def _row_max(row: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit and its token. NaN counts as infinity."""
    best, best_ids = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = _load(row, ids, VOCAB)
        x = tl.where(x == x, x, _INFINITY)
        best, best_ids = tl.maximum(best, x), tl.where(x > best, ids, best_ids)
    return _first_largest(best, best_ids)


@triton.jit
def _top_k_floor(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Find the k-th largest logit by bisection, or `low` if that is larger.

    Each pass moves a bound onto a logit, so the search ends even when logits tie.
    """
    stride = 4.0
    while low < high:
        # The answer is usually just under the maximum, so search down from there before halving.
        middle = tl.maximum(0.5 * low + 0.5 * high, high - stride)
        middle = tl.where(middle > low, middle, high)
        stride *= 2
        count = tl.zeros([TILE], tl.int32)
        above, below = tl.full([TILE], _INFINITY, tl.float32), tl.full([TILE], -_INFINITY, tl.float32)
        for start in range(0, VOCAB, TILE):
            x = _load(row, start + tl.arange(0, TILE), VOCAB)
            count += (x >= middle).to(tl.int32)
            above = tl.where(x >= middle, tl.minimum(above, x), above)
            below = tl.where(x >= middle, below, tl.maximum(below, x))
        found = tl.sum(count)
        low = tl.where(found >= k, tl.min(above), low)
        high = tl.where(found < k, tl.max(below), tl.where(found == k, low, high))
    return low


@triton.jit
def _draw(
    row: tl.tensor,
    floor: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    key0: tl.tensor,
    key1: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The Gumbel-max winner among the logits of at least `floor`, and the sum of their exponentials."""
    best, best_ids = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    row_sum = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = _load(row, ids, VOCAB)
        score = tl.where(x >= floor, (x - row_max) * inverse_temperature, -_INFINITY)
        row_sum += tl.exp(score)
        score += _gumbel(ids, key0, key1)
        best, best_ids = tl.maximum(best, score), tl.where(score > best, ids, best_ids)
    return _first_largest(best, best_ids)[1], tl.sum(row_sum)


@triton.jit
def _above(
    row: tl.tensor,
    logit: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the exponentials of the logits above this one, and the smallest of those logits."""
    row_sum, least = tl.zeros([TILE], tl.float32), tl.full([TILE], _INFINITY, tl.float32)
    for start in range(0, VOCAB, TILE):
        x = _load(row, start + tl.arange(0, TILE), VOCAB)
        row_sum += tl.where(x > logit, tl.exp((x - row_max) * inverse_temperature), 0.0)
        least = tl.where(x > logit, tl.minimum(least, x), least)
    return tl.sum(row_sum), tl.min(least)


@triton.jit
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + index)
    row_max, token = _row_max(row, VOCAB, TILE)
    if tl.abs(row_max) == _INFINITY:
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        top_k, top_p, inverse_temperature = tl.load(top_ks + index), tl.load(top_ps + index), 1 / temperature
        key0 = tl.load(keys + 2 * index).to(tl.uint32, bitcast=True)
        key1 = tl.load(keys + 2 * index + 1).to(tl.uint32, bitcast=True)
        floor = row_max + temperature * tl.log(tl.load(min_ps + index))
        if top_k > 0:
            floor = _top_k_floor(row, floor, row_max, top_k, VOCAB, TILE)
        token, row_sum = _draw(row, floor, row_max, inverse_temperature, key0, key1, VOCAB, TILE)
        # A winner outside the nucleus rules out every logit up to its own. Drawing again among the rest, with the
        # same noise, ends at the nucleus's own winner without ever finding its edge.
        may_be_outside = top_p < 1
        while may_be_outside:
            sum_above, floor = _above(
                row, tl.load(row + token).to(tl.float32), row_max, inverse_temperature, VOCAB, TILE
            )
            may_be_outside = (sum_above >= top_p * row_sum) & (sum_above > 0)
            if may_be_outside:
                token = _draw(row, floor, row_max, inverse_temperature, key0, key1, VOCAB, TILE)[0]
    tl.store(out + index, token)


def sample(logits: Tensor, params: SamplingTensors, out: Tensor) -> None:
    rows, vocab = logits.shape
    tile = min(8192, triton.next_power_of_2(vocab))
    _sample[(rows,)](logits, *params, out, vocab, tile, num_warps=max(4, tile // 256))
