"""A worker's pool, tiers and recurrent states. They are kept by the segment, since blocks would be too many."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import count

from disagg.bench.load.segments import Path, cut
from disagg.kvcache.groups.recurrent import MILESTONE_TOKENS
from disagg.protocol.messages import BlockEvents

_SEGMENT_STRIDE = 2**28  # a hint is made of a segment's number and a block's

FIRST_REPLY = 2**60  # segments from this number on are replies, which no prompt has and no router is told of

State = tuple[int, int]  # a segment, and a position in it


def hints_of(path: Path, block_size: int) -> list[int]:
    hints, start = list[int](), 0
    for segment, end in path:
        hints += range(segment * _SEGMENT_STRIDE + start // block_size, segment * _SEGMENT_STRIDE + end // block_size)
        start = end
    return hints


class Tier:
    """An LRU cache of prefixes, which evicts each from its end. A pinned segment is not evicted."""

    def __init__(self, capacity: int, changed: dict[int, int]) -> None:
        self.capacity, self._changed = capacity, changed
        self.used = self.pinned = 0  # tokens
        self.ends: dict[int, int] = {}  # by segment
        self._starts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pins: dict[int, int] = {}

    def hit(self, path: Path, known: int = 0) -> int:
        """The length of the prompt's cached prefix, given that its first `known` tokens are had anyway."""
        for segment, end in path:
            if end > known:
                if (cached := self.ends.get(segment, 0)) < end:
                    return max(cached, known)
                known = end
        return known

    def pinned_hit(self, path: Path) -> int:
        return self.hit(tuple([step for step in path if step[0] in self._pins]))

    def pinned_once(self, path: Path) -> int:
        """The tokens of a pinned prompt that no other prompt has pinned."""
        own = [segment for segment, _ in path if self._pins[segment] == 1 and segment in self.ends]
        return sum([self.ends[segment] - self._starts[segment] for segment in own])

    def add(self, path: Path) -> int:
        """Cache a prefix as the most recently used, and return how many of its tokens are new."""
        used = self.used
        for index in reversed(range(len(path))):
            (segment, end), start = path[index], path[index - 1][1] if index else 0
            if end > self.ends.get(segment, start):
                self._starts[segment] = start
                self._resize(segment, end)
            if segment not in self._pins:
                self._idle[segment] = None
                self._idle.move_to_end(segment)
        return self.used - used

    def evict_to(self, tokens: int, but: Path = ()) -> None:
        """Evict until no more tokens are left. As a last resort, cut off what a prompt leaves of its own segments."""
        while self.used > tokens and self._idle:
            segment = next(iter(self._idle))
            self._resize(segment, max(self.ends[segment] - (self.used - tokens), self._starts[segment]))
        for segment, end in but if self.used > tokens else ():
            if self._pins[segment] == 1 and self.ends.get(segment, 0) > end:
                self._resize(segment, end)

    def demote(self, path: Path, start: int) -> None:
        """Make the prompt's segments that reach past `start` the first to be evicted."""
        for segment, end in path:
            if end > start and segment in self._idle:
                self._idle.move_to_end(segment, last=False)

    def pin(self, path: Path) -> None:
        for segment, _ in path:
            self._pins[segment] = pins = self._pins.get(segment, 0) + 1
            if pins == 1 and segment in self.ends:
                del self._idle[segment]
                self.pinned += self.ends[segment] - self._starts[segment]

    def unpin(self, path: Path) -> None:
        for segment, _ in reversed(path):
            if pins := self._pins.pop(segment) - 1:
                self._pins[segment] = pins
            elif segment in self.ends:
                self._idle[segment] = None
                self.pinned -= self.ends[segment] - self._starts[segment]

    def _resize(self, segment: int, end: int) -> None:
        start = self._starts[segment]
        if segment < FIRST_REPLY:
            self._changed[segment] = start
        self.used += (growth := end - self.ends.get(segment, start))
        self.pinned += growth if segment in self._pins else 0
        self.ends[segment] = end
        if end == start:
            del self.ends[segment], self._starts[segment], self._idle[segment]


