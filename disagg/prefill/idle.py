"""The conversations that a worker hands over when it drains. Plain Python, with no tensors, I/O or clock."""

from collections.abc import Iterable

from disagg.engine.scheduler import Scheduler
from disagg.kvcache.sequence import SequenceKV
from disagg.protocol.messages import Idle

_MOST_CONVERSATIONS = 4096
_MOST_BYTES = 64 * 2**20  # of hashes, which stand for 32 million tokens in blocks of 16


class IdleConversations:
    """The chain of each conversation's last turn. It is known by an *anchor*: a hash that its next turn will share."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._chains: dict[bytes, tuple[int, Idle]] = {}  # with the anchor's index. The latest comes last
        self._bytes = 0
        self._cache.on_idle = self._add

    def forget(self, hashes: Iterable[bytes]) -> None:
        """Forget the earlier turns of the conversation that has this chain."""
        for anchor in self._chains.keys() & hashes:
            self._pop(anchor)

    def take_latest(self) -> Idle:
        """Give up the conversation that ended last, passing over any that has a turn running."""
        while self._chains:
            index, idle = self._pop(anchor := next(reversed(self._chains)))
            if not any(sequence.kv.hashes[index : index + 1] == [anchor] for sequence in self._scheduler.admitted):
                return idle
        return Idle(b"")

    def _add(self, kv: SequenceKV) -> None:
        if kv.is_leased or not kv.num_published:  # a leased sequence's conversation is the decode worker's
            return
        self.forget(hashes := kv.hashes[: kv.num_published])
        shared = max(kv.checkpoints, default=kv.prompt_len - 1) // self._cache.block_size
        index = max(min(shared, len(hashes)) - 1, 0)
        self._chains[hashes[index]] = index, (idle := Idle(b"".join(hashes), self._cache.last_checkpoint(kv)))
        self._bytes += len(idle.hashes)
        while len(self._chains) > _MOST_CONVERSATIONS or self._bytes > _MOST_BYTES:
            self._pop(next(iter(self._chains)))

    def _pop(self, anchor: bytes) -> tuple[int, Idle]:
        index, idle = self._chains.pop(anchor)
        self._bytes -= len(idle.hashes)
        return index, idle
