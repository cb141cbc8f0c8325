"""The one definition of a KV block."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec

from disagg.config.errors import DisaggError
from disagg.config.kv_formats import (
    KVARN_HEAD_DIMS,
    KVARN_LATENT_DIMS,
    KVARN_LATENT_GROUP,
    KVARN_RESIDUAL_BLOCKS,
    Format,
)

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

Kind = Literal["gqa", "mla", "index", "state"]
Owner = Literal["target", "drafter"]


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def held_tokens(tokens: float, windows: Sequence[int], block_size: int) -> float:
    """The most of a pool's tokens that one sequence needs. `windows` has each cache group's, and 0 for full attention.

    A windowed group may hold two windows at once: that of a prefix hit, and the one that the sequence is admitted with.
    """
    if not any(windows):
        return tokens
    most = [2 * (blocks_for(window, block_size) + 3) * block_size if window else tokens for window in windows]
    return sum(min(own, tokens) for own in most) / len(most)


class KVLayout(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a group of layers stores its KV. A block is `[layer, head, part, token, head_dim]`, contiguous.

    GQA has two parts, key and value. MLA has one head and one part: the latent, then the rotary key.
    An indexer has one head and one part, its key.
    In a quantised format, what follows the head is bytes, which that format's kernels lay out.
    A recurrent state has no tokens. One of its blocks is one sequence's whole state, and its rows are bytes too.
    """

    kind: Kind
    layers: int
    heads: int  # on all shards together
    head_dim: int = msgspec.field(name="width")  # encoded names are hashed into store keys, so they never change
    # MLA only: how much of `head_dim` is the rotary key.
    rope_head_dim: int = msgspec.field(default=0, name="rotary_width")
    history_width: int = 0  # a state only: a row's values in `dtype`, after `head_dim` in float32
    dtype: str  # what the model computes in, and what plain KV is stored in
    format: Format = "plain"
    block_size: int
    shard: tuple[int, int] = (0, 1)  # rank, ranks
    owner: Owner = "target"
    reads_next_token: bool = False  # its KV at a position depends on the token after it
    # A row has room for so many heads of `head_dim`. If that is several, its bytes are for the model to lay out.
    row_heads: int = 1
    # So many neighbouring ranks with the same heads take a sequence's blocks in turn. A block on each is a *stripe*.
    context_ranks: int = 1

    @property
    def unsharded(self) -> "KVLayout":
        """What is the same for workers of all shapes."""
        return msgspec.structs.replace(self, shard=(0, 1), context_ranks=1)

    @property
    def ranks_per_head(self) -> int:
        return max(self.shard[1] // self.heads, 1)

    @property
    def context_rank(self) -> int:
        return self.shard[0] % self.context_ranks

    @property
    def stripe_tokens(self) -> int:
        """The tokens that one entry of a block table stands for."""
        return self.block_size * self.context_ranks

    @property
    def own_heads(self) -> range:
        """The heads of this shard. With more ranks than heads, neighbouring ranks hold the same one."""
        rank, ranks = self.shard
        first = self.heads * rank // ranks
        return range(first, first + max(self.heads // ranks, 1))

    @property
    def is_companion(self) -> bool:
        """Whether its blocks are kept under the numbers of the target's attention blocks."""
        return self.owner == "drafter" or self.kind == "index"

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        return self.layers, len(self.own_heads), 2 if self.kind == "gqa" else 1, self.block_size, self.head_dim

    @property
    def row_bytes(self) -> int:
        """A *row* is one head of one layer of a block: the unit that moves between pools."""
        return self.row_heads * self._head_bytes

    @property
    def _head_bytes(self) -> int:
        values = math.prod(self.block_shape[2:])
        if self.kind == "state":
            return -(-(4 * self.head_dim + self.history_width * ELEMENT_BYTES[self.dtype]) // 16) * 16
        if self.format == "fp8":
            return -(-(values + 4 * self.block_size) // 16) * 16
        if self.format == "kvarn4" and self.kind == "mla":
            by_token = self.latent_dim // 2 + 2 * self.rope_head_dim + 2 * -(-self.latent_dim // KVARN_LATENT_GROUP)
            return by_token * self.block_size + 4 * self.latent_dim
        if self.format == "kvarn4":
            return values // 2 + 6 * (self.head_dim + self.block_size)
        return values * ELEMENT_BYTES[self.dtype]

    @property
    def is_bytes(self) -> bool:
        return self.format != "plain" or self.kind == "state" or self.row_heads > 1

    @property
    def block_rows(self) -> int:
        return self.layers * len(self.own_heads)

    @property
    def block_bytes(self) -> int:
        return self.block_rows * self.row_bytes

    @property
    def unsharded_block_bytes(self) -> int:
        return self.layers * self.heads * self.row_bytes

    @property
    def latent_dim(self) -> int:
        return self.head_dim - self.rope_head_dim

    @property
    def halves(self) -> tuple[int, int]:
        """The widths of what a token has in a row: key and value, or latent and rotary key."""
        return (self.head_dim, self.head_dim) if self.kind == "gqa" else (self.latent_dim, self.rope_head_dim)

    @property
    def extra_blocks(self) -> int:
        """The blocks that a sequence needs besides one for each `block_size` tokens, to keep some unquantised."""
        return 2 * KVARN_RESIDUAL_BLOCKS - 1 if self.format == "kvarn4" else 0

    def table_length(self, tokens: int) -> int:
        """The entries in the block table of a sequence of this length. A state has one to read and one to write."""
        return 2 if self.kind == "state" else self.extra_blocks + blocks_for(tokens, self.stripe_tokens)

    def check(self) -> None:
        if self.format == "kvarn4" and self.kind in ("gqa", "mla"):
            name, usable = ("heads", KVARN_HEAD_DIMS) if self.kind == "gqa" else ("latents", KVARN_LATENT_DIMS)
            if self.latent_dim not in usable:
                raise DisaggError(
                    f"--kv-cache-dtype kvarn4 takes {name} of width {', '.join(map(str, usable))}, "
                    f"not {self.latent_dim}: give fp8 or auto"
                )
