"""How a worker's layers are divided into cache groups, and where each group's blocks are stored."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from disagg.protocol.layout import KVLayout, blocks_for, held_tokens

_MOST_PADDING = 1.1  # the layers that blocks have room for, as a multiple of those that the model has
STATE_SHARE = 0.25  # of a tier's bytes, for recurrent states. A long conversation needs less, and a short one more


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that share a block table and a policy."""

    id: int
    layout: KVLayout  # of one block, which may have room for more layers than the group has
    layers: tuple[int, ...]  # counted through all the groups, starting with the target's attention
    storage: int  # the index of the tensor that holds its blocks
    window: int = 0  # if it is not 0, only the KV of this many latest tokens is kept

    def own_layers(self, layers: range) -> range:
        """The places in this group's blocks of those of its layers that are in the range."""
        return range(bisect_left(self.layers, layers.start), bisect_left(self.layers, layers.stop))


@dataclass(frozen=True)
class CacheLayout:
    """All of a worker's cache groups: the target's attention, then any companions, then any recurrent state.

    The target's groups have blocks of one size, and draw them from one pool. Sizes that users see count *whole
    blocks*, which hold one block's tokens for every layer, and so are as many of the pool's as there are such groups.
    """

    groups: tuple[CacheGroup, ...]

    @classmethod
    def of(cls, target: KVLayout, *others: KVLayout, windows: Sequence[int] = ()) -> "CacheLayout":
        """`windows` has the sliding window of each of the target's attention layers, and 0 for full attention."""
        # A companion uses the target's block numbers, and a quantised tile its sink blocks, so these free no block.
        if not windows or target.extra_blocks or any(layout.is_companion for layout in others):
            windows = [0] * target.layers
        groups, first = _group_by_window(target, windows), target.layers
        for storage, layout in enumerate(others, 1):
            groups.append(CacheGroup(len(groups), layout, tuple(range(first, first := first + layout.layers)), storage))
        return cls(tuple(groups))

    @property
    def target_groups(self) -> list[CacheGroup]:
        return [group for group in self.groups if group.storage == 0]

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(group.window for group in self.target_groups)

    @property
    def storages(self) -> list[KVLayout]:
        return list({group.storage: group.layout for group in self.groups}.values())

    @property
    def num_layers(self) -> int:
        return sum(len(group.layers) for group in self.groups)

    @property
    def block_size(self) -> int:
        return self.groups[0].layout.block_size

    @property
    def context_ranks(self) -> int:
        """If it is more than 1, each of the pool's blocks is a stripe: it stands for one block on each of so many."""
        return self.groups[0].layout.context_ranks

    @property
    def block_bytes(self) -> int:
        """The size of a whole block on one rank."""
        return sum(group.layout.block_bytes for group in self.groups) - self.state_bytes

    @property
    def pool_block_bytes(self) -> int:
        return self.block_bytes // len(self.target_groups)

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state on one rank."""
        return sum(layout.block_bytes for layout in self.storages if layout.kind == "state")

    @property
    def pool_storages(self) -> list[list[int]]:
        """For each pool, the storages that its block numbers refer to."""
        states = [index for index, layout in enumerate(self.storages) if layout.kind == "state"]
        return [own for own in ([index for index in range(len(self.storages)) if index not in states], states) if own]

    @property
    def pool_bytes(self) -> list[int]:
        """The size of a block of each pool, on one rank."""
        return [size for size in (self.pool_block_bytes, self.state_bytes) if size]

    @property
    def unsharded_pool_bytes(self) -> list[int]:
        sizes = [own.unsharded_block_bytes * own.context_ranks for own in self.storages]
        return [sum(sizes[index] for index in own) for own in self.pool_storages]

    @property
    def lookahead(self) -> int:
        """How many whole blocks must follow a block before its content is determined."""
        return 1 if any(group.layout.reads_next_token for group in self.groups) else 0

    def capacity_tokens(self, num_blocks: int) -> int:
        """The tokens that so many whole blocks hold, in all layers."""
        return max(num_blocks - self.groups[0].layout.extra_blocks, 0) * self.groups[0].layout.stripe_tokens

    def longest_sequence(self, num_blocks: int) -> int:
        """The longest sequence that so many whole blocks hold. With windows, that is more than `capacity_tokens`."""
        lengths, capacity = range(0, 2**31, self.block_size), float(self.capacity_tokens(num_blocks))
        return lengths[bisect_right(lengths, capacity, key=lambda n: held_tokens(n, self.windows, self.block_size)) - 1]

    def tier_sizes(self, size: int, overhead: int = 0) -> list[int]:
        """The blocks of each pool that a tier of so many bytes holds, if each takes `overhead` bytes more."""
        states, state_bytes, groups = 0, self.state_bytes + overhead, len(self.target_groups)
        if self.state_bytes:
            states = min(max(int(size * STATE_SHARE) // state_bytes, 2), size // 2 // state_bytes)
        blocks = (size - states * state_bytes) // (self.pool_block_bytes + overhead) // groups * groups
        return [blocks, states][: len(self.pool_bytes)]

    def tier_tokens(self, blocks: int) -> int:
        """The tokens that so many blocks of the first pool hold."""
        return blocks // len(self.target_groups) * self.groups[0].layout.stripe_tokens

    def storage_sizes(self, num_blocks: int, num_states: int) -> list[int]:
        """The number of blocks in each storage."""
        pool_blocks = num_blocks * len(self.target_groups)
        return [num_states if layout.kind == "state" else pool_blocks for layout in self.storages]


def _group_by_window(layout: KVLayout, windows: Sequence[int]) -> list[CacheGroup]:
    """Divide the layers into groups of equal size, each with one window. Those with full attention come first.

    Nine full and 27 windowed layers make four groups of nine. Where the numbers do not divide, a group is padded.
    """
    kinds = {window: [i for i, own in enumerate(windows) if own == window] for window in sorted(set(windows))}

    def padded(size: int) -> int:
        return sum(blocks_for(len(layers), size) * size for layers in kinds.values())

    smallest = min(map(len, kinds.values()))
    size = max(size for size in range(1, smallest + 1) if padded(size) <= _MOST_PADDING * len(windows))
    parts = [(window, own[i : i + size]) for window, own in kinds.items() for i in range(0, len(own), size)]
    layout = replace(layout, layers=size)
    return [CacheGroup(index, layout, tuple(own), 0, window) for index, (window, own) in enumerate(parts)]
