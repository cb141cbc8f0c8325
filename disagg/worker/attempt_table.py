"""Which caller wants which attempts, so that nothing outlives the one who asked for it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from disagg.protocol.messages import SILENCE_LIMIT_S, Heartbeat, Missing

_REMEMBERED = 4096  # tombstones. If an older attempt starts again, the next heartbeat releases it

Entry = TypeVar("Entry")


class AttemptTable(Generic[Entry]):
    """`release` is the role's one way out for an attempt, and must call `remove`."""

    def __init__(self, release: Callable[[Entry], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self._callers: dict[str, bytes] = {}
        self._heard_at: dict[bytes, float] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._release = release

    def is_new(self, attempt: str) -> bool:
        return attempt not in self.entries and attempt not in self._ended

    def tombstone(self, attempt: str) -> None:
        """Remember that an attempt has ended, so that a late or repeated message does not start it again."""
        self._ended[attempt] = None
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def release(self, caller: bytes, attempt: str) -> bool:
        if (entry := self.find(caller, attempt)) is not None:
            self._release(entry)
        elif self.is_new(attempt):  # the release has overtaken the start
            self.tombstone(attempt)
        return entry is not None

    def add(self, caller: bytes, attempt: str, entry: Entry) -> None:
        self.entries[attempt], self._callers[attempt] = entry, caller

    def remove(self, attempt: str) -> None:
        del self.entries[attempt], self._callers[attempt]
        self.tombstone(attempt)

    def find(self, caller: bytes, attempt: str) -> Entry | None:
        return self.entries[attempt] if self._callers.get(attempt) == caller else None

    def heard(self, caller: bytes, now: float) -> None:
        self._heard_at[caller] = now

    def keep_only(self, caller: bytes, wanted: set[str]) -> set[str]:
        """Release the caller's other attempts, and return those of the wanted ones that are here."""
        self._release_all(caller, but=wanted)
        return {attempt for attempt in wanted if self._callers.get(attempt) == caller}

    def drop_silent(self, now: float) -> None:
        for caller in [caller for caller, at in self._heard_at.items() if now - at > SILENCE_LIMIT_S]:
            del self._heard_at[caller]
            self._release_all(caller, but=set())

    def _release_all(self, caller: bytes, but: set[str]) -> None:
        for attempt in [attempt for attempt, owner in self._callers.items() if owner == caller and attempt not in but]:
            self._release(self.entries[attempt])


def reconcile(tables: Iterable[AttemptTable[Any]], caller: bytes, heartbeat: Heartbeat) -> Missing:
    """The answer to a heartbeat, from all of a worker's tables."""
    wanted = set(heartbeat.attempts)
    here = set[str]().union(*[table.keep_only(caller, wanted) for table in tables])
    return Missing([attempt for attempt in heartbeat.attempts if attempt not in here])
