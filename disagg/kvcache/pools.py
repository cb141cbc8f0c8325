"""The pools of one level of the cache, and what the levels below it should keep."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.hashing import is_state

Pool = TypeVar("Pool", bound=BlockPool, covariant=True)

_MOST_LOGGED = 2**20  # keys. A tier that falls further behind skips the oldest
_MOST_EXAMINED = 8192  # keys in one call, which keeps it to a few milliseconds


def by_pool(keys: Iterable[bytes]) -> list[tuple[int, list[bytes]]]:
    """The keys that belong to each pool, with that pool's index."""
    lists: tuple[list[bytes], list[bytes]] = [], []
    for key in keys:
        lists[is_state(key)].append(key)
    return [(index, own) for index, own in enumerate(lists) if own]


class Pools(Generic[Pool]):
    """The pool of attention blocks, and then that of recurrent states if the model has them. It *contains* keys."""

    def __init__(self, pools: Iterable[Pool]) -> None:
        self._pools = tuple(pools)
        self._keys = [pool.hashes for pool in self._pools]

    def __len__(self) -> int:
        return len(self._pools)

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def __getitem__(self, index: int) -> Pool:
        return self._pools[index]

    def __contains__(self, key: Any) -> bool:
        return key in self._keys[is_state(key)]

    def of(self, key: bytes) -> Pool:
        return self._pools[is_state(key)]

    def forget(self, keys: Iterable[bytes]) -> None:
        for index, own in by_pool(keys):
            self[index].forget(own)


class KeyLog:
    """What the cache has told one tier, and the tier has not acted on yet."""

    def __init__(self, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes of a block of each pool."""
        self.wanted: deque[bytes] = deque(maxlen=_MOST_LOGGED)  # to save, or to keep for longer if it has them
        self.outdated: deque[bytes] = deque(maxlen=_MOST_LOGGED)  # to evict first
        self._sizes = sizes

    def __bool__(self) -> bool:
        return bool(self.wanted or self.outdated)

    def next_batch(self, tier: Pools[BlockPool], can_save: Callable[[bytes], bool], most_bytes: int) -> list[bytes]:
        """Bring the tier's order of eviction up to date, and return keys that it lacks and should save."""
        batch: dict[bytes, None] = {}
        for _ in range(min(len(self.wanted), _MOST_EXAMINED)):
            key = self.wanted.popleft()
            if not tier.of(key).refresh(key) and can_save(key):
                batch[key] = None
                if (most_bytes := most_bytes - self._sizes[is_state(key)]) <= 0:
                    break
        if not self.wanted:
            for _ in range(min(len(self.outdated), _MOST_EXAMINED)):
                tier.of(key := self.outdated.popleft()).demote(key)
                batch.pop(key, None)
        return list(batch)
