"""Workers whose scheduler, pool and hand-off are the real ones, and whose steps and copies only take time."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

from disagg.decode.attempts import Attempts
from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Sequence, Step, work_of
from disagg.prefill.leases import Leases
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.load import Load
from disagg.protocol.messages import Message, Peer
from disagg.protocol.paging import Paging
from disagg.protocol.sampling import Sample
from disagg.worker.feed import BlockFeed
from disagg.worker.gauges import read_load

HOP_S = 0.0004  # for a control message, from one event loop to another
_LAST_PIECE_S = 0.001
_SAMPLE = Sample(0)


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


class _TraceScheduler(Scheduler):
    """Its blocks' hashes come from the trace, whose prompts have no tokens to hash."""

    hashes_of: Callable[[str], list[bytes]]

    def hashes(self, sequence: Sequence) -> list[bytes]:
        sequence.hashes = sequence.hashes or self.hashes_of(sequence.id)
        return sequence.hashes


class SimulatedWorker:
    """As on a GPU, a step is scheduled while the one before it runs."""

    def __init__(self, info: WorkerInfo, link_bytes_a_second: float, network: Network) -> None:
        self.info, self.link_bytes_a_second, self._network, self._clock = (
            info,
            link_bytes_a_second,
            network,
            network.clock,
        )
        block_size, max_len = info.identity.layouts[0].block_size, info.card.max_model_len
        self.scheduler = scheduler = _TraceScheduler(
            num_blocks=info.capacity_tokens // block_size,
            paging=Paging(block_size),
            max_num_seqs=info.max_num_seqs,
            token_budget=info.max_num_batched_tokens,
            fingerprint="",
        )
        scheduler.hashes_of, scheduler.step_time = network.hashes_of, info.step_time
        self.feed = BlockFeed(scheduler.pool, self.to_router)
        self._block_bytes, self._peer = info.identity.token_bytes * block_size, Peer(info.id, "host", 1)
        self._duties: Leases | Attempts
        if info.role == "prefill":
            self._duties = Leases(scheduler, max_len, 1, self, self._to_decode)
        else:
            self._duties = Attempts(scheduler, max_len, 1, self)
        self._ends: deque[float] = deque()  # of the steps in flight
        self._step_began_at = self._last_step_began_at = self._link_free_at = 0.0

    def load(self) -> Load:
        return read_load(self.info, self.scheduler, self._duties, self._step_began_at, self._clock.now)

    def receive(self, caller: bytes, message: Message) -> None:
        self._duties.on_message(caller, message, self._clock.now)
        self._wake()

    def to_router(self, router: bytes, message: Message) -> None:
        self._clock.at(self._clock.now + HOP_S, self._network.to_router, router, self.info.id, message)

    def to_prefill(self, peer: Peer, message: Message) -> None:
        self._clock.at(self._clock.now + HOP_S, self._network.workers[peer.id].receive, self.info.id.encode(), message)

    def copy(self, sequence: Sequence, peer: Peer, theirs: list[int], ours: list[int], layers: range) -> None:
        """Blocks are offered here at their step's end, but the link is charged from its start, as layers leave."""
        source = self._network.workers[peer.id]
        began_at, size = source._last_step_began_at, len(ours) * self._block_bytes
        for end in (source, self):
            end._link_free_at = max(end._link_free_at, began_at) + size / end.link_bytes_a_second
        done_at = max(source._link_free_at, self._link_free_at, self._clock.now + _LAST_PIECE_S)
        self._clock.at(done_at, self._on_copied, sequence)

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        return True

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    grant = revoke = committed = fell_back = _ignore

    def _to_decode(self, caller: bytes, message: Message) -> None:
        self._clock.at(self._clock.now + HOP_S, self._network.workers[caller.decode()]._hear, self._peer, message)

    def _hear(self, peer: Peer, message: Message) -> None:
        assert isinstance(self._duties, Attempts)
        self._duties.on_prefill_message(peer, message, self._clock.now)
        self._wake()

    def _on_copied(self, sequence: Sequence) -> None:
        assert isinstance(self._duties, Attempts)
        self._duties.on_copied(sequence, True, self._clock.now)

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
        outputs = self.scheduler.complete(step, [_SAMPLE] * len(step))
        self._last_step_began_at, self._step_began_at = self._step_began_at, now
        self.feed.on_step(outputs, now)
        self._duties.on_step(step, outputs, now)
        self._launch()
