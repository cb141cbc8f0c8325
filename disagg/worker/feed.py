"""Telling routers which prefixes the pool holds. Plain Python, with no I/O or clock."""

from collections.abc import Callable

from disagg.engine.sequence import Output
from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.hashing import HASH_BYTES, hints
from disagg.protocol.messages import SILENCE_LIMIT_S, BlockEvents, Message

_GATHER_S = 0.05


class BlockFeed:
    def __init__(self, pool: BlockPool, send: Callable[[bytes, Message], None], host: BlockPool | None = None) -> None:
        """`host` has the host tier's blocks."""
        self._pool, self._host, self._send = pool, host or BlockPool(0), send
        self._changes = pool.changes = self._host.changes = set[bytes]()
        self._heard_at: dict[bytes, float] = {}  # by subscriber
        self._number, self._sent_at = 0, 0.0

    def subscribe(self, router: bytes, now: float) -> None:
        self._flush(now)
        self._heard_at[router] = now
        self._send(router, self._events({*self._pool.hashes, *self._host.hashes}, snapshot=True))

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
        self._flush(now)

    def _flush(self, now: float) -> None:
        self._number, self._sent_at = self._number + 1, now
        events = self._events(self._changes)
        self._changes.clear()
        for router in self._heard_at:
            self._send(router, events)

    def _events(self, hashes: set[bytes], snapshot: bool = False) -> BlockEvents:
        hashes = {key for key in hashes if len(key) <= HASH_BYTES}  # the first cache group's stand for all
        added = hashes & self._pool.hashes
        offloaded = (hashes - added) & self._host.hashes
        return BlockEvents(self._number, hints(added), hints(hashes - added - offloaded), snapshot, hints(offloaded))
