"""Which caller wants which attempts, so that nothing outlives the one who asked for it."""

from collections.abc import Callable
from typing import Generic, TypeVar

from disagg.protocol.messages import SILENCE_LIMIT_S, Heartbeat, Missing

Entry = TypeVar("Entry")


class Ledger(Generic[Entry]):
    """`release` is the role's one way out for an attempt, and must call `remove`."""

    def __init__(self, release: Callable[[Entry], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self._callers: dict[str, bytes] = {}
        self._heard_at: dict[bytes, float] = {}
        self._release = release

    def add(self, caller: bytes, attempt: str, entry: Entry) -> None:
        self.entries[attempt], self._callers[attempt] = entry, caller

    def remove(self, attempt: str) -> None:
        del self.entries[attempt], self._callers[attempt]

    def find(self, caller: bytes, attempt: str) -> Entry | None:
        return self.entries[attempt] if self._callers.get(attempt) == caller else None

    def heard(self, caller: bytes, now: float) -> None:
        self._heard_at[caller] = now

    def reconcile(self, caller: bytes, heartbeat: Heartbeat) -> Missing:
        self._release_all(caller, but=set(heartbeat.attempts))
        return Missing([attempt for attempt in heartbeat.attempts if self._callers.get(attempt) != caller])

    def drop_silent(self, now: float) -> None:
        for caller in [caller for caller, at in self._heard_at.items() if now - at > SILENCE_LIMIT_S]:
            del self._heard_at[caller]
            self._release_all(caller, but=set())

    def _release_all(self, caller: bytes, but: set[str]) -> None:
        for attempt in [attempt for attempt, owner in self._callers.items() if owner == caller and attempt not in but]:
            self._release(self.entries[attempt])
