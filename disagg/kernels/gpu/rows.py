"""Norms, activations and copies, which all work row by row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.activation import SILU, Activation
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.interface import Norm


@triton.jit
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    new_residual: tl.tensor,
    x_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    in_bounds = columns < WIDTH
    gain = tl.load(weight + columns, in_bounds).to(tl.float32)
    wait_for_earlier_kernels(USE_PDL)
    value = tl.load(x + row * x_stride + columns, in_bounds, 0.0)
    if residual is not None:
        value += tl.load(residual + row * WIDTH + columns, in_bounds, 0.0)
        tl.store(new_residual + row * WIDTH + columns, value, in_bounds)
    upcast = value.to(tl.float32)
    tl.store(out + row * WIDTH + columns, upcast * tl.rsqrt(tl.sum(upcast * upcast) / WIDTH + eps) * gain, in_bounds)


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    new_residual = x if residual is None else torch.empty_like(out)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 512, 1), 16)
    _rms_norm[(tokens,)](
        x, residual, norm.weight, out, new_residual, x.stride(0), norm.eps, width, padded, num_warps=warps,
        **pdl_arguments(x.device),
    )  # fmt: skip
    return out, new_residual


@triton.jit
def activation_terms(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The three terms of an `Activation`: the gate, the sigmoid's argument and the up projection."""
    if ACTIVATION.limit > 0:
        gate, up = tl.minimum(gate, ACTIVATION.limit), tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
    argument = gate
    if ACTIVATION.slope != 1 or ACTIVATION.cubic != 0:
        argument *= ACTIVATION.slope + ACTIVATION.cubic * gate * gate
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return gate, argument, up


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    gate, argument, up = activation_terms(gate, up, ACTIVATION)
    return gate * tl.sigmoid(argument) * up


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    in_bounds = columns < WIDTH
    wait_for_earlier_kernels(USE_PDL)
    gate = tl.load(x + row * 2 * WIDTH + columns, in_bounds).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, in_bounds).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activated(gate, up, ACTIVATION), in_bounds)


def activate(x: Tensor, activation: Activation = SILU) -> Tensor:
    tokens, width, tile = x.shape[0], x.shape[1] // 2, 2048
    out = x.new_empty(tokens, width)
    _activate[(tokens * triton.cdiv(width, tile),)](x, out, width, tile, activation, **pdl_arguments(x.device))
    return out


@triton.jit
def _copy_rows(
    source: tl.tensor, destination: tl.tensor, pairs: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    pair = pairs + 2 * tl.program_id(0)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(source + tl.load(pair).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(destination + tl.load(pair + 1).to(tl.int64) * WIDTH + columns, values, columns < WIDTH)


def copy_rows(source: Tensor, destination: Tensor, pairs: Tensor) -> None:
    width, tile = source.shape[1], 1024
    _copy_rows[(len(pairs), triton.cdiv(width, tile))](source, destination, pairs, width, tile)
