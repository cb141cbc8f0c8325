"""Which prefixes one worker holds, by its block events. It is only ever a hint."""

from bisect import bisect_left
from itertools import compress, count

from disagg.protocol.messages import SILENCE_LIMIT_S, BlockEvents


class Prefixes:
    def __init__(self, ends_only: bool = False) -> None:
        self.ends_only = ends_only  # it tells of a prefix by its last block alone, as a recurrent model's worker does
        self._held: set[int] = set()
        self._shelved: set[int] = set()  # those of them that are in the host tier alone
        self._number: int | None = None  # of the last events, while none has been missed
        self._heard_at = 0.0

    def __contains__(self, hint: int) -> bool:
        return hint in self._held

    def needs_snapshot(self, now: float) -> bool:
        """Also when the events have stopped, as they do once the worker has taken this router for gone."""
        return self._number is None or now - self._heard_at > SILENCE_LIMIT_S

    def apply(self, events: BlockEvents, now: float) -> None:
        """After a gap it goes on with what it has, which is nearly right, until a snapshot comes."""
        self._heard_at = now
        if events.snapshot:
            self._held.clear()
            self._shelved.clear()
        self._number = events.number if events.snapshot or self._number == events.number - 1 else None
        self._held.update(events.added, events.shelved)
        self._shelved.difference_update(events.added, events.removed)
        self._shelved.update(events.shelved)
        self._held.difference_update(events.removed)

    def blocks_held(self, chain: list[int]) -> int:
        """`chain` has the last block first. Prefixes are evicted from their ends, so halving finds the boundary."""
        if self.ends_only:
            return len(chain) - next(compress(count(), map(self._held.__contains__, chain)), len(chain))
        return len(chain) - bisect_left(chain, True, key=self._held.__contains__)

    def blocks_shelved(self, chain: list[int]) -> int:
        """How many of the last of those would have to come back from the host tier."""
        if not self._shelved:
            return 0
        first = len(chain) - self.blocks_held(chain)
        return bisect_left(chain, True, first, key=lambda hint: hint not in self._shelved) - first
