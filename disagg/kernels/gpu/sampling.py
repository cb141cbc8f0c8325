"""The sampler: a few passes over each row, with no sort and no word to the host."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import noise
from disagg.kernels.interface import SamplingTensors
from disagg.protocol import sampling

_FIRST, _SECOND = (tl.constexpr(multiplier) for multiplier in noise.MULTIPLIERS)
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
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
def _peak(row: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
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
    """The k-th largest logit, or `low` if that is more. Each pass moves a bound onto a logit, so ties end it too."""
    stride = 4.0
    while low < high:
        # The answer is usually just under the peak, so reach down from there before halving.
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
    peak: tl.tensor,
    sharpness: tl.tensor,
    key0: tl.tensor,
    key1: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The Gumbel-max winner among logits of at least `floor`, and their mass."""
    best, best_ids = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    mass = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = _load(row, ids, VOCAB)
        score = tl.where(x >= floor, (x - peak) * sharpness, -_INFINITY)
        mass += tl.exp(score)
        score += _gumbel(ids, key0, key1)
        best, best_ids = tl.maximum(best, score), tl.where(score > best, ids, best_ids)
    return _first_largest(best, best_ids)[1], tl.sum(mass)


@triton.jit
def _above(
    row: tl.tensor, logit: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mass of the logits above this one, and the least of them."""
    mass, least = tl.zeros([TILE], tl.float32), tl.full([TILE], _INFINITY, tl.float32)
    for start in range(0, VOCAB, TILE):
        x = _load(row, start + tl.arange(0, TILE), VOCAB)
        mass += tl.where(x > logit, tl.exp((x - peak) * sharpness), 0.0)
        least = tl.where(x > logit, tl.minimum(least, x), least)
    return tl.sum(mass), tl.min(least)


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
    peak, token = _peak(row, VOCAB, TILE)
    if tl.abs(peak) == _INFINITY:
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        top_k, top_p, sharpness = tl.load(top_ks + index), tl.load(top_ps + index), 1 / temperature
        key0 = tl.load(keys + 2 * index).to(tl.uint32, bitcast=True)
        key1 = tl.load(keys + 2 * index + 1).to(tl.uint32, bitcast=True)
        floor = peak + temperature * tl.log(tl.load(min_ps + index))
        if top_k > 0:
            floor = _top_k_floor(row, floor, peak, top_k, VOCAB, TILE)
        token, mass = _draw(row, floor, peak, sharpness, key0, key1, VOCAB, TILE)
        # A winner outside the nucleus rules out every logit up to its own. Drawing again among the rest, with the
        # same noise, ends at the nucleus's own winner without ever finding its edge.
        doubtful = top_p < 1
        while doubtful:
            higher, floor = _above(row, tl.load(row + token).to(tl.float32), peak, sharpness, VOCAB, TILE)
            doubtful = (higher >= top_p * mass) & (higher > 0)
            if doubtful:
                token = _draw(row, floor, peak, sharpness, key0, key1, VOCAB, TILE)[0]
    tl.store(out + index, token)


def sample(logits: Tensor, knobs: SamplingTensors, out: Tensor) -> None:
    rows, vocab = logits.shape
    tile = min(8192, triton.next_power_of_2(vocab))
    _sample[(rows,)](logits, *knobs, out, vocab, tile, num_warps=max(4, tile // 256))
