"""The decode worker's attempts, and its end of the hand-off. Plain Python, with no tensors, I/O or clock."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output, Sequence, State, Step
from disagg.protocol.messages import (
    Accepted,
    Confirm,
    Confirmed,
    Draining,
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
from disagg.protocol.sampling import Job
from disagg.worker.gauges import LinkRate
from disagg.worker.ledger import Ledger

logger = logging.getLogger(__name__)

STALL_LIMIT_S = 120.0  # for a prefill worker that answers but offers nothing new, or a copy that never ends


@dataclass(slots=True, eq=False)
class Handoff:
    """Of `targets`, copies have started for `complete` blocks, and for `layers` of those up to `begun`."""

    peer: Peer
    targets: list[int]  # the blocks that this worker lacks
    size: int  # in blocks, with any recurrent state
    complete: int = 0
    begun: int = 0
    layers: int = 0
    copies: int = 0  # under way; each pins the sequence
    copying_since: float = 0.0
    link_s: float = 0.0  # its part of the time for which this worker was copying
    copied_at: float | None = None  # when the last of all ended


@dataclass(slots=True, eq=False)
class Attempt:
    router: bytes
    sequence: Sequence
    job: Job
    progress_at: float  # while it is not yet running
    origin: Origin | None  # until it has gone out with the first token
    handoff: Handoff | None = None  # until it is committed or given up


class World(Protocol):
    """What attempts act on. None of these may call back before it returns."""

    def to_router(self, router: bytes, message: Message) -> None: ...

    def to_prefill(self, peer: Peer, message: Message) -> None: ...

    def copy(self, sequence: Sequence, peer: Peer, theirs: list[int], ours: list[int], layers: range) -> None:
        """Pull blocks, and call `Attempts.on_copied` once nothing more will be written, whatever happened."""

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        """Whether to copy so much now, or to leave it for a later piece."""

    def committed(self, exposed_s: float) -> None:
        """`exposed_s` have passed since the prefill's last step ended."""

    def fell_back(self, attempt: str, reason: str) -> None: ...


