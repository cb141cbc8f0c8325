"""Choosing experts, and their grouped products. Nothing waits for the host, so all of it runs in a graph.

A *pick* is one token's use of one expert, numbered `token * top_k + rank`.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.activations import prepare
from disagg.kernels.gpu.packed_tiles import large_tiling, packed_tiling, size_class
from disagg.kernels.gpu.softmax import product
from disagg.kernels.gpu.tiles import expert_tiling
from disagg.kernels.gpu.unpack import accumulate, describe, groups_a_step
from disagg.kernels.interface import Routing
from disagg.kernels.packed import Matrix, Packed


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    scale: float,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_MEMBERS)[None, :]
    expert = group[:, None] * MEMBERS + member
    real = (group[:, None] < GROUPS) & (member < MEMBERS)
    x = tl.load(logits + token * GROUPS * MEMBERS + expert, real, 0.0)
    # A graph's padding rows hold anything, and must still pick distinct experts that exist.
    x = tl.where(real, tl.where(tl.abs(x) < float("inf"), x, 0.0), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merit = scores if bias is None else scores + tl.load(bias + expert, real, 0.0)
    merit = tl.where(real, merit, -float("inf"))
    if TOP_GROUPS < GROUPS:
        group_merit, best = tl.max(merit, 1, return_indices=True)
        if GROUP_BEST == 2:
            group_merit += tl.max(tl.where(member == best[:, None], -float("inf"), merit), 1)
        is_open = group < 0
        for _ in tl.static_range(TOP_GROUPS):
            is_open |= group == tl.argmax(tl.where(is_open, -float("inf"), group_merit), 0)
        merit = tl.where(is_open[:, None], merit, -float("inf"))

    ranks = tl.arange(0, PADDED_K)
    picked, picked_scores = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for rank in tl.static_range(TOP_K):
        winner = tl.min(tl.where(real & (merit == tl.max(merit)), expert, GROUPS * MEMBERS - 1))
        won = real & (expert == winner)
        picked = tl.where(ranks == rank, winner, picked)
        picked_scores = tl.where(ranks == rank, tl.sum(tl.where(won, scores, 0.0)), picked_scores)
        merit = tl.where(won, -float("inf"), merit)
    if NORMALIZE:
        picked_scores /= tl.sum(picked_scores) + 1e-20
    tl.store(chosen + token * TOP_K + ranks, picked, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, picked_scores * scale, ranks < TOP_K)


def route(x: Tensor, gate: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    # Rounding the logits to 16 bits would change which experts win.
    wide = x.is_cuda and x.dtype != torch.float32
    logits = torch.mm(x, gate.T, out_dtype=torch.float32) if wide else torch.mm(x.float(), gate.float().T)
    weights = logits.new_empty(len(x), routing.top_k)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    members, pad = len(gate) // routing.groups, triton.next_power_of_2
    _route[(len(x),)](
        logits, bias, weights, chosen, routing.scale, routing.groups, pad(routing.groups), members, pad(members),
        routing.top_k, pad(routing.top_k), routing.top_groups, routing.group_best, routing.sigmoid, routing.normalize,
        num_warps=1,
    )  # fmt: skip
    return weights, chosen


@triton.jit(do_not_specialize=["tokens"])
def _group_picks(
    chosen: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each expert lists its own picks, in order. It has at most one a token."""
    expert, ranks = tl.program_id(0), tl.arange(0, PADDED_K)[None, :]
    count = 0
    for start in range(0, tokens, TILE):
        token = start + tl.arange(0, TILE)[:, None]
        theirs = tl.load(chosen + token * TOP_K + ranks, (token < tokens) & (ranks < TOP_K), -1)
        pick = tl.max(tl.where(theirs == expert, token * TOP_K + ranks, -1), 1)
        mine = (pick >= 0).to(tl.int32)
        tl.store(picks + expert * tokens + count + tl.cumsum(mine) - 1, pick, pick >= 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _find_expert(
    counts: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """This program's expert, which for a spare one is past the last, and what `_find_rows` needs."""
    experts = tl.arange(0, PADDED_EXPERTS)
    all_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(all_counts, ROWS)
    earlier = tl.cumsum(tiles) <= tl.program_id(1)
    return tl.sum(earlier.to(tl.int32)), (experts, all_counts, tiles, earlier)


@triton.jit
def _find_rows(expert: tl.tensor, census: tl.tuple, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows in its expert's list, and which of them exist."""
    experts, all_counts, tiles, earlier = census
    rows = (tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    return rows, rows < tl.sum(tl.where(experts == expert, all_counts, 0))


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PICKS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[pick] = x[pick // PICKS_A_ROW] @ matrices[its expert].T`, through the gated activation if `GATED`."""
    expert, census = _find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows, real = _find_rows(expert, census, ROWS)
    pick = tl.load(picks + expert * tokens + rows, real, 0).to(tl.int64)
    columns, depth = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    a = x + (pick // PICKS_A_ROW * INPUTS)[:, None] + depth[None, :]
    matrix = matrices + expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS * INPUTS
    b = matrix + (columns % OUTPUTS * INPUTS)[None, :] + depth[:, None]
    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        within = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - start)
        left = tl.load(a + start, real[:, None] & within[None, :], 0.0)
        total = product(left, tl.load(b + start, within[:, None], 0.0), total)
        if GATED:
            up = product(left, tl.load(b + OUTPUTS * INPUTS + start, within[:, None], 0.0), up)
    if GATED:
        total *= tl.sigmoid(total) * up
    tl.store(out + pick[:, None] * OUTPUTS + columns[None, :], total, real[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _grouped_packed_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PICKS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALES: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The same with quantised matrices. If `GATED`, a tile's first half is gates, and its second what they gate."""
    expert, census = _find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows, real = _find_rows(expert, census, ROWS)
    pick = tl.load(picks + expert * tokens + rows, real, 0).to(tl.int64)
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    RESULTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    first, lanes = tl.program_id(0) * RESULTS, tl.arange(0, COLUMNS)
    channels = (first + lanes % RESULTS) % WIDTH + lanes // RESULTS * WIDTH
    before = expert.to(tl.int64) * OUTPUTS
    A_BYTE: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1  # codes, and as many entries to a scale
    codes += before * (GROUPS * SIZE // A_BYTE)
    scales += before * (SCALES * A_BYTE)
    total = accumulate(
        x + pick // PICKS_A_ROW * INPUTS, real, codes, scales, channels, 0, GROUPS // STEP,
        INPUTS, OUTPUTS, SIZE, SCALES, STEP, STAGES, PTX,
    )  # fmt: skip
    if x_scales is not None:
        total *= tl.load(x_scales + pick // PICKS_A_ROW)[None, :]
    if GATED:
        gate, up = total.reshape(2, RESULTS, ROWS).permute(1, 2, 0).split()
        total = gate * tl.sigmoid(gate) * up
    columns = first + tl.arange(0, RESULTS)[:, None]
    tl.store(out + pick[None, :] * WIDTH + columns, total, real[None, :] & (columns < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def _list_tiles(
    picks: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each tile's picks, padded with -1, and its expert."""
    expert, census = _find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if tl.program_id(1) == 0:
        tl.store(used, tl.sum(census[2]))
    if expert < EXPERTS:
        rows, real = _find_rows(expert, census, ROWS)
        tl.store(
            listed + tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.load(picks + expert * tokens + rows, real, -1)
        )
        tl.store(owners + tl.program_id(1), expert)


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    weights: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.load(base + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pick = token * TOP_K + rank
        total += tl.load(weights + pick) * tl.load(results + pick * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def experts(x: Tensor, gate_up: Matrix, down: Matrix, weights: Tensor, chosen: Tensor, base: Tensor) -> Tensor:
    (tokens, top_k), width = chosen.shape, x.shape[1]
    count = len(down.codes if isinstance(down, Packed) else down)
    picks, counts = chosen.new_empty(count, tokens), chosen.new_empty(count)
    _group_picks[(count,)](chosen, picks, counts, tokens, top_k, triton.next_power_of_2(top_k), 1024, num_warps=8)
    listed = cache(partial(_tile_lists, picks, counts, chosen.numel()))  # both products mostly take the same
    for matrices, gated in ((gate_up, True), (down, False)):
        if isinstance(matrices, Packed):
            x = _packed_results(x, matrices, gated, chosen, picks, counts, listed)
        else:
            x = _plain_results(x, matrices, gated, chosen, picks, counts)
    out = torch.empty_like(base)
    _weighted_sum[(tokens, triton.cdiv(width, 1024))](x, weights, base, out, width, top_k, 1024)
    return out


def _plain_results(x: Tensor, matrices: Tensor, gated: bool, chosen: Tensor, picks: Tensor, counts: Tensor) -> Tensor:
    (count, tokens), outputs = picks.shape, matrices.shape[1] // (1 + gated)
    tiling = expert_tiling(chosen.numel() / count, x.element_size(), x.device)
    results, columns = x.new_empty(chosen.numel(), outputs), tiling.columns if gated else 2 * tiling.columns
    _grouped_product[(triton.cdiv(outputs, columns), _most_tiles(chosen.numel(), count, tiling.rows))](
        x, matrices, results, picks, counts, tokens, count, triton.next_power_of_2(count), x.shape[1], outputs,
        chosen.numel() // len(x), gated, tiling.rows, columns, tiling.depth, **tiling.launch,
    )  # fmt: skip
    return results


def _tile_lists(picks: Tensor, counts: Tensor, total: int, rows: int) -> tuple[Tensor, ...]:
    (count, tokens), tiles = picks.shape, _most_tiles(total, len(picks), rows)
    lists = picks.new_empty(tiles, rows), picks.new_empty(tiles), picks.new_empty(1)
    _list_tiles[(1, tiles)](picks, counts, *lists, tokens, count, triton.next_power_of_2(count), rows)
    return lists


def _packed_results(
    x: Tensor,
    matrices: Packed,
    gated: bool,
    chosen: Tensor,
    picks: Tensor,
    counts: Tensor,
    listed: Callable[[int], tuple[Tensor, ...]],
) -> Tensor:
    (count, tokens), (rows, scales) = picks.shape, prepare(x, matrices, chosen)
    # Half of the experts have more picks than the mean, and a second tile would read their weights again.
    size = size_class(1.25 * chosen.numel() / count)
    results = x.new_empty(chosen.numel(), matrices.outputs // (1 + gated))
    if large := large_tiling(matrices, x, size, count):
        from disagg.kernels.gpu.packed_hopper import large_product

        return large_product(rows, scales, matrices, results, large, lists=listed(large.rows))
    tiling = packed_tiling(matrices, size, x.dtype, x.device)
    grid = triton.cdiv(matrices.outputs, tiling.columns), _most_tiles(chosen.numel(), count, tiling.rows)
    _grouped_packed_product[grid](
        rows, scales, results, picks, counts, tokens, count, triton.next_power_of_2(count), rows.shape[1],
        chosen.numel() // len(rows), gated, **describe(matrices), STEP=groups_a_step(matrices, rows.dtype),
        STAGES=tiling.stages, ROWS=tiling.rows, COLUMNS=tiling.columns, **tiling.launch,
    )  # fmt: skip
    return results


def _most_tiles(picks: int, experts: int, rows: int) -> int:
    return min(picks, picks // rows + experts)
