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
    heads: int
    width: int
    rotary_width: int = 0  # MLA only: how much of `width` is the rotary key
    dtype: str
    block_size: int
    shard: tuple[int, int] = (0, 1)  # rank, ranks

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        return self.layers, self.heads, 2 if self.kind == "gqa" else 1, self.block_size, self.width

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * ELEMENT_BYTES[self.dtype]

    @property
    def latent_width(self) -> int:
        return self.width - self.rotary_width


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