class Attempts:
    def __init__(
        self, scheduler: Scheduler, max_model_len: int, layers: int, world: World, state_layers: range = range(0)
    ) -> None:
        self._scheduler, self._max_model_len, self._world = scheduler, max_model_len, world
        self._layers, self._state_layers = layers, state_layers
        self.ledger: Ledger[Attempt] = Ledger(self._release)
        self.link, self._last_copied_at = LinkRate(), 0.0

    @property
    def unmoved_blocks(self) -> int:
        return sum([attempt.handoff.size for attempt in self.ledger.entries.values() if attempt.handoff])

    def on_message(self, router: bytes, message: Message, now: float) -> bool:
        self.ledger.heard(router, now)
        match message:
            case Start() if self.ledger.is_new(message.attempt):
                self._start(router, message, now)
            case Release():
                return self.ledger.release(router, message.attempt)
            case Heartbeat():
                self._world.to_router(router, self.ledger.reconcile(router, message))
            case _:
                return False
        return True

    def on_prefill_message(self, peer: Peer, message: Message, now: float) -> bool:
        match message:
            case Offer() if found := self._receiving(peer, message.attempt):
                return self._take_offer(*found, message, now)
            case Confirmed() if (found := self._receiving(peer, message.attempt)) and found[1].copied_at is not None:
                self._commit(*found, message, now)
            case Missing():
                for lease in message.attempts:
                    if found := self._receiving(peer, lease):
                        self._fall_back(found[0], "lease_lost")
            case _:
                return isinstance(message, Draining)
        return True

    def on_prefill_lost(self, peer: Peer, reason: str) -> None:
        for lease in self.leases(peer):
            self._fall_back(self.ledger.entries[lease], reason)

    def on_copied(self, sequence: Sequence, succeeded: bool, now: float) -> None:
        self._scheduler.unpin(sequence)
        if (attempt := self.ledger.entries.get(sequence.id)) is None or attempt.sequence is not sequence:
            return
        if (handoff := attempt.handoff) is None:
            self._run_here(attempt)
            return
        handoff.copies -= 1
        handoff.link_s += max(now - max(handoff.copying_since, self._last_copied_at), 0.0)
        self._last_copied_at = now
        if not succeeded:
            self._fall_back(attempt, "transfer")
        elif handoff.complete == len(handoff.targets) and not handoff.copies:
            handoff.copied_at = now
            self.link.observe(handoff.size, handoff.link_s, now)
            self._world.to_prefill(handoff.peer, Confirm(sequence.id, handoff.link_s))

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None:
        self._send_tokens(outputs)

    def on_tick(self, now: float) -> None:
        self.ledger.drop_silent(now)
        for attempt in [a for a in self.ledger.entries.values() if a.sequence.state is State.RESERVED]:
            stalled = now - attempt.progress_at > STALL_LIMIT_S
            if attempt.handoff is None and stalled:
                self._release(attempt)  # its router will find it missing, and resume it elsewhere
            elif attempt.handoff is None:
                if not attempt.sequence.is_loading:
                    self._run_here(attempt)
            elif stalled:
                self._fall_back(attempt, "stalled")
            elif attempt.handoff.copied_at is not None:  # the question may have been lost
                self._world.to_prefill(attempt.handoff.peer, Confirm(attempt.sequence.id, attempt.handoff.link_s))

    def leases(self, peer: Peer) -> list[str]:
        """Those that are to be renewed there."""
        return [
            name for name, attempt in self.ledger.entries.items() if attempt.handoff and attempt.handoff.peer == peer
        ]

    def _start(self, router: bytes, start: Start, now: float) -> None:
        sequence = Sequence(start.attempt, start.job)
        self._scheduler.step_target_s = start.itl_target_s
        if not len(sequence.tokens) < sequence.max_len <= self._max_model_len or not self._scheduler.reserve(sequence):
            self.ledger.bury(start.attempt)
            self._world.to_router(router, Refused(start.attempt))
            return
        attempt = Attempt(router, sequence, start.job, now, None)
        self.ledger.add(router, start.attempt, attempt)
        self._world.to_router(router, Accepted(start.attempt))
        self._scheduler.top_up(sequence, partial(self._prefill, attempt, start.prefill))

    def _prefill(self, attempt: Attempt, peer: Peer | None) -> None:
        sequence, paging = attempt.sequence, self._scheduler.paging
        facts = len(sequence.tokens), sequence.cached_tokens, peer.id if peer else "this worker"
        logger.info("accepted %d tokens, %d of them cached, for %s to prefill", *facts, extra={"request": sequence.id})
        attempt.origin = Origin(None, sequence.cached_tokens)
        if peer is None:
            self._scheduler.run(sequence)
            return
        first = paging.whole(sequence.computed)
        targets = paging.written(sequence.blocks, sequence.tail, len(sequence.tokens))[first:]
        attempt.handoff = Handoff(peer, targets, len(targets) + paging.state)
        self._world.to_prefill(peer, Prefill(sequence.id, attempt.job, first))

    def _receiving(self, peer: Peer, lease: str) -> tuple[Attempt, Handoff] | None:
        attempt = self.ledger.entries.get(lease)
        return (attempt, attempt.handoff) if attempt and attempt.handoff and attempt.handoff.peer == peer else None

    def _take_offer(self, attempt: Attempt, handoff: Handoff, offer: Offer, now: float) -> bool:
        end = len(offer.blocks)
        is_news = (offer.complete, offer.layers) > (handoff.complete, handoff.layers)
        if not is_news or not (offer.complete <= end <= len(handoff.targets) and offer.layers < self._layers):
            return False
        if (offer.slot is not None) != (offer.complete == len(handoff.targets) and bool(self._state_layers)):
            return False
        attempt.progress_at = now

        def pull(theirs: list[int], ours: list[int], layers: range) -> None:
            if theirs:
                handoff.copying_since = handoff.copying_since if handoff.copies else now
                handoff.copies += 1
                self._scheduler.pin(attempt.sequence)
                self._world.copy(attempt.sequence, handoff.peer, theirs, ours, layers)

        def copy(blocks: slice, layers: range) -> None:
            pull(offer.blocks[blocks], handoff.targets[blocks], layers)

        if offer.slot is not None:
            pull([offer.slot], [attempt.sequence.slot], self._state_layers)
        if offer.complete > handoff.complete:
            begun = min(handoff.begun, offer.complete)  # after a step that failed, the chunks may be other ones
            copy(slice(handoff.complete, begun), range(handoff.layers, self._layers))
            copy(slice(begun, offer.complete), range(self._layers))
            handoff.complete, handoff.begun, handoff.layers = offer.complete, offer.complete, 0
        layers = range(handoff.layers, offer.layers)
        same_chunk = not handoff.layers or end == handoff.begun
        if layers and same_chunk and self._world.worth_copying(handoff.peer, end - handoff.complete, len(layers)):
            copy(slice(handoff.complete, end), layers)
            handoff.begun, handoff.layers = end, offer.layers
        return True

    def _commit(self, attempt: Attempt, handoff: Handoff, confirmed: Confirmed, now: float) -> None:
        assert handoff.copied_at is not None
        attempt.handoff = None
        # As if the question had taken no time to get there, so this errs on the long side.
        exposed_s = max(now - handoff.copied_at + confirmed.held_s, 0.0)
        cached_tokens = max(attempt.sequence.cached_tokens, confirmed.cached_tokens)
        attempt.origin = Origin(handoff.peer.id, cached_tokens, exposed_s)
        self._send_tokens([self._scheduler.commit(attempt.sequence, confirmed.sample)])
        self._world.committed(exposed_s)

    def _fall_back(self, attempt: Attempt, reason: str) -> None:
        self._world.fell_back(attempt.sequence.id, reason)
        self._give_up_handoff(attempt)
        self._run_here(attempt)

    def _run_here(self, attempt: Attempt) -> None:
        if (old := attempt.sequence).pins:
            # A copy may still write to its blocks, and some cannot be aborted. Leave those pinned, and take others.
            new = Sequence(old.id, attempt.job)
            new.counted = old.counted
            if not self._scheduler.reserve(new):
                return
            self._scheduler.release(old)
            attempt.sequence = new
        self._scheduler.run(attempt.sequence)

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
