"""The experts' grouped GEMMs, and their weighted sum. Nothing waits for the host, so all of it runs in a graph."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from disagg.distributed.sharding import Shard
from disagg.kernels.activation import SILU, Activation
from disagg.kernels.gpu.attention.softmax import dot
from disagg.kernels.gpu.gemm import gemv
from disagg.kernels.gpu.gemm.activations import TL_FP8_MAX, prepare
from disagg.kernels.gpu.gemm.mainloop import accumulate, groups_per_step, matrix_arguments, variant_of
from disagg.kernels.gpu.gemm.tiles import hopper_tiling, quantized_tiling, size_class
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.moe.sorting import SortedTokens, find_expert, find_rows, number_held
from disagg.kernels.gpu.rows import activated, activation_terms
from disagg.kernels.gpu.tiles import Tiling, expert_tiling, launch_largest
from disagg.kernels.interface import Rows, as_tensor
from disagg.kernels.quantized import Matrix, QuantizedMatrix


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    x: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    sorted_tokens: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute `out[row_id] = x[row_id // OUTPUTS_PER_ROW] @ matrices[its expert].T`, and then any activation."""
    GATED: tl.constexpr = ACTIVATION is not None
    wait_for_earlier_kernels(USE_PDL)
    expert, expert_tiles = find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows, valid = find_rows(expert, expert_tiles, ROWS)
    row_id = tl.load(sorted_tokens + expert * tokens + rows, valid, 0).to(tl.int64)
    columns, depth = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    a = x + (row_id // OUTPUTS_PER_ROW * INPUTS)[:, None] + depth[None, :]
    matrix = matrices + expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS * INPUTS
    b = matrix + (columns % OUTPUTS * INPUTS)[None, :] + depth[:, None]
    acc, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        within = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - start)
        left = tl.load(a + start, valid[:, None] & within[None, :], 0.0)
        acc = dot(left, tl.load(b + start, within[:, None], 0.0), acc)
        if GATED:
            up = dot(left, tl.load(b + OUTPUTS * INPUTS + start, within[:, None], 0.0), up)
    if biases is not None:
        bias = biases + expert * (2 if GATED else 1) * OUTPUTS + columns[None, :] % OUTPUTS
        acc += tl.load(bias)
        if GATED:
            up += tl.load(bias + OUTPUTS)
    if GATED:
        acc, argument, up = activation_terms(acc, up, ACTIVATION)
        acc *= tl.sigmoid(argument) * up
    tl.store(out + row_id[:, None] * OUTPUTS + columns[None, :], acc, valid[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _grouped_quantized_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    sorted_tokens: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALES: tl.constexpr,
    SHARED_ROWS: tl.constexpr,
    FP4_BLOCKS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grouped GEMM for quantised matrices. With an activation, a tile is half gate and half up projection."""
    GATED: tl.constexpr = ACTIVATION is not None
    wait_for_earlier_kernels(USE_PDL)
    expert, expert_tiles = find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows, valid = find_rows(expert, expert_tiles, ROWS)
    row_id = tl.load(sorted_tokens + expert * tokens + rows, valid, 0).to(tl.int64)
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    RESULTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    first, offsets = tl.program_id(0) * RESULTS, tl.arange(0, COLUMNS)
    channels = (first + offsets % RESULTS) % WIDTH + offsets // RESULTS * WIDTH
    before = expert.to(tl.int64) * OUTPUTS
    # Codes in a byte, and also the numbers stored for each scale.
    PER_BYTE: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
    codes += before * (GROUPS * GROUP_SIZE // PER_BYTE)
    scales += before * (SCALES * (2 * FP4_BLOCKS if FP4_BLOCKS else PER_BYTE))
    if FP4_BLOCKS:
        output_scales += before
    acc = accumulate(
        x + row_id // OUTPUTS_PER_ROW * INPUTS, valid, codes, scales, output_scales, channels, 0, GROUPS // STEP,
        INPUTS, OUTPUTS, GROUP_SIZE, SCALES, SHARED_ROWS, FP4_BLOCKS, STEP, STAGES, PTX,
    )  # fmt: skip
    if x_scales is not None:
        acc *= tl.load(x_scales + row_id // OUTPUTS_PER_ROW)[None, :]
    if biases is not None:
        acc += tl.load(biases + before + channels)[:, None]
    if GATED:
        gate, up = acc.reshape(2, RESULTS, ROWS).permute(1, 2, 0).split()
        acc = activated(gate, up, ACTIVATION)
    columns = first + tl.arange(0, RESULTS)[:, None]
    tl.store(out + row_id[None, :] * WIDTH + columns, acc, valid[None, :] & (columns < WIDTH))


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    scales: tl.tensor,
    topk_weights: tl.tensor,
    own_ids: tl.tensor,
    base: tl.tensor,
    base_gate: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros([TILE], tl.float32)
    wait_for_earlier_kernels(USE_PDL)
    if base is not None:
        gain = 1.0 if base_gate is None else tl.sigmoid(tl.load(base_gate + token).to(tl.float32))
        acc += gain * tl.load(base + token * WIDTH + columns, columns < WIDTH)
    for rank in tl.static_range(TOP_K):
        row_id = token * TOP_K + rank
        weight = tl.load(topk_weights + row_id)
        if scales is not None:
            weight *= TL_FP8_MAX * tl.load(scales + row_id)
        if own_ids is None:
            acc += weight * tl.load(results + row_id * WIDTH + columns, columns < WIDTH)
        else:  # nothing was written for another rank's expert, so its row and its scale may be NaN
            is_own = tl.load(own_ids + row_id) >= 0
            result = tl.load(results + row_id * WIDTH + columns, columns < tl.where(is_own, WIDTH, 0), 0.0)
            acc += tl.where(is_own, weight, 0.0) * result
    tl.store(out + token * WIDTH + columns, acc, columns < WIDTH)


def experts(
    x: Rows,
    gate_up: Matrix,
    down: Matrix,
    topk_weights: Tensor,
    topk_ids: Tensor,
    base: Tensor | None = None,
    base_gate: Tensor | None = None,
    activation: Activation = SILU,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    held: Shard | None = None,
    wait_for_base: Callable[[], None] = lambda: None,
) -> Tensor:
    x, (tokens, top_k) = as_tensor(x), topk_ids.shape
    count, width = len(down.codes if isinstance(down, QuantizedMatrix) else down), x.shape[1]
    # While few tokens have an expert in common, grouping them would save little reading.
    is_sparse = triton.next_power_of_2(tokens) * top_k <= max(count // 2, top_k)
    own_ids = number_held(topk_ids, held.local) if held and len(held) < held.total else None
    if is_sparse and own_ids is None and gemv.takes(gate_up) and gemv.takes(down):
        inner = gemv.gemv(x, gate_up, biases[0], activation, topk_ids=topk_ids)
        wait_for_base()
        return gemv.gemv(inner, down, biases[1], topk_ids=topk_ids, combine=(topk_weights, base, base_gate))
    sorted_tokens = SortedTokens(topk_ids if own_ids is None else own_ids, count, held.total if held else count)
    results, scales = grouped_gemms(x, gate_up, down, sorted_tokens, activation, biases)
    out = x.new_empty(tokens, width)
    wait_for_base()
    _weighted_sum[(tokens, triton.cdiv(width, 1024))](
        results, scales, topk_weights, own_ids, base, base_gate, out, width, top_k, 1024, **pdl_arguments(x.device)
    )
    return out


def grouped_gemms(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    sorted_tokens: SortedTokens,
    activation: Activation = SILU,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> tuple[Tensor, Tensor | None]:
    """Run both GEMMs, and return a row for each pair of a token and one of its experts.

    If it also returns scales, each row was computed from inputs scaled to at most 1, and the weighted sum undoes that.
    """
    for matrices, own_biases, own_activation in zip((gate_up, down), biases, (activation, None), strict=True):
        if isinstance(matrices, QuantizedMatrix):
            x, scales = _run_quantized(x, matrices, own_biases, own_activation, sorted_tokens)
        else:
            x, scales = _run_plain(x, matrices, own_biases, own_activation, sorted_tokens), None
    return x, scales


def _run_plain(
    x: Tensor, matrices: Tensor, biases: Tensor | None, activation: Activation | None, sorted_tokens: SortedTokens
) -> Tensor:
    gated = activation is not None
    outputs = matrices.shape[1] // (2 if gated else 1)
    results = x.new_empty(sorted_tokens.total, outputs)

    def launch(tiling: Tiling) -> None:
        columns = tiling.columns if gated else 2 * tiling.columns
        _grouped_gemm[(triton.cdiv(outputs, columns), sorted_tokens.max_tiles(tiling.rows))](
            x, matrices, biases, results, *sorted_tokens.arguments, x.shape[1], outputs, sorted_tokens.total // len(x),
            activation, tiling.rows, columns, tiling.depth, **tiling.launch, **pdl_arguments(x.device),
        )  # fmt: skip

    best = expert_tiling(sorted_tokens.mean_rows, x.element_size())
    launch_largest(launch, best, (x.device, x.dtype, matrices.shape, gated), "depth")
    return results


def _run_quantized(
    x: Tensor,
    matrices: QuantizedMatrix,
    biases: Tensor | None,
    activation: Activation | None,
    sorted_tokens: SortedTokens,
) -> tuple[Tensor, Tensor | None]:
    (rows, scales), gated = prepare(x, matrices, sorted_tokens.topk_ids), activation is not None
    # Half of the experts have more tokens than the mean, and a second tile would read their weights again.
    size = size_class(1.25 * sorted_tokens.mean_rows)
    results = x.new_empty(sorted_tokens.total, matrices.outputs // (2 if gated else 1))
    if for_hopper := hopper_tiling(matrices, x, size, sorted_tokens.experts):
        from disagg.kernels.gpu.gemm.quantized_hopper import hopper_gemm

        now, later = (scales, None) if gated or biases is not None else (None, scales)
        expert_tiles = sorted_tokens.tile_rows(for_hopper.rows)
        return hopper_gemm(rows, now, matrices, results, for_hopper, biases, activation, expert_tiles), later

    def launch(tiling: Tiling) -> None:
        _grouped_quantized_gemm[(triton.cdiv(matrices.outputs, tiling.columns), sorted_tokens.max_tiles(tiling.rows))](
            rows, scales, biases, results, *sorted_tokens.arguments, rows.shape[1], sorted_tokens.total // len(rows),
            activation, **matrix_arguments(matrices), STEP=groups_per_step(matrices, rows.dtype), STAGES=tiling.stages,
            SHARED_ROWS=matrices.shared_rows, ROWS=tiling.rows, COLUMNS=tiling.columns, **tiling.launch,
            **pdl_arguments(x.device),
        )  # fmt: skip

    launch_largest(launch, quantized_tiling(matrices, size, x.dtype), (variant_of(matrices), rows.dtype, gated), "rows")
    return results, None