class States:
    """The positions at which a hybrid has saved its recurrent state, in an LRU over all its tiers."""

    def __init__(self, block_size: int) -> None:
        self.changed: set[int] = set()  # hints
        self.hints: Counter[int] = Counter()
        self._saved: OrderedDict[State, State | None] = OrderedDict()  # each with that of the reply which followed
        self._positions: dict[int, set[int]] = {}  # by segment
        self._block_size = block_size

    def on(self, path: Path, most: int) -> Iterator[State]:
        """The states that a prompt passes in its first so many tokens."""
        for segment, end in path:
            yield from [(segment, at) for at in self._positions.get(segment, ()) if at <= end and at <= most]

    def latest(self, path: Path, most: int) -> int:
        return max([position for _, position in self.on(path, most)], default=0)

    def save(self, path: Path, position: int, capacity: int) -> None:
        segment = (path := cut(path, position))[-1][0]
        if (segment, position) not in self._saved:
            self._positions.setdefault(segment, set()).add(position)
            self._note(segment, position, 1)
        self._saved.setdefault((segment, position))
        while len(self._saved) > max(capacity, 0):
            (segment, position), _ = self._saved.popitem(last=False)
            self._positions[segment].remove(position)
            self._note(segment, position, -1)
            if not self._positions[segment]:
                del self._positions[segment]

    def end_turn(self, path: Path, resumed_at: int, reply: State | None) -> None:
        """A turn outdates the last reply's state, and those before the one that it resumed from but for milestones."""
        for state in self.on(path, path[-1][1]):
            if (is_kept := state[1] >= resumed_at or not state[1] % MILESTONE_TOKENS) or state[0] >= 0:
                self._saved.move_to_end(state, last=is_kept)
            if state[1] >= resumed_at and (outdated := self._saved[state]) and outdated in self._saved:
                self._saved.move_to_end(outdated, last=False)
        if (last := max(self.on(path, path[-1][1]), key=lambda state: state[1], default=None)) is not None:
            self._saved[last] = reply

    def give_up(self, path: Path, start: int, end: int) -> list[int]:
        """Make a stretch's states the first to be evicted, and return the positions of its milestones."""
        states = [state for state in self.on(path, end) if state[0] >= 0 and state[1] > start]
        for state in states:
            for each in filter(None, (state, self._saved[state])):
                if each in self._saved:
                    self._saved.move_to_end(each, last=False)
        return [position for _, position in states if not position % MILESTONE_TOKENS]

    def _note(self, segment: int, position: int, change: int) -> None:
        hint = segment * _SEGMENT_STRIDE + position // self._block_size - 1
        self.hints[hint] += change
        if not self.hints[hint]:
            del self.hints[hint]
        self.changed.add(hint)


class Cache:
    """The pool, and below it the host and disk tiers. Each of those gets every block as soon as it is computed.

    A real host tier that is full gives up its copies of what the pool has pinned. Here it grows by as much instead.
    """

    def __init__(self, capacities: dict[str, int], block_size: int, is_hybrid: bool) -> None:
        """`block_size` is that of the hints which routers are sent."""
        pool, host = capacities["pool"], capacities["host"]
        if 0 < host < 2 * pool:  # so small a tier has copies of only the pool's coldest blocks
            capacities = capacities | {"host": host + pool - min(pool // 4, host // 2)}
        self._changed: dict[int, int] = {}  # by segment: its start
        self.tiers = {name: Tier(tokens, self._changed) for name, tokens in capacities.items() if tokens}
        self.pool, *self.below = self.tiers.values()
        self._written_back_to = self.tiers["host"] if host >= 2 * pool else None
        self.states = States(block_size) if is_hybrid else None
        self._reported: dict[int, tuple[int, ...]] = {}  # by segment: the block at which it ends in each tier
        self._block_size, self._numbers = block_size, count()

    @property
    def has_news(self) -> bool:
        return bool(self._changed or (self.states and self.states.changed))

    def matched(self, path: Path, known: int = 0) -> int:
        """How far the prompt's attention KV goes in any tier."""
        for tier in self.tiers.values():
            known = tier.hit(path, known)
        return known

    def usable(self, path: Path, matched: int) -> int:
        return self.states.latest(path, matched) if self.states else matched

    def save_below(self, path: Path) -> None:
        for tier in self.below:
            tier.add(path)
            tier.evict_to(tier.capacity + (self.pool.pinned if tier is self._written_back_to else 0))

    @property
    def dirty_share(self) -> float:
        """The share of the pool's pinned tokens that have no copy in the host tier."""
        host = self._written_back_to
        return min(max(host.used - host.capacity, 0) / max(self.pool.pinned, 1), 1.0) if host else 0.0

    def events(self, snapshot: bool = False) -> BlockEvents:
        """What has changed since the last call."""
        size, names = self._block_size, list(self.tiers)
        lists: dict[str, list[int]] = {"pool": [], "host": [], "disk": [], "": []}
        for segment, start in self._changed.items():
            first, base, ends = start // size, segment * _SEGMENT_STRIDE, list[int]()
            for tier in self.tiers.values():
                ends.append(max(tier.ends.get(segment, start) // size, ends[-1] if ends else first))
            before = self._reported.pop(segment, (first,) * len(ends))
            if ends[-1] > first:
                self._reported[segment] = tuple(ends)
            if before == tuple(ends):
                continue
            # A block is news if it lies in a tier's stretch now and did not before.
            stretches = zip(
                [*names, ""], (first, *ends), (*ends, before[-1]), (first, *before), (*before, 0), strict=True
            )
            for name, low, high, old_low, old_high in stretches:
                if low < high:
                    lists[name] += range(base + low, base + min(high, old_low))
                    lists[name] += range(base + max(low, old_high, old_low), base + high)
        self._changed.clear()
        saved, lost = list[int](), list[int]()
        if states := self.states:
            for hint in states.changed:
                (saved if hint in states.hints else lost).append(hint)
            states.changed.clear()
        number = next(self._numbers)
        return BlockEvents(number, lists["pool"], lists[""], snapshot, lists["host"], lists["disk"], saved, lost)
