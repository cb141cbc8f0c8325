"""What `kvarn4`'s kernels and their twins share: a row's bytes, the rotation, and a step's writes.

A tile is 128 tokens of one head's keys or values, rotated. With `c` a channel and `t` a token,

    key[t, c]   = (code * step[c] + offset[c]) * scale[t]
    value[t, c] = (code * step[t] + offset[t]) * scale[c]

A byte has the codes of tokens `t` and `t + 64`. A page uses the codes' bytes for 32 tokens in float16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from disagg.config.kv_formats import KVARN_RESIDUAL_BLOCKS, KVARN_TILE
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Ints, Norm, Rotary, Spans
from disagg.kernels.unpaged import unpaged
from disagg.kernels.upload import InputBuffer

TILE, PAGE = KVARN_TILE, KVARN_TILE // KVARN_RESIDUAL_BLOCKS
# A block table has the tail's pages, then the first block's, then tile 1 and on.
BEFORE_TILES = 2 * KVARN_RESIDUAL_BLOCKS - 1
ROUNDS = 8
FLAT = 1e-4  # of the squared mean, added to a variance, so that a row or column that is constant is not blown up
LEAST_SCALE, MOST_SCALE = 1 / 16, 16.0  # of a column, beside their mean


class Views(NamedTuple):
    codes: Tensor  # uint8 [block, head, part, 64, width]
    pages: Tensor  # [block, head, part, 32, width], on the same bytes
    by_channel: Tensor  # [block, head, (key's step, key's offset, value's scale), width]
    by_token: Tensor  # [block, head, (value's step, value's offset, key's scale), 128]


def views(cache: Tensor, width: int) -> Views:
    codes, by_channel, by_token = cache.split([TILE * width, 6 * width, 6 * TILE], dim=-1)
    return Views(
        codes.unflatten(-1, (2, -1, width)),
        codes.view(torch.float16).unflatten(-1, (2, -1, width)),
        by_channel.view(torch.float16).unflatten(-1, (3, -1)),
        by_token.view(torch.float16).unflatten(-1, (3, -1)),
    )


@cache
def rotations(width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Hadamard's matrix for keys and values, and its inverse. Both are scaled by powers of two, and so are exact."""
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    shrink = 2 ** (width.bit_length() // 2)
    return (matrix / shrink).to(device, dtype), (matrix * shrink / width).to(device, dtype)


def page_slots(tables: Ints, request_indices: Ints, positions: Ints) -> Ints:
    return (
        tables[request_indices, positions % TILE // PAGE + KVARN_RESIDUAL_BLOCKS * (positions < TILE)] * PAGE
        + positions % PAGE
    )


@dataclass(frozen=True, slots=True)
class Plan:
    """A query sees its own tile unpacked, and so the same whatever steps its sequence was cut into."""

    attention: Any
    fresh: Tensor  # [token, head, part, width]: this layer's keys and values of the step, rotated
    spans: Tensor  # [seat, (first position, first token)]
    slots: Tensor  # [token]: in pages, or -1 if the step finishes its tile
    packs: Tensor  # [1 + pack, (seat, tile)]; the first entry has their number


class Writes:
    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        layout, packs = shape.layout, (1 + max_seqs + max_tokens // TILE, 2)
        self._buffer = InputBuffer(device, spans=(max_seqs, 2), slots=(max_tokens,), packs=packs)
        size = max_tokens, len(layout.own_heads), 2, layout.head_dim
        self._fresh = torch.zeros(size, dtype=getattr(torch, layout.dtype), device=device)

    def plan(self, spans: Spans, graph_tokens: int | None, attention: Any) -> Plan:
        host, count, (request_indices, positions) = self._buffer.host, spans.tokens, spans.token_coordinates
        host["slots"][:count], host["slots"][count:graph_tokens] = (
            page_slots(spans.block_tables, request_indices, positions),
            -1,
        )
        host["spans"].T[:, spans.request_indices] = spans.starts, spans.offsets
        (last,) = ((positions % TILE == TILE - 1) & (positions > TILE)).nonzero()
        host["packs"][0] = len(last)
        if len(last):
            host["packs"][1 : 1 + len(last)].T[:] = request_indices[last], positions[last] // TILE
            own_tiles = ((spans.starts + spans.counts) // TILE).repeat(spans.counts)
            host["slots"][:count][(positions >= TILE) & (positions // TILE < own_tiles)] = -1
        self._buffer.flush()
        device, size = self._buffer.device, graph_tokens or count
        return Plan(attention, self._fresh[:size], device["spans"], device["slots"][:size], device["packs"])


def write_rotated(
    write_kv: Callable[..., Tensor],
    qkv: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    rotary: Rotary | None = None,
    qk_norms: tuple[Norm, Norm] | None = None,
) -> Tensor:
    """They go to the cache only in `attend`, since a step may still need the pages that it will overwrite."""
    entries, plain = unpaged(qkv, metadata)
    q, width = write_kv(qkv, entries, plain, rotary, qk_norms), qkv.shape[-1]
    forward, back = rotations(width, qkv.dtype, qkv.device)
    torch.mm(entries.view(-1, width), forward, out=metadata.plan.fresh.view(-1, width))
    return q @ back
