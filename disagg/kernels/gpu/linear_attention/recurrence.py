"""The gated delta rule: a token at a time for streams, and for prompts a tile at a time, on the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import recurrence
from disagg.kernels.gpu.attention.softmax import product
from disagg.kernels.gpu.linear_attention.convolve import MOST_LANES, convolve, read_span
from disagg.kernels.gpu.tiles import padded
from disagg.kernels.recurrence import DeltaRule, RecurrentSpans

TILE, LEVELS = tl.constexpr(recurrence.TILE), tl.constexpr(recurrence.TILE.bit_length() - 1)

_COLUMNS = 32  # of a state, that one program holds


@triton.jit
def _gates(
    gates: tl.tensor, rates: tl.tensor, biases: tl.tensor, real: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Beta and g of this program's head, which are 0 where there is no token."""
    head = tl.program_id(1)
    b = tl.load(gates + head, real, 0.0).to(tl.float32)
    a = tl.load(gates + SIZES[0] * SIZES[1] + head, real, 0.0).to(tl.float32) + tl.load(biases + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    return tl.where(real, tl.sigmoid(b), 0.0), tl.where(real, tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _query_and_key(
    x: tl.tensor, rows: tl.tensor, channels: tl.tensor, real: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`SIZES` are the key heads, the value heads of each, and the two widths."""
    query = _token(x, rows, SIZES) + tl.program_id(1) // SIZES[1] * SIZES[2] + channels
    inside = real & (channels < SIZES[2])
    return tl.load(query, inside, 0.0), tl.load(query + SIZES[0] * SIZES[2], inside, 0.0)


@triton.jit
def _value(x: tl.tensor, rows: tl.tensor, columns: tl.tensor, real: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    value = _token(x, rows, SIZES) + 2 * SIZES[0] * SIZES[2] + tl.program_id(1) * SIZES[3] + columns
    return tl.load(value, real & (columns < SIZES[3]), 0.0)


@triton.jit
def _token(x: tl.tensor, rows: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return x + rows * (SIZES[0] * (2 * SIZES[2] + SIZES[1] * SIZES[3]))


@triton.jit
def _own_row(tensor: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, SIZES: tl.constexpr) -> tl.tensor:
    """Of `[token, value head, width]`."""
    return tensor + (rows * (SIZES[0] * SIZES[1]) + tl.program_id(1)) * WIDTH


@triton.jit
def _own_state(
    matrices: tl.tensor, head_stride: int, SIZES: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's part of slot 0, where that exists, and its rows and columns."""
    head, channels = tl.program_id(1), tl.arange(0, PADDED)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    rows = matrices + head // SIZES[1] * head_stride + (head % SIZES[1] * SIZES[2] + channels[:, None]) * SIZES[3]
    return rows + columns[None, :], (channels[:, None] < SIZES[2]) & (columns[None, :] < SIZES[3]), channels, columns


@triton.jit
def _step(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    spans: tl.tensor,
    counts: tl.tensor,
    gates_stride: int,
    matrices: tl.tensor,
    out: tl.tensor,
    slot_stride: int,
    head_stride: int,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    own, inside, channels, columns = _own_state(matrices, head_stride, SIZES, PADDED, COLUMNS)
    for span in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        first, count, kept, read, write = read_span(spans, span)
        state = tl.load(own + read * slot_stride, tl.where(inside, read, -1) >= 0, 0.0)
        for place in range(count):
            row = first + place
            q, k = _query_and_key(x, row, channels, True, SIZES)
            beta, g = _gates(gates + row * gates_stride, rates, biases, True, SIZES)
            state *= tl.exp(g)
            u = beta * (_value(x, row, columns, True, SIZES) - tl.sum(state * k[:, None], 0))
            state += k[:, None] * u[None, :]
            tl.store(_own_row(out, row, SIZES[3], SIZES) + columns, tl.sum(state * q[:, None], 0), columns < SIZES[3])
            if place == kept - 1:
                tl.store(own + write * slot_stride, state, inside)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of 1 + `lower`, from its diagonal blocks' as they double. A power series would overflow."""
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        between = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _prepare(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    spans: tl.tensor,
    counts: tl.tensor,
    gates_stride: int,
    tiles: tl.tensor,
    solved: tl.tensor,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """What needs no state, for all tiles at once: how each `u` follows from the tokens, and each output from `u`."""
    PRECISION: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else "tf32"
    places, channels = tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    for tile in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        first, count, _kept, _read, _write = read_span(spans, tl.load(tiles + 2 * tile))
        before = tl.load(tiles + 2 * tile + 1)
        rows, real = first + before + places, before + places < count
        q, k = _query_and_key(x, rows[:, None], channels, real[:, None], SIZES)
        beta, g = _gates(gates + rows * gates_stride, rates, biases, real, SIZES)
        total, age = tl.cumsum(g, 0), places[:, None] - places[None, :]
        decay = tl.where(age >= 0, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
        own = _own_row(solved, rows[:, None], 2 * TILE, SIZES) + places[None, :]
        tl.store(own + TILE, product(q, tl.trans(k)) * decay, real[:, None])
        lower = tl.where(age > 0, product(k, tl.trans(k)) * decay * beta[:, None], 0.0)
        tl.store(own, _invert(lower, PRECISION) * beta[None, :], real[:, None])


@triton.jit
def _scan(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    spans: tl.tensor,
    counts: tl.tensor,
    gates_stride: int,
    matrices: tl.tensor,
    out: tl.tensor,
    slot_stride: int,
    head_stride: int,
    solved: tl.tensor,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carries the state from tile to tile."""
    own, inside, channels, columns = _own_state(matrices, head_stride, SIZES, PADDED, COLUMNS)
    places = tl.arange(0, TILE)
    for span in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        first, count, _kept, read, write = read_span(spans, span)
        state = tl.load(own + read * slot_stride, tl.where(inside, read, -1) >= 0, 0.0)
        for before in range(0, count, TILE):
            rows, real = first + before + places, before + places < count
            q, k = _query_and_key(x, rows[:, None], channels[None, :], real[:, None], SIZES)
            v = _value(x, rows[:, None], columns[None, :], real[:, None], SIZES)
            _beta, g = _gates(gates + rows * gates_stride, rates, biases, real, SIZES)
            total, final, narrow = tl.cumsum(g, 0)[:, None], tl.sum(g), state.to(k.dtype)
            mixing = _own_row(solved, rows[:, None], 2 * TILE, SIZES) + places[None, :]
            u = product(tl.load(mixing, real[:, None], 0.0), (v - tl.exp(total) * product(k, narrow)).to(k.dtype))
            y = product(tl.load(mixing + TILE, real[:, None], 0.0), u.to(k.dtype), tl.exp(total) * product(q, narrow))
            target = _own_row(out, rows[:, None], SIZES[3], SIZES) + columns[None, :]
            tl.store(target, y, real[:, None] & (columns[None, :] < SIZES[3]))
            state = product(tl.trans(k), (u * tl.exp(final - total)).to(k.dtype), state * tl.exp(final))
        tl.store(own + write * slot_stride, state, inside)


def recur(x: Tensor, gates: Tensor, rule: DeltaRule, cache: Tensor, work: RecurrentSpans, out: Tensor) -> None:
    shape, (matrices, history) = rule.shape, rule.shape.views(cache)
    x, heads = convolve(x, rule, history, work), shape.heads * shape.group
    inputs = x, gates, rule.rates, rule.biases, work.spans, work.counts, gates.stride(0)
    sizes = (shape.heads, shape.group, shape.key_width, shape.value_width), padded(shape.key_width)
    state = matrices, out, *matrices.stride()[:2]
    grid = min(work.about[0], MOST_LANES // 4), heads, triton.cdiv(shape.value_width, _COLUMNS)
    if work.tile < recurrence.TILE:
        _step[grid](*inputs, *state, *sizes, _COLUMNS, num_stages=1)
    else:
        solved = x.new_empty(len(x), heads, 2 * recurrence.TILE)
        _prepare[(min(work.about[1], MOST_LANES), heads)](*inputs, work.tiles, solved, *sizes, num_stages=1)
        _scan[grid](*inputs, *state, solved, *sizes, _COLUMNS, num_stages=2 if x.itemsize == 2 else 1)
