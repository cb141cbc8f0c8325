"""Telling routers which prefixes the pool and the tiers hold. Plain Python, with no I/O or clock."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from disagg.engine.sequence import Output
from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.hashing import HASH_BYTES, hints, is_state
from disagg.protocol.messages import SILENCE_LIMIT_S, BlockEvents, Message

_GATHER_S = 0.05


class BlockFeed:
    def __init__(
        self,
        pool: BlockPool,
        send: Callable[[bytes, Message], None],
        host: BlockPool | None = None,
        disk: BlockPool | None = None,
        states: Sequence[BlockPool] = (),
    ) -> None:
        """`states` has a hybrid's recurrent states in the pool, in the host tier and on the disk."""
        self._blocks, self._states, self._send = [pool, host or BlockPool(0), disk or BlockPool(0)], states, send
        self._changes: set[bytes] = set()
        for level in (*self._blocks, *states):
            level.changes = self._changes
        self._heard_at: dict[bytes, float] = {}  # by subscriber
        self._strides: dict[bytes, int] = {}
        self._number, self._sent_at = 0, 0.0

    @property
    def subscribers(self) -> list[bytes]:
        return list(self._heard_at)

    @property
    def has_router_that_fetches(self) -> bool:
        return any(self._strides.values())

    def subscribe(self, router: bytes, now: float, stride: int = 0) -> None:
        self._flush(now)
        self._heard_at[router], self._strides[router] = now, stride
        keys = chain.from_iterable(level.hashes for level in (*self._blocks, *self._states))
        self._send(router, self._events(keys, stride, snapshot=True))

    def heard(self, caller: bytes, now: float) -> None:
        if caller in self._heard_at:
            self._heard_at[caller] = now

    def on_step(self, outputs: list[Output], now: float) -> None:
        """Call it before the step's tokens leave: a conversation's next turn may follow the last one at once."""
        if self._changes and (now - self._sent_at > _GATHER_S or any(output.finish_reason for output in outputs)):
            self._flush(now)

    def on_tick(self, now: float) -> None:
        """Send events even if there are none, so that a router can tell that the last ones were lost."""
        self._heard_at = {router: at for router, at in self._heard_at.items() if now - at <= SILENCE_LIMIT_S}
        self._strides = {router: self._strides[router] for router in self._heard_at}
        self._flush(now)

    def _flush(self, now: float) -> None:
        self._number, self._sent_at = self._number + 1, now
        events = {stride: self._events(self._changes, stride) for stride in set(self._strides.values())}
        self._changes.clear()
        for router, stride in self._strides.items():
            self._send(router, events[stride])

    def _events(self, keys: Iterable[bytes], stride: int, snapshot: bool = False) -> BlockEvents:
        blocks, states = set[bytes](), set[bytes]()
        for key in keys:
            if len(key) <= HASH_BYTES:  # the first cache group's stand for all
                if stride < 2 or int.from_bytes(key[:7]) % stride == 0:
                    blocks.add(key)
            elif is_state(key):
                states.add(key)
        if not stride:  # such a router knows of no disk, and takes a hybrid's states for its blocks
            keys, levels = (states, self._states) if self._states else (blocks, self._blocks)
            added, offloaded, removed = _by_level(keys, levels[:2])
            return BlockEvents(self._number, added, removed, snapshot, offloaded)
        added, offloaded, on_disk, removed = _by_level(blocks, self._blocks)
        *kept, lost = _by_level(states, self._states)
        return BlockEvents(self._number, added, removed, snapshot, offloaded, on_disk, list(chain(*kept)), lost)


def _by_level(keys: set[bytes], levels: Sequence[BlockPool]) -> list[list[int]]:
    """The hints of the keys whose nearest copy is in each level, and then of those that are in none."""
    parts = []
    for level in levels:
        parts.append(here := {key for key in keys if key in level.hashes})
        keys = keys - here
    return [hints(part) for part in (*parts, keys)]
