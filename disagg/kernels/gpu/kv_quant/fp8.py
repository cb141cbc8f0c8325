"""FP8 KV, in the layout of `reference.fp8`. The plain attention kernels dequantise each tile as they load it."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention import gqa, mla, write
from disagg.kernels.gpu.attention.softmax import find_blocks
from disagg.kernels.interface import AttentionMetadata, Norm, Rotary
from disagg.kernels.reference import fp8 as reference
from disagg.kernels.unpaged import unpaged
from disagg.protocol.layout import KVLayout

FP8_MAX, MIN_SCALE, MAX_SCALE = map(tl.constexpr, (reference.FP8_MAX, reference.MIN_SCALE, reference.MAX_SCALE))


@triton.jit
def _scale_pairs(rows: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Point to each token's two scales as one word, since a smaller load cannot be prefetched."""
    ROW_BYTES: tl.constexpr = (BLOCK_SIZE * (WIDTH + 4) + 15) // 16 * 16
    return (rows + (ROW_BYTES - 4 * BLOCK_SIZE)).to(tl.pointer_type(tl.int32)) + tokens


@triton.jit
def _store_half(source: tl.tensor, destination: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED)
    x = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.clamp(tl.max(tl.abs(x)) / FP8_MAX, MIN_SCALE, MAX_SCALE).to(tl.float16)
    codes = tl.clamp(x / scale.to(tl.float32), -FP8_MAX, FP8_MAX, tl.PropagateNan.ALL).to(tl.float8e4nv)
    tl.store(destination + columns, codes.to(tl.uint8, bitcast=True), columns < WIDTH)
    return scale.to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _store(
    entries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    FIRST: tl.constexpr,
    PADDED_FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PADDED_SECOND: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        source = entries + (token * tl.num_programs(1) + head) * (FIRST + SECOND)
        row = cache + slot // BLOCK_SIZE * block_stride + head * head_stride
        destination = row + slot % BLOCK_SIZE * (FIRST + SECOND)
        first = _store_half(source, destination, FIRST, PADDED_FIRST)
        second = _store_half(source + FIRST, destination + FIRST, SECOND, PADDED_SECOND)
        tl.store(_scale_pairs(row, slot % BLOCK_SIZE, FIRST + SECOND, BLOCK_SIZE), first | second << 16)


def store(entries: Tensor, cache: Tensor, metadata: AttentionMetadata) -> None:
    widths = [size for half in metadata.layout.halves for size in (half, triton.next_power_of_2(half))]
    _store[entries.shape[:2]](
        entries, cache, metadata.slot_mapping, *cache.stride()[:2], *widths, metadata.layout.block_size, num_warps=1
    )


def write_kv(
    qkv: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    rotary: Rotary | None = None,
    qk_norms: tuple[Norm, Norm] | None = None,
) -> Tensor:
    entries, plain = unpaged(qkv, metadata)
    q = write.write_kv(qkv, entries, plain, rotary, qk_norms)
    store(entries, cache, metadata)
    return q


def write_latent(
    q_rotary: Tensor, kv: Tensor, cache: Tensor, metadata: AttentionMetadata, rotary: Rotary, norm: Norm
) -> Tensor:
    entries, plain = unpaged(kv, metadata)
    q = write.write_latent(q_rotary, kv, entries, plain, rotary, norm)
    store(entries, cache, metadata)
    return q


@triton.jit
def _load_half(
    entries: tl.tensor,
    scale: tl.tensor,
    valid: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Dequantise to float16 even for a bfloat16 model, since the hardware converts FP8 only to that, two at a time."""
    columns = tl.arange(0, PADDED)[None, :]
    codes = tl.load(entries[:, None] + columns, valid[:, None] & (columns < WIDTH), 0)
    x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    factor = scale.to(tl.int16).to(tl.float16, bitcast=True)[:, None]
    if dtype == tl.float32:
        x, factor = x.to(dtype), factor.to(dtype)
    return x * factor


@triton.jit
def _load_entries(
    rows: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    FIRST: tl.constexpr,
    PADDED_FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PADDED_SECOND: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    entries, valid = rows + keys % BLOCK_SIZE * (FIRST + SECOND), keys < end
    scales = tl.load(_scale_pairs(rows, keys % BLOCK_SIZE, FIRST + SECOND, BLOCK_SIZE), valid, 0)
    first = _load_half(entries, scales, valid, FIRST, PADDED_FIRST, dtype)
    return first, _load_half(entries + FIRST, scales >> 16, valid, SECOND, PADDED_SECOND, dtype)


@triton.jit
def _load_keys(
    cache: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    block_stride: int,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MASKED: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows = cache + find_blocks(table, keys, end, BLOCK_SIZE).to(tl.int64) * block_stride
    return _load_entries(rows, keys, end, WIDTH, PADDED, WIDTH, PADDED, BLOCK_SIZE, dtype)


def _gather(cache: Tensor, blocks: Tensor, layout: KVLayout) -> Tensor:
    return reference.dequantize(*reference.views(cache.index_select(0, blocks), layout), layout)


attend = partial(gqa.attend, load=_load_keys)
attend_latent = partial(mla.attend_latent, load=_load_entries, gather=_gather)
