"""The running softmax that every attention kernel shares, in base 2, and the merging of a split context."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels.gpu.attention.plan import DecodeWork, Plan
from disagg.kernels.gpu.hardware import launch_early
from disagg.kernels.gpu.tiles import padded

LOG2_E = math.log2(math.e)
# Stands in for minus infinity as the first maximum, so that a row that has seen no key yet gives 0 and not NaN.
LOWEST = tl.constexpr(-1.0e30)

LEAST_MASS = tl.constexpr(1.0e-30)  # for the same end: all of a segment's keys may lie after a draft


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Triton's default would round float32 operands to 10 bits."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def start_rows(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def absorb(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor, scale: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more tile of keys into each row's running maximum, denominator and weighted sum."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = product(weights.to(values.dtype), values, total * decay[:, None])
    return new_peak, mass * decay + tl.sum(weights, 1), total


@triton.jit
def read_segment(segments: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    entry = segments + index * 5
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def segment_rows(
    run_lengths: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's head, counted on through the tokens after the first, and which rows exist."""
    rows = tl.arange(0, ROWS)
    if QUERIES == 1:
        heads, real = kv_head * GROUP + rows, rows < GROUP
    else:
        heads = rows // GROUP * HEADS + kv_head * GROUP + rows % GROUP
        real = rows < tl.load(run_lengths + token) * GROUP
    return heads, real


@triton.jit
def find_blocks(table: tl.tensor, keys: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(table + keys // BLOCK_SIZE, keys < end, 0)


@triton.jit
def finish_segment(
    result: tl.tensor,
    log_mass: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_weights: tl.tensor,
    token: tl.tensor,
    partial: tl.tensor,
    heads: tl.tensor,
    real_heads: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store `[head, width]`: as the answer if the segment is its whole context, or else for merging."""
    columns = tl.arange(0, result.shape[1])[None, :]
    inside = real_heads[:, None] & (columns < WIDTH)
    if partial < 0:
        tl.store(out + (token * HEADS + heads[:, None]) * WIDTH + columns, result, inside)
    else:
        tl.store(partials + (partial * HEADS + heads[:, None]) * WIDTH + columns, result, inside)
        tl.store(partial_weights + partial * HEADS + heads, log_mass, real_heads)


@triton.jit
def _merge(
    merges: tl.tensor,
    partials: tl.tensor,
    partial_weights: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
    QUERIES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    head, entry = tl.program_id(0), merges + tl.program_id(1) * 3
    token, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if EARLY:
        gdc_wait()  # even with nothing to merge: the next kernel takes this one's end for that of all before it
        gdc_launch_dependents()
    if count == 0:
        return
    columns = tl.arange(0, PADDED)
    peak, mass, total = tl.full([], LOWEST, tl.float32), 0.0, tl.zeros([PADDED], tl.float32)
    for start in range(0, count, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        rows = (first + index * QUERIES) * HEADS + head
        logs = tl.load(partial_weights + rows, index < count, LOWEST)
        values = tl.load(partials + rows[:, None] * WIDTH + columns, (index < count)[:, None] & (columns < WIDTH), 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(values * weights[:, None], 0)
        peak, mass = new_peak, mass * decay + tl.sum(weights)
    tl.store(out + (token * HEADS + head) * WIDTH + columns, total / mass, columns < WIDTH)


def merge(work: DecodeWork, plan: Plan, out: Tensor) -> None:
    _, heads, width = out.shape
    # A large batch has many contexts in a few parts each, and a small one has a few in many.
    warps, each = (1, 1024) if plan.num_decodes >= 16 else (4, 1024) if len(work.lanes) <= 64 else (8, 2048)
    at_once = max(each * warps // padded(width), 1)
    _merge[(heads, len(work.merges))](
        work.merges, plan.partials, plan.partial_weights, out, heads, width, padded(width), at_once, plan.queries,
        num_warps=warps, **launch_early(out.device),
    )  # fmt: skip
