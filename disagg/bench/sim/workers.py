"""Workers whose scheduler, pool and hand-off are the real ones, and whose steps and copies only take time."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

from disagg.decode.attempts import Attempts
from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Sequence
from disagg.engine.step import ChunkResult, Step, StepResult, work_of
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.sequence import SequenceKV
from disagg.kvcache.shipment import BlockCopy
from disagg.prefill.leases import Leases
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.load import Load
from disagg.protocol.messages import Message, Peer
from disagg.protocol.sampling import Sample
from disagg.worker.feed import BlockFeed
from disagg.worker.gauges import read_load

HOP_S = 0.0004  # for a control message, from one event loop to another
_LAST_PIECE_S = 0.001
_SAMPLED, _UNSAMPLED = ChunkResult((Sample(0),)), ChunkResult()


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def advance(self) -> None:
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)


class Network(Protocol):
    clock: Clock
    workers: dict[str, "SimulatedWorker"]

    def hashes_of(self, attempt: str) -> list[bytes]: ...

    def to_router(self, router: bytes, worker: str, message: Message) -> None: ...


class _TraceCache(KVCacheManager):
    """A cache whose block hashes come from the trace, whose prompts have no tokens to hash."""

    def __init__(self, info: WorkerInfo, hashes_of: Callable[[str], list[bytes]]) -> None:
        layout, self._hashes_of = CacheLayout.of(*info.identity.layouts), hashes_of
        super().__init__(layout, info.capacity_tokens // layout.block_size)

    def hashes(self, kv: SequenceKV) -> list[bytes]:
        kv.hashes = kv.hashes or self._hashes_of(kv.request_id)
        return kv.hashes


class SimulatedWorker:
    """As on a GPU, a step is scheduled while the one before it runs."""

    def __init__(self, info: WorkerInfo, link_bytes_a_second: float, network: Network) -> None:
        self.info, self.link_bytes_a_second, self._network, self._clock = (
            info,
            link_bytes_a_second,
            network,
            network.clock,
        )
        cache, max_len = _TraceCache(info, network.hashes_of), info.card.max_model_len
        self.scheduler = scheduler = Scheduler(
            cache,
            max_num_seqs=info.max_num_seqs,
            token_budget=info.max_num_batched_tokens,
            step_time=lambda: self.info.step_time,
        )
        self.feed = BlockFeed(cache.pool, self.to_router)
        self._block_bytes, self._peer = cache.layout.block_bytes, Peer(info.id, "host", 1)
        self._handler: Leases | Attempts
        if info.role == "prefill":
            self._handler = Leases(scheduler, max_len, self, self._to_decode)
        else:
            self._handler = Attempts(scheduler, max_len, self)
        self._ends: deque[float] = deque()  # of the steps in flight
        self._step_began_at = self._last_step_began_at = self._link_free_at = 0.0

    def load(self) -> Load:
        return read_load(self.info, self.scheduler, self._handler, self._step_began_at, self._clock.now)

    def receive(self, caller: bytes, message: Message) -> None:
        self._handler.on_message(caller, message, self._clock.now)
        self._wake()

    def to_router(self, router: bytes, message: Message) -> None:
        self._clock.at(self._clock.now + HOP_S, self._network.to_router, router, self.info.id, message)

    def to_peer(self, peer: Peer, message: Message) -> None:
        self._clock.at(self._clock.now + HOP_S, self._network.workers[peer.id].receive, self.info.id.encode(), message)

    def copy(self, sequence: Sequence, peer: Peer, copies: list[BlockCopy]) -> None:
        """Blocks are offered here at their step's end, but the link is charged from its start, as layers leave."""
        source = self._network.workers[peer.id]
        began_at, size = source._last_step_began_at, len(copies[0].ours) * self._block_bytes
        for end in (source, self):
            end._link_free_at = max(end._link_free_at, began_at) + size / end.link_bytes_a_second
        done_at = max(source._link_free_at, self._link_free_at, self._clock.now + _LAST_PIECE_S)
        self._clock.at(done_at, self._on_copied, sequence)

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        return True

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    grant = revoke = committed = fell_back = keep_checkpoint = follow_move = _ignore

    def _to_decode(self, caller: bytes, message: Message) -> None:
        self._clock.at(self._clock.now + HOP_S, self._network.workers[caller.decode()]._hear, self._peer, message)

    def _hear(self, peer: Peer, message: Message) -> None:
        assert isinstance(self._handler, Attempts)
        self._handler.on_prefill_message(peer, message, self._clock.now)
        self._wake()

    def _on_copied(self, sequence: Sequence) -> None:
        assert isinstance(self._handler, Attempts)
        self._handler.on_copied(sequence, True, self._clock.now)

    def _wake(self) -> None:
        if not self._ends:
            self._launch()

    def _launch(self) -> None:
        ends, now = self._ends, self._clock.now
        while len(ends) < 2 and (step := self.scheduler.schedule()):
            self._step_began_at = self._step_began_at if ends else now
            ends.append((ends[-1] if ends else now) + self.info.step_time.seconds(*work_of(step)))
            self._clock.at(ends[-1], self._complete, step)

    def _complete(self, step: Step) -> None:
        now = self._ends.popleft()
        outputs = self.scheduler.complete(StepResult(tuple([_SAMPLED if c.samples else _UNSAMPLED for c in step])))
        self._last_step_began_at, self._step_began_at = self._step_began_at, now
        self.feed.on_step(outputs, now)
        self._handler.on_step(step, outputs, now)
        self._launch()
