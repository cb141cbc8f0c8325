"""The experts' grouped products, and their weighted sum. Nothing waits for the host, so all of it runs in a graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention.softmax import product
from disagg.kernels.gpu.gemm.activations import LARGEST, prepare
from disagg.kernels.gpu.gemm.mainloop import accumulate, describe, groups_a_step, variant_of
from disagg.kernels.gpu.gemm.tiles import large_tiling, packed_tiling, size_class
from disagg.kernels.gpu.moe.sorting import Picks, find_expert, find_rows
from disagg.kernels.gpu.tiles import Tiling, expert_tiling, launch_largest
from disagg.kernels.quantized import Matrix, QuantizedMatrix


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
    expert, census = find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows, real = find_rows(expert, census, ROWS)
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
    expert, census = find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows, real = find_rows(expert, census, ROWS)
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


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    scales: tl.tensor,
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
        weight = tl.load(weights + pick)
        if scales is not None:
            weight *= LARGEST * tl.load(scales + pick)
        total += weight * tl.load(results + pick * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def experts(x: Tensor, gate_up: Matrix, down: Matrix, weights: Tensor, chosen: Tensor, base: Tensor) -> Tensor:
    (tokens, top_k), width = chosen.shape, x.shape[1]
    picks = Picks(chosen, len(down.codes if isinstance(down, QuantizedMatrix) else down))
    results, scales = products(x, gate_up, down, picks)
    out = torch.empty_like(base)
    _weighted_sum[(tokens, triton.cdiv(width, 1024))](results, scales, weights, base, out, width, top_k, 1024)
    return out


def products(x: Tensor, gate_up: Matrix, down: Matrix, picks: Picks) -> tuple[Tensor, Tensor | None]:
    """A row for each pick. If scales come too, a row is that for inputs of at most 1, which the sum makes up for."""
    for matrices, gated in ((gate_up, True), (down, False)):
        if isinstance(matrices, QuantizedMatrix):
            x, scales = _packed_results(x, matrices, gated, picks)
        else:
            x, scales = _plain_results(x, matrices, gated, picks), None
    return x, scales


def _plain_results(x: Tensor, matrices: Tensor, gated: bool, picks: Picks) -> Tensor:
    outputs = matrices.shape[1] // (1 + gated)
    results = x.new_empty(picks.total, outputs)

    def launch(tiling: Tiling) -> None:
        columns = tiling.columns if gated else 2 * tiling.columns
        _grouped_product[(triton.cdiv(outputs, columns), picks.most_tiles(tiling.rows))](
            x, matrices, results, *picks.arguments, x.shape[1], outputs, picks.total // len(x), gated, tiling.rows,
            columns, tiling.depth, **tiling.launch,
        )  # fmt: skip

    best = expert_tiling(picks.total / picks.experts, x.element_size())
    launch_largest(launch, best, (x.device, x.dtype, matrices.shape, gated), "depth")
    return results


def _packed_results(x: Tensor, matrices: QuantizedMatrix, gated: bool, picks: Picks) -> tuple[Tensor, Tensor | None]:
    rows, scales = prepare(x, matrices, picks.chosen)
    # Half of the experts have more picks than the mean, and a second tile would read their weights again.
    size = size_class(1.25 * picks.total / picks.experts)
    results = x.new_empty(picks.total, matrices.outputs // (1 + gated))
    if large := large_tiling(matrices, x, size, picks.experts):
        from disagg.kernels.gpu.gemm.quantized_hopper import large_product

        now, later = (scales, None) if gated else (None, scales)
        return large_product(rows, now, matrices, results, large, lists=picks.listed(large.rows)), later

    def launch(tiling: Tiling) -> None:
        _grouped_packed_product[(triton.cdiv(matrices.outputs, tiling.columns), picks.most_tiles(tiling.rows))](
            rows, scales, results, *picks.arguments, rows.shape[1], picks.total // len(rows), gated,
            **describe(matrices), STEP=groups_a_step(matrices, rows.dtype), STAGES=tiling.stages, ROWS=tiling.rows,
            COLUMNS=tiling.columns, **tiling.launch,
        )  # fmt: skip

    launch_largest(launch, packed_tiling(matrices, size, x.dtype), (variant_of(matrices), rows.dtype, gated), "rows")
    return results, None
