"""What comes before and after the gated delta rule: its convolution, and its gated norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import recurrence
from disagg.kernels.interface import Norm
from disagg.kernels.recurrence import DeltaRule, RecurrentSpans

UNIT_EPS = tl.constexpr(recurrence.UNIT_EPS)
MOST_LANES = 128  # programs along a list of work. Each takes every so-manyth entry, so one graph serves any step

_HEADS_A_PROGRAM = 16


@triton.jit
def read_span(spans: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    span = spans + 5 * index
    first, read, write = tl.load(span).to(tl.int64), tl.load(span + 3).to(tl.int64), tl.load(span + 4).to(tl.int64)
    return first, tl.load(span + 1), tl.load(span + 2), read, write


@triton.jit
def _inputs(
    new: tl.tensor,
    old: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    oldest: tl.tensor,
    stride: int,
    old_stride: int,
) -> tl.tensor:
    """At these places of a span. Those before its first are in the history, which ends at `old`, back to `oldest`."""
    own = tl.load(new + places * stride, wanted & (places >= 0), 0.0)
    return own + tl.load(old + places * old_stride, wanted & (places < 0) & (places >= oldest), 0.0)


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    x_stride: int,
    slot_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLIER: tl.constexpr,
    PADDED_EARLIER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program has one query, key or value. Only a span's first tile reads the history, so that one writes it."""
    ROW: tl.constexpr = 2 * KEY + GROUP * VALUE
    head, part = tl.program_id(1), tl.program_id(2)
    columns, value = tl.arange(0, PADDED)[None, :], (part - 2) * VALUE
    inside = columns < tl.where(part < 2, KEY, VALUE)
    channels = tl.where(part < 2, (part * HEADS + head) * KEY, 2 * HEADS * KEY + head * GROUP * VALUE + value) + columns
    ends = history + head * head_stride + EARLIER * ROW + tl.where(part < 2, part * KEY, 2 * KEY + value) + columns
    for tile in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        first, count, kept, read, write = read_span(spans, tl.load(tiles + 2 * tile))
        before, oldest = tl.load(tiles + 2 * tile + 1), tl.where(read < 0, 0, -EARLIER)
        places = before + tl.arange(0, TILE)[:, None].to(tl.int64)
        new, old, wanted = x + first * x_stride + channels, ends + read * slot_stride, inside & (places < count)
        y = tl.zeros([TILE, PADDED], tl.float32)
        for tap in tl.static_range(EARLIER + 1):
            weight = tl.load(taps + channels * (EARLIER + 1) + tap, inside, 0.0).to(tl.float32)
            y += weight * _inputs(new, old, places + (tap - EARLIER), wanted, oldest, x_stride, ROW)
        y *= tl.sigmoid(y)
        if part < 2:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + UNIT_EPS) * tl.where(part == 0, KEY**-0.5, 1.0)
        tl.store(out + (first + places) * (HEADS * ROW) + channels, y, wanted)
        if before == 0:
            back = tl.arange(0, PADDED_EARLIER)[:, None].to(tl.int64) - EARLIER
            last = _inputs(new, old, kept + back, inside & (back < 0), oldest, x_stride, ROW)
            tl.debug_barrier()
            tl.store(ends + write * slot_stride + back * ROW, last, inside & (back < 0))


def convolve(x: Tensor, rule: DeltaRule, history: Tensor, work: RecurrentSpans) -> Tensor:
    """With queries and keys scaled as the rule takes them.

    In float16 for a bfloat16 model too, since a query's product with a key can nearly cancel.
    """
    shape, earlier = rule.shape, history.shape[2]
    out = x.new_empty(x.shape, dtype=torch.float16 if x.itemsize == 2 else x.dtype)
    padded = triton.next_power_of_2(max(shape.key_width, shape.value_width))
    _convolve[(min(work.about[1], MOST_LANES), shape.heads, 2 + shape.group)](
        x, rule.taps, history, out, work.spans, work.tiles, work.counts, x.stride(0), *history.stride()[:2],
        shape.heads, shape.group, shape.key_width, shape.value_width, padded, earlier, triton.next_power_of_2(earlier),
        work.tile, num_warps=max(work.tile // 8, 1), num_stages=1,
    )  # fmt: skip
    return out


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    eps: float,
    ALL_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    inside, places = (head < ALL_HEADS) & (columns < WIDTH), head * WIDTH + columns
    y = tl.load(x + token * ALL_HEADS * WIDTH + places, inside, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + places, inside, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps) * tl.load(gain + columns, columns < WIDTH)
    tl.store(out + token * ALL_HEADS * WIDTH + places, y * z * tl.sigmoid(z), inside)


def gated_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    tokens, heads, width = x.shape
    out = x.new_empty(tokens, heads * width)
    _gated_norm[(tokens, triton.cdiv(heads, _HEADS_A_PROGRAM))](
        x, gate, norm.weight, out, gate.stride(0), norm.eps, heads, width, triton.next_power_of_2(width),
        _HEADS_A_PROGRAM,
    )  # fmt: skip
    return out
