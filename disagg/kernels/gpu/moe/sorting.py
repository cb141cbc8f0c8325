"""Grouping picks by expert. A *pick* is one token's use of one expert, numbered `token * top_k + rank`."""

import triton
import triton.language as tl
from torch import Tensor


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
def find_expert(
    counts: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """This program's expert, which for a spare one is past the last, and what `find_rows` needs."""
    experts = tl.arange(0, PADDED_EXPERTS)
    all_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(all_counts, ROWS)
    earlier = tl.cumsum(tiles) <= tl.program_id(1)
    return tl.sum(earlier.to(tl.int32)), (experts, all_counts, tiles, earlier)


@triton.jit
def find_rows(expert: tl.tensor, census: tl.tuple, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows in its expert's list, and which of them exist."""
    experts, all_counts, tiles, earlier = census
    rows = (tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    return rows, rows < tl.sum(tl.where(experts == expert, all_counts, 0))


@triton.jit(do_not_specialize=["tokens"])
def _list_tiles(
    listed: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each tile's picks, padded with -1, and its expert."""
    expert, census = find_expert(counts, EXPERTS, PADDED_EXPERTS, ROWS)
    if tl.program_id(1) == 0:
        tl.store(used, tl.sum(census[2]))
    if expert < EXPERTS:
        rows, real = find_rows(expert, census, ROWS)
        tl.store(
            listed + tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.load(picks + expert * tokens + rows, real, -1)
        )
        tl.store(owners + tl.program_id(1), expert)


class Picks:
    """Each expert's list, and the tiles into which the lists are cut."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        (self.tokens, top_k), self.experts, self.total = chosen.shape, experts, chosen.numel()
        self.chosen, self._listed = chosen, dict[int, tuple[Tensor, ...]]()
        self._lists, self._counts = chosen.new_empty(experts, self.tokens), chosen.new_empty(experts)
        _group_picks[(experts,)](
            chosen, self._lists, self._counts, self.tokens, top_k, triton.next_power_of_2(top_k), 1024, num_warps=8
        )

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, int, int]:
        """By which a kernel is given them."""
        return self._lists, self._counts, self.tokens, self.experts, triton.next_power_of_2(self.experts)

    def most_tiles(self, rows: int) -> int:
        return min(self.total, self.total // rows + self.experts)

    def listed(self, rows: int) -> tuple[Tensor, ...]:
        """Each tile's picks, its expert, and how many tiles are used."""
        if rows not in self._listed:
            tiles, new = self.most_tiles(rows), self.chosen.new_empty
            self._listed[rows] = new(tiles, rows), new(tiles), new(1)
            _list_tiles[(1, tiles)](*self._listed[rows], *self.arguments, rows)
        return self._listed[rows]
