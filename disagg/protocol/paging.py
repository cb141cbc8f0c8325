"""Which of a pool's blocks a sequence needs, and which of them hold what."""

from typing import NamedTuple


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class Paging(NamedTuple):
    """A format that packs whole blocks keeps a sequence's first and its unfinished one unpacked, in *pages*.

    A page is a block of the pool like any other, so whatever moves or counts blocks needs to know no more.

        tokens   0         128   256   384       450
        blocks   | a b c d |  e  |  f  |  g         |      g is written once it is full
        tail                           | w x y z    |      and until then its tokens are here
    """

    size: int  # tokens in a block
    tail: int = 0  # the pages that stand for one block; 0 in a format that has none
    mixed: bool = False  # another group has no pages. It uses `d`, `e`, `f` and `g` as plain blocks
    behind: int = 0  # the whole blocks that must follow one before its content is determined
    state: int = 0  # a recurrent state goes with a sequence's blocks, and has as many bytes as this many

    @property
    def lead(self) -> int:
        """How many more blocks the first takes than the others."""
        return max(self.tail - 1, 0)

    def spanning(self, tokens: int) -> int:
        """The blocks that so many tokens need, besides the tail."""
        return self.lead + blocks_for(tokens, self.size)

    def whole(self, tokens: int) -> int:
        """The leading blocks that so many tokens finish."""
        return self.lead + tokens // self.size if tokens >= self.size else 0

    def tokens_in(self, blocks: int) -> int:
        return max(blocks - self.lead, 0) * self.size

    def capacity(self, pool_blocks: int) -> int:
        """The longest sequence."""
        return self.tokens_in(pool_blocks - self.tail)

    def hashed(self, tokens: int) -> int:
        """The leading blocks that so many tokens determine."""
        return self.whole(tokens - self.behind * self.size)

    def count_written(self, tokens: int) -> int:
        if self.mixed and tokens < self.size:
            return self.tail
        unfinished = blocks_for(tokens % self.size, self.size // max(self.tail, 1))
        return self.whole(tokens) + unfinished + (self.mixed and unfinished > 0)

    def written(self, blocks: list[int], tail: list[int], tokens: int) -> list[int]:
        """Those that hold the KV of so many tokens, the whole ones first."""
        in_order = blocks[: self.whole(tokens) + self.mixed] + tail if tail and tokens >= self.size else blocks
        return in_order[: self.count_written(tokens)]
