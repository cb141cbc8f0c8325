"""Norms and rotates an indexer's queries, and pools, norms, rotates and caches its keys, in one kernel.

Each channel is loaded together with its *partner*, the other member of its rotated pair.
"""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.interface import AttentionMetadata, IndexRule
from disagg.kernels.reference import fp8
from disagg.kernels.reference.indexer import views

FP8_MAX, MIN_SCALE = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.MIN_SCALE)

_HEADS_PER_PROGRAM = 8


@triton.jit
def _load(rows: tl.tensor, channels: tl.tuple, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(rows + channels[0], valid, 0.0).to(tl.float32), tl.load(rows + channels[1], valid, 0.0).to(
        tl.float32
    )


@triton.jit
def _norm(
    x: tl.tuple, gain: tl.tensor, bias: tl.tensor, eps: float, channels: tl.tuple, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    own, partner = x
    valid = channels[0] < DIM
    if bias is not None:
        mean = tl.sum(own, 1, keep_dims=True) / DIM
        own, partner = tl.where(valid, own - mean, 0.0), partner - mean
    inverse_rms, gains = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + eps), _load(gain, channels, valid)
    own, partner = own * inverse_rms * gains[0], partner * inverse_rms * gains[1]
    if bias is not None:
        biases = _load(bias, channels, valid)
        own, partner = own + biases[0], partner + biases[1]
    return own, partner


@triton.jit
def _rotate(
    x: tl.tuple, angles: tl.tensor, channels: tl.tuple, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    own, partner = channels
    pair, is_rotated = own // 2 if INTERLEAVED else own % HALF, own < 2 * HALF
    cos, sin = tl.load(angles + pair, is_rotated, 1.0), tl.load(angles + HALF + pair, is_rotated, 0.0)
    return x[0] * cos + x[1] * tl.where(own < partner, -sin, sin)


@triton.jit
def _fp8_bytes(x: tl.tensor) -> tl.tensor:
    """Round to e4m3 with integers, so that it also works on a GPU that has no such type.

    Once the exponent's bias is that of e4m3, the code is in bits 20 to 26. A tie goes to the even code.
    """
    bits = (tl.abs(x) * 2.0**-120).to(tl.int32, bitcast=True)
    return (bits + 0x7FFFF + (bits >> 20 & 1) >> 20 | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit(do_not_specialize=["table_stride"])
def _write_index(
    q: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    requests: tl.tensor,
    tables: tl.tensor,
    angles: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    k_bias: tl.tensor,
    eps: float,
    q_stride: int,
    k_stride: int,
    block_stride: int,
    table_stride: int,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    POOLED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A token's last program writes its key, and the others prepare its queries."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM)[None, :]
    partners = columns ^ 1 if INTERLEAVED else (columns + HALF) % (2 * HALF)
    channels, valid = (columns, tl.where(columns < 2 * HALF, partners, columns)), columns < DIM
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    wait_for_earlier_kernels(USE_PDL)
    if tl.program_id(1) < tl.num_programs(1) - 1:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
        queries = _load(q + token * q_stride + head * DIM, channels, valid & (head < ALL_HEADS))
        if q_gain is not None:
            queries = _norm(queries, q_gain, None, eps, channels, DIM)
        rotated = _rotate(queries, angles + position * 2 * HALF, channels, HALF, INTERLEAVED)
        tl.store(out + (token * ALL_HEADS + head) * DIM + columns, rotated, valid & (head < ALL_HEADS))
    elif slot >= 0:
        key, partner = _load(k + token * k_stride, channels, valid)
        if position % POOLED == POOLED - 1:
            for back in tl.static_range(1, POOLED):
                # Another program may be writing this step's keys, so those are read from where it reads them.
                request = tl.load(requests + token)
                if tl.load(requests + token - back, token >= back, -1) == request:
                    source = k + (token - back) * k_stride
                else:
                    block = tl.load(tables + request * table_stride + (position - back) // BLOCK_SIZE).to(tl.int64)
                    source = cache + block * block_stride + (position - back) % BLOCK_SIZE * DIM
                earlier = _load(source, channels, valid)
                key, partner = key + earlier[0], partner + earlier[1]
            normed = _norm((key / POOLED, partner / POOLED), k_gain, k_bias, eps, channels, DIM)
            key = _rotate(normed, angles + (position - (POOLED - 1)) * 2 * HALF, channels, HALF, INTERLEAVED)
        if scales is not None:
            scale = tl.maximum(tl.max(tl.abs(key)) / FP8_MAX, MIN_SCALE)
            key = _fp8_bytes(tl.clamp(key / scale, -FP8_MAX, FP8_MAX))
            tl.store(scales + slot // BLOCK_SIZE * (block_stride // 4) + slot % BLOCK_SIZE, scale)
        tl.store(cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * DIM + columns, key, valid)


def write_index(q: Tensor, k: Tensor, cache: Tensor, metadata: AttentionMetadata, rule: IndexRule) -> Tensor:
    (tokens, heads, head_dim), out, tables = q.shape, q.new_empty(q.shape), metadata.block_tables
    pooled, (angles, interleaved) = rule.shape.pooled, rule.rotary
    requests = metadata.plan.requests if pooled > 1 else None
    _write_index[(tokens, triton.cdiv(heads, _HEADS_PER_PROGRAM) + 1)](
        q, k, out, *views(cache, rule.shape), metadata.positions, metadata.slot_mapping, requests,
        tables, angles, rule.query_norm.weight if rule.query_norm else None, rule.key_norm.weight, rule.key_bias,
        rule.key_norm.eps, q.stride(0), k.stride(0), cache.stride(0), tables.stride(0), heads, _HEADS_PER_PROGRAM,
        head_dim, triton.next_power_of_2(head_dim), angles.shape[1] // 2, interleaved, pooled,
        rule.shape.layout.block_size, **pdl_arguments(q.device),
    )  # fmt: skip
    return out
