"""Prompts as paths through a tree of shared text, which is all that a trace says of their content.

A *segment* is a numbered stretch of tokens. A path lists the segments of a prompt, each with the position at which
the prompt leaves it. Two prompts have the same tokens for as long as they are in the same segment.

    ((-1, 15000), (7, 90000))              |-- shared tools --|------------ conversation 7 ------------|
    ((-1, 15000), (7, 60000), (8, 61000))  |-- shared tools --|---- conversation 7 ----|-- an edit --|
"""

from collections.abc import Sequence

Path = tuple[tuple[int, int], ...]


def cut(path: Path, tokens: int) -> Path:
    """The path of a prompt's first tokens."""
    index = next((index for index, (_, end) in enumerate(path) if end >= tokens), len(path) - 1)
    return (*path[:index], (path[index][0], min(tokens, path[index][1]))) if tokens else ()


def paths_of(prompts: Sequence[tuple[int, Sequence[int]]], block_size: int) -> list[Path]:
    """The paths of prompts that are each given as a length and an id for every block.

    The last prompts are taken first, so that a conversation's main line is one segment, and what it abandons branches
    off from that.
    """
    paths, owners = list[Path](), dict[tuple[int, int], int]()  # by a block's parent and id: its number
    segment_of: list[int] = []  # by a block's number
    for own, (tokens, ids) in reversed(list(enumerate(prompts))):
        ends, block = dict[int, int](), -1
        for index, block_id in enumerate(ids):
            if (block := owners.setdefault((block, block_id), len(owners))) == len(segment_of):
                segment_of.append(own)
            ends[segment_of[block]] = min((index + 1) * block_size, tokens)
        paths.append(tuple((ends if len(ids) * block_size >= tokens else ends | {own: tokens}).items()))
    return paths[::-1]


class UnboundedCache:
    """A cache that never forgets, and that can resume at any token. What it leaves to compute is the *ideal*."""

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}

    def compute(self, path: Path) -> int:
        """Take in a prompt, and return how many of its tokens had to be computed. The last one always has to be."""
        new = start = 0
        for segment, end in path:
            if (known := self._ends.get(segment, start)) < end:
                new, self._ends[segment] = new + end - known, end
            start = end
        return max(new, 1)
