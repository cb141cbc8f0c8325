"""Which prefixes one worker holds, according to its block events. This is a hint: the worker's own look-up decides."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import compress, count

from disagg.protocol.messages import SILENCE_LIMIT_S, BlockEvents

# A prompt's shortened block hashes, the last block first, for each fingerprint and block size that workers have.
HashChains = Mapping[tuple[str, int], list[int]]


class PrefixIndex:
    def __init__(self, ends_only: bool = False) -> None:
        self.ends_only = ends_only  # the worker may report a prefix's last block without the earlier ones
        self._held: set[int] = set()
        self._offloaded: set[int] = set()  # the held blocks that are only in the host tier
        self._number: int | None = None  # the number of the last events, or None if some have been missed
        self._heard_at = 0.0

    def __contains__(self, hint: int) -> bool:
        return hint in self._held

    def needs_snapshot(self, now: float) -> bool:
        """Whether events were missed, or have stopped, as they do once the worker thinks that this router is gone."""
        return self._number is None or now - self._heard_at > SILENCE_LIMIT_S

    def apply(self, events: BlockEvents, now: float) -> None:
        """Update the index. After a gap in the events it is still nearly right, and is used until a snapshot comes."""
        self._heard_at = now
        if events.snapshot:
            self._held.clear()
            self._offloaded.clear()
        self._number = events.number if events.snapshot or self._number == events.number - 1 else None
        self._held.update(events.added, events.offloaded)
        self._offloaded.difference_update(events.added, events.removed)
        self._offloaded.update(events.offloaded)
        self._held.difference_update(events.removed)

    def blocks_held(self, chain: list[int]) -> int:
        """How many leading blocks of a prompt the worker holds.

        `chain` has the last block first. Prefixes are evicted from their ends, so a binary search finds the boundary.
        """
        if self.ends_only:
            return len(chain) - next(compress(count(), map(self._held.__contains__, chain)), len(chain))
        return len(chain) - bisect_left(chain, True, key=self._held.__contains__)

    def blocks_offloaded(self, chain: list[int]) -> int:
        """How many of a prompt's held blocks would have to be loaded from the host tier."""
        if not self._offloaded:
            return 0
        first = len(chain) - self.blocks_held(chain)
        return bisect_left(chain, True, first, key=lambda hint: hint not in self._offloaded) - first
