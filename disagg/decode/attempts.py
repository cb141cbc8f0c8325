"""The decode worker's attempts, and its end of the hand-off. Plain Python, with no tensors, I/O or clock."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output, Sequence, State, Step
from disagg.protocol.layout import blocks_for
from disagg.protocol.messages import (
    Accepted,
    Confirm,
    Confirmed,
    Heartbeat,
    Message,
    Missing,
    Offer,
    Origin,
    Peer,
    Prefill,
    Refused,
    Release,
    Start,
    Token,
    Tokens,
)
from disagg.worker.ledger import Ledger

STALL_LIMIT_S = 120.0  # for a prefill worker that answers heartbeats but offers nothing new


@dataclass(slots=True, eq=False)
class Handoff:
    peer: Peer
    first_block: int  # the first that this worker lacks
    end_block: int
    next_block: int  # the first that no copy has been started for
    progress_at: float
    copies: int = 0  # under way; each pins the sequence

    @property
    def copied(self) -> bool:
        return self.next_block == self.end_block and not self.copies


@dataclass(slots=True, eq=False)
class Attempt:
    router: bytes
    sequence: Sequence
    origin: Origin | None  # until it has gone out with the first token
    handoff: Handoff | None = None  # until it is committed or given up


class World(Protocol):
    """What attempts act on. None of these may call back before it returns."""

    def to_router(self, router: bytes, message: Message) -> None: ...

    def to_prefill(self, peer: Peer, message: Message) -> None: ...

    def copy(self, attempt: Attempt, peer: Peer, theirs: list[int], ours: list[int]) -> None:
        """Pull blocks, and call `Attempts.on_copied` once nothing more will be written, whatever happened."""

    def fell_back(self, attempt: str, reason: str) -> None: ...


class Attempts:
    def __init__(self, scheduler: Scheduler, max_model_len: int, world: World) -> None:
        self._scheduler, self._max_model_len, self._world = scheduler, max_model_len, world
        self.ledger: Ledger[Attempt] = Ledger(self._release)

    def on_message(self, router: bytes, message: Message, now: float) -> None:
        self.ledger.heard(router, now)
        match message:
            case Start() if message.attempt not in self.ledger.entries:
                self._start(router, message, now)
            case Release() if attempt := self.ledger.find(router, message.attempt):
                self._release(attempt)
            case Heartbeat():
                self._world.to_router(router, self.ledger.reconcile(router, message))

    def on_prefill_message(self, peer: Peer, message: Message, now: float) -> None:
        match message:
            case Offer() if found := self._receiving(peer, message.attempt):
                self._take_offer(*found, message.blocks, now)
            case Confirmed() if (found := self._receiving(peer, message.attempt)) and found[1].copied:
                attempt = found[0]
                attempt.handoff = None
                cached_tokens = max(attempt.sequence.cached_tokens, message.cached_tokens)
                attempt.origin = Origin(peer.id, cached_tokens)
                self._send_tokens([self._scheduler.commit(attempt.sequence, message.sample)])
            case Missing():
                for lease in message.attempts:
                    if found := self._receiving(peer, lease):
                        self._fall_back(found[0], "lease_lost")

    def on_prefill_lost(self, peer: Peer, reason: str) -> None:
        for lease in self.leases(peer):
            self._fall_back(self.ledger.entries[lease], reason)

    def on_copied(self, attempt: Attempt, succeeded: bool) -> None:
        self._scheduler.unpin(attempt.sequence)
        if (handoff := attempt.handoff) is None:
            self._run_when_unpinned(attempt.sequence)
            return
        handoff.copies -= 1
        if not succeeded:
            self._fall_back(attempt, "transfer")
        elif handoff.copied:
            self._world.to_prefill(handoff.peer, Confirm(attempt.sequence.id))

    def on_step(self, step: Step, outputs: list[Output]) -> None:
        self._send_tokens(outputs)

    def on_tick(self, now: float) -> None:
        self.ledger.drop_silent(now)
        for attempt in self.ledger.entries.values():
            if (handoff := attempt.handoff) is None:
                continue
            if now - handoff.progress_at > STALL_LIMIT_S:
                self._fall_back(attempt, "stalled")
            elif handoff.copied:  # the question may have been lost
                self._world.to_prefill(handoff.peer, Confirm(attempt.sequence.id))

    def leases(self, peer: Peer) -> list[str]:
        """Those that are to be renewed there."""
        return [
            name for name, attempt in self.ledger.entries.items() if attempt.handoff and attempt.handoff.peer == peer
        ]

    def _start(self, router: bytes, start: Start, now: float) -> None:
        sequence = Sequence(start.attempt, start.job)
        if not len(sequence.tokens) < sequence.max_len <= self._max_model_len or not self._scheduler.reserve(sequence):
            self._world.to_router(router, Refused(start.attempt))
            return
        attempt = Attempt(router, sequence, Origin(None, sequence.cached_tokens))
        self.ledger.add(router, start.attempt, attempt)
        self._world.to_router(router, Accepted(start.attempt))
        if start.prefill is None:
            self._scheduler.run(sequence)
            return
        size = self._scheduler.block_size
        first = sequence.computed // size
        attempt.handoff = Handoff(start.prefill, first, blocks_for(len(sequence.tokens), size), first, now)
        self._world.to_prefill(start.prefill, Prefill(start.attempt, start.job, first))

    def _receiving(self, peer: Peer, lease: str) -> tuple[Attempt, Handoff] | None:
        attempt = self.ledger.entries.get(lease)
        return (attempt, attempt.handoff) if attempt and attempt.handoff and attempt.handoff.peer == peer else None

    def _take_offer(self, attempt: Attempt, handoff: Handoff, offered: list[int], now: float) -> None:
        start, end = handoff.next_block, min(handoff.first_block + len(offered), handoff.end_block)
        if end <= start:
            return
        handoff.next_block, handoff.progress_at = end, now
        handoff.copies += 1
        self._scheduler.pin(attempt.sequence)
        theirs = offered[start - handoff.first_block : end - handoff.first_block]
        self._world.copy(attempt, handoff.peer, theirs, attempt.sequence.blocks[start:end])

    def _fall_back(self, attempt: Attempt, reason: str) -> None:
        self._world.fell_back(attempt.sequence.id, reason)
        self._give_up_handoff(attempt)
        self._run_when_unpinned(attempt.sequence)

    def _run_when_unpinned(self, sequence: Sequence) -> None:
        # A copy that is still under way would write over what a local prefill computes.
        if sequence.state is State.RESERVED and not sequence.pins:
            self._scheduler.run(sequence)

    def _give_up_handoff(self, attempt: Attempt) -> None:
        if attempt.handoff is not None:
            self._world.to_prefill(attempt.handoff.peer, Release(attempt.sequence.id))
            attempt.handoff = None

    def _send_tokens(self, outputs: list[Output]) -> None:
        by_router: dict[bytes, list[Token]] = defaultdict(list)
        for output in outputs:
            name = output.sequence.id
            attempt = self.ledger.entries[name]
            by_router[attempt.router].append(
                Token(name, output.position, output.sample, output.finish_reason, attempt.origin)
            )
            attempt.origin = None
            if output.finish_reason:
                self._release(attempt)
        for router, tokens in by_router.items():
            self._world.to_router(router, Tokens(tokens))

    def _release(self, attempt: Attempt) -> None:
        self.ledger.remove(attempt.sequence.id)
        self._give_up_handoff(attempt)
        self._scheduler.release(attempt.sequence)
