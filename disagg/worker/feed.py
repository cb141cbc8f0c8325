"""Telling routers which prefixes the pool holds. Plain Python, with no I/O or clock."""

from collections.abc import Callable

from disagg.engine.sequence import Output
from disagg.kvcache.blocks import BlockPool
from disagg.protocol.hashing import hints
from disagg.protocol.messages import SILENCE_LIMIT_S, BlockEvents, Message

_GATHER_S = 0.05


class BlockFeed:
    def __init__(self, pool: BlockPool, send: Callable[[bytes, Message], None]) -> None:
        self._pool, self._send = pool, send
        self._changes = pool.changes = dict[bytes, bool]()
        self._heard_at: dict[bytes, float] = {}  # by subscriber
        self._number, self._sent_at = 0, 0.0

    def subscribe(self, router: bytes, now: float) -> None:
        self._flush(now)
        self._heard_at[router] = now
        self._send(router, BlockEvents(self._number, hints(self._pool.hashes), [], snapshot=True))

    def heard(self, caller: bytes, now: float) -> None:
        if caller in self._heard_at:
            self._heard_at[caller] = now

    def on_step(self, outputs: list[Output], now: float) -> None:
        """Call it before the step's tokens leave: a conversation's next turn may follow the last one at once."""
        if self._changes and (now - self._sent_at > _GATHER_S or any(output.finish_reason for output in outputs)):
            self._flush(now)

    def on_tick(self, now: float) -> None:
        """Sends even no news, by which a router finds that the last was lost."""
        self._heard_at = {router: at for router, at in self._heard_at.items() if now - at <= SILENCE_LIMIT_S}
        self._flush(now)

    def _flush(self, now: float) -> None:
        self._number, self._sent_at = self._number + 1, now
        added = hints([block_hash for block_hash, held in self._changes.items() if held])
        removed = hints([block_hash for block_hash, held in self._changes.items() if not held])
        self._changes.clear()
        for router in self._heard_at:
            self._send(router, BlockEvents(self._number, added, removed))
