"""The gated delta rule. Decodes go token by token, and prefills go tile by tile on the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import recurrence
from disagg.kernels.gpu.attention.softmax import dot
from disagg.kernels.gpu.launching import pdl_arguments, prefetch, wait_for_earlier_kernels
from disagg.kernels.gpu.linear_attention.convolve import MAX_PROGRAMS, convolve, read_span
from disagg.kernels.gpu.tiles import padded
from disagg.kernels.recurrence import DeltaRule, RecurrentSpans

TILE, LEVELS = tl.constexpr(recurrence.TILE), tl.constexpr(recurrence.TILE.bit_length() - 1)

_COLUMNS = 32  # the columns of a state that one program holds


@triton.jit
def _gates(
    gates: tl.tensor, rates: tl.tensor, biases: tl.tensor, valid: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Compute beta and g for this program's head. Both are 0 where there is no token."""
    head = tl.program_id(1)
    b = tl.load(gates + head, valid, 0.0).to(tl.float32)
    a = tl.load(gates + SIZES[0] * SIZES[1] + head, valid, 0.0).to(tl.float32) + tl.load(biases + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    return tl.where(valid, tl.sigmoid(b), 0.0), tl.where(valid, tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _query_and_key(
    x: tl.tensor, rows: tl.tensor, channels: tl.tensor, valid: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load queries and keys. `SIZES` is (key heads, value heads for each, key dim, value dim)."""
    query = _token(x, rows, SIZES) + tl.program_id(1) // SIZES[1] * SIZES[2] + channels
    in_bounds = valid & (channels < SIZES[2])
    return tl.load(query, in_bounds, 0.0), tl.load(query + SIZES[0] * SIZES[2], in_bounds, 0.0)


@triton.jit
def _value(x: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    value = _token(x, rows, SIZES) + 2 * SIZES[0] * SIZES[2] + tl.program_id(1) * SIZES[3] + columns
    return tl.load(value, valid & (columns < SIZES[3]), 0.0)


@triton.jit
def _token(x: tl.tensor, rows: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return x + rows * (SIZES[0] * (2 * SIZES[2] + SIZES[1] * SIZES[3]))


@triton.jit
def _own_row(tensor: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, SIZES: tl.constexpr) -> tl.tensor:
    """Point to this program's head in these rows of a `[token, value head, WIDTH]` tensor."""
    return tensor + (rows * (SIZES[0] * SIZES[1]) + tl.program_id(1)) * WIDTH


@triton.jit
def _own_state(
    matrices: tl.tensor, head_stride: int, SIZES: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to this program's part of state 0, their mask, and that part's rows and columns."""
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
    state_stride: int,
    head_stride: int,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    own, in_bounds, channels, columns = _own_state(matrices, head_stride, SIZES, PADDED, COLUMNS)
    num_spans = tl.load(counts)
    if USE_PDL and tl.program_id(0) < num_spans:
        head, first_read = tl.program_id(1), tl.maximum(read_span(spans, tl.program_id(0)).read, 0)
        rows = head % SIZES[1] * SIZES[2] + tl.minimum(channels, SIZES[2] - 1)
        lines = matrices + head // SIZES[1] * head_stride + rows * SIZES[3] + tl.program_id(2) * COLUMNS
        prefetch(lines + first_read * state_stride, USE_PDL)
    wait_for_earlier_kernels(USE_PDL)
    for span in range(tl.program_id(0), num_spans, tl.num_programs(0)):
        first, count, kept, read, write = read_span(spans, span)
        state = tl.load(own + read * state_stride, tl.where(in_bounds, read, -1) >= 0, 0.0)
        for offset in range(count):
            row = first + offset
            q, k = _query_and_key(x, row, channels, True, SIZES)
            beta, g = _gates(gates + row * gates_stride, rates, biases, True, SIZES)
            state *= tl.exp(g)
            u = beta * (_value(x, row, columns, True, SIZES) - tl.sum(state * k[:, None], 0))
            state += k[:, None] * u[None, :]
            tl.store(_own_row(out, row, SIZES[3], SIZES) + columns, tl.sum(state * q[:, None], 0), columns < SIZES[3])
            if offset == kept - 1:
                tl.store(own + write * state_stride, state, in_bounds)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert `1 + lower`, by doubling the size of its inverted diagonal blocks. A power series would overflow."""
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
    """Solve the part that needs no state, for all tiles at once.

    It stores two matrices for each tile: one gives `u` from the tokens, and one gives the outputs from `u`.
    """
    PRECISION: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else "tf32"
    offsets, channels = tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    for tile in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        first, count, _kept, _read, _write = read_span(spans, tl.load(tiles + 2 * tile))
        before = tl.load(tiles + 2 * tile + 1)
        rows, valid = first + before + offsets, before + offsets < count
        q, k = _query_and_key(x, rows[:, None], channels, valid[:, None], SIZES)
        beta, g = _gates(gates + rows * gates_stride, rates, biases, valid, SIZES)
        g_sum, age = tl.cumsum(g, 0), offsets[:, None] - offsets[None, :]
        decay = tl.where(age >= 0, tl.exp(tl.minimum(g_sum[:, None] - g_sum[None, :], 0.0)), 0.0)
        own = _own_row(solved, rows[:, None], 2 * TILE, SIZES) + offsets[None, :]
        tl.store(own + TILE, dot(q, tl.trans(k)) * decay, valid[:, None])
        lower = tl.where(age > 0, dot(k, tl.trans(k)) * decay * beta[:, None], 0.0)
        tl.store(own, _invert(lower, PRECISION) * beta[None, :], valid[:, None])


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
    state_stride: int,
    head_stride: int,
    solved: tl.tensor,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carry each span's state from tile to tile, and compute the outputs."""
    own, in_bounds, channels, columns = _own_state(matrices, head_stride, SIZES, PADDED, COLUMNS)
    offsets = tl.arange(0, TILE)
    for span in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        first, count, _kept, read, write = read_span(spans, span)
        state = tl.load(own + read * state_stride, tl.where(in_bounds, read, -1) >= 0, 0.0)
        for before in range(0, count, TILE):
            rows, valid = first + before + offsets, before + offsets < count
            q, k = _query_and_key(x, rows[:, None], channels[None, :], valid[:, None], SIZES)
            v = _value(x, rows[:, None], columns[None, :], valid[:, None], SIZES)
            _beta, g = _gates(gates + rows * gates_stride, rates, biases, valid, SIZES)
            g_sum, g_total, rounded_state = tl.cumsum(g, 0)[:, None], tl.sum(g), state.to(k.dtype)
            mixing = _own_row(solved, rows[:, None], 2 * TILE, SIZES) + offsets[None, :]
            u = dot(tl.load(mixing, valid[:, None], 0.0), (v - tl.exp(g_sum) * dot(k, rounded_state)).to(k.dtype))
            y = dot(tl.load(mixing + TILE, valid[:, None], 0.0), u.to(k.dtype), tl.exp(g_sum) * dot(q, rounded_state))
            destination = _own_row(out, rows[:, None], SIZES[3], SIZES) + columns[None, :]
            tl.store(destination, y, valid[:, None] & (columns[None, :] < SIZES[3]))
            state = dot(tl.trans(k), (u * tl.exp(g_total - g_sum)).to(k.dtype), state * tl.exp(g_total))
        tl.store(own + write * state_stride, state, in_bounds)


def recur(x: Tensor, gates: Tensor, rule: DeltaRule, cache: Tensor, batch: RecurrentSpans, out: Tensor) -> None:
    shape, (matrices, history) = rule.shape, rule.shape.views(cache)
    x, heads = convolve(x, rule, history, batch), shape.heads * shape.value_heads_per_key
    inputs = x, gates, rule.rates, rule.biases, batch.spans, batch.counts, gates.stride(0)
    sizes = (shape.heads, shape.value_heads_per_key, shape.key_dim, shape.value_dim), padded(shape.key_dim)
    state = matrices, out, *matrices.stride()[:2]
    grid = min(batch.host_counts[0], MAX_PROGRAMS // 4), heads, triton.cdiv(shape.value_dim, _COLUMNS)
    if batch.tile < recurrence.TILE:
        _step[grid](*inputs, *state, *sizes, _COLUMNS, num_stages=1, **pdl_arguments(x.device))
    else:
        solved = x.new_empty(len(x), heads, 2 * recurrence.TILE)
        _prepare[(min(batch.host_counts[1], MAX_PROGRAMS), heads)](*inputs, batch.tiles, solved, *sizes, num_stages=1)
        _scan[grid](*inputs, *state, solved, *sizes, _COLUMNS, num_stages=2 if x.itemsize == 2 else 1)
