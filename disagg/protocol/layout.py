"""The one definition of a KV block."""

import math
from typing import Literal

import msgspec

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class KVLayout(msgspec.Struct, frozen=True, kw_only=True):
    """How a group of layers stores its KV. A block is `[layer, head, part, token, width]`, contiguous.

    GQA has two parts, key and value. MLA has one head and one part: the latent, then the rotary key.
    """

    kind: Literal["gqa", "mla"]
    layers: int
    heads: int  # of all shards
    width: int
    rotary_width: int = 0  # MLA only: how much of `width` is the rotary key
    dtype: str
    block_size: int
    shard: tuple[int, int] = (0, 1)  # rank, ranks

    @property
    def own_heads(self) -> range:
        """This shard's. With more ranks than heads, neighbouring ranks hold the same one."""
        rank, ranks = self.shard
        first = self.heads * rank // ranks
        return range(first, first + max(self.heads // ranks, 1))

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        return self.layers, len(self.own_heads), 2 if self.kind == "gqa" else 1, self.block_size, self.width

    @property
    def row_bytes(self) -> int:
        """A *row* is one head of one layer of a block: the unit that moves between pools."""
        return math.prod(self.block_shape[2:]) * ELEMENT_BYTES[self.dtype]

    @property
    def block_rows(self) -> int:
        return self.layers * len(self.own_heads)

    @property
    def block_bytes(self) -> int:
        return self.block_rows * self.row_bytes

    @property
    def latent_width(self) -> int:
        return self.width - self.rotary_width


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
