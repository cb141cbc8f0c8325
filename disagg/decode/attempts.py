"""A worker's attempts, and the receiving end of a hand-off. Plain Python, with no tensors, I/O or clock."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output, Sequence, State
from disagg.engine.step import Step
from disagg.kvcache.sequence import SequenceKV
from disagg.kvcache.shipment import BlockCopy, Incoming
from disagg.protocol.messages import (
    Accepted,
    Confirm,
    Confirmed,
    Draining,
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
from disagg.worker.attempt_table import AttemptTable
from disagg.worker.gauges import LinkRate
from disagg.worker.spans import NO_SPANS, Spans

logger = logging.getLogger(__name__)

STALL_LIMIT_S = 120.0  # for a prefill worker that answers but offers nothing new, or a copy that never ends


@dataclass(slots=True, eq=False)
class Handoff:
    """Copies have started for every layer of the first `complete` blocks, and for `layers` of those up to `begun`."""

    peer: Peer
    shipment: Incoming
    computed_tokens: int = 0  # by the peer, as far as is known
    complete: int = 0
    begun: int = 0
    layers: int = 0
    copies: int = 0  # under way; each pins the sequence
    copying_since: float = 0.0
    link_s: float = 0.0  # its share of the time for which this worker was copying
    copied_at: float | None = None  # when the last copy ended


@dataclass(slots=True, eq=False)
class Attempt:
    router: bytes
    sequence: Sequence
    progress_at: float  # when its hand-off last made progress
    origin: Origin | None  # until it has gone out with the first token
    handoff: Handoff | None = None  # until it is committed or given up
    fetched_from: Peer | None = None  # until its first token has gone out


class World(Protocol):
    """What attempts act on. None of these may call back before it returns."""

    def to_router(self, router: bytes, message: Message) -> None: ...

    def to_peer(self, peer: Peer, message: Message) -> None: ...

    def copy(self, sequence: Sequence, peer: Peer, copies: list[BlockCopy]) -> None:
        """Pull blocks, and call `Attempts.on_copied` once nothing more will be written, whatever happened."""

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        """Whether to copy so much now, or to leave it for a later piece."""

    def committed(self, exposed_s: float) -> None:
        """A hand-off was committed, `exposed_s` after the prefill's last step ended."""

    def fell_back(self, attempt: str, reason: str) -> None: ...

    def keep_checkpoint(self, kv: SequenceKV, peer: Peer) -> None:
        """The peer has computed this prompt, so it may hold a state or a window that the next turn will need."""

    def follow_move(self, kv: SequenceKV, peer: Peer) -> None:
        """The sequence has fetched its prefix from the peer, which may hold states or windows from before its end."""


class Attempts:
    def __init__(self, scheduler: Scheduler, max_model_len: int, world: World, spans: Spans = NO_SPANS) -> None:
        self._scheduler, self._max_model_len, self._world = scheduler, max_model_len, world
        self._num_layers, self._spans = scheduler.cache.layout.num_layers, spans
        self.table: AttemptTable[Attempt] = AttemptTable(self._release)
        self.link, self._last_copied_at = LinkRate(), 0.0

    @property
    def unmoved_bytes(self) -> int:
        return sum([attempt.handoff.shipment.num_bytes for attempt in self.table.entries.values() if attempt.handoff])

    def on_message(self, router: bytes, message: Message, now: float) -> bool:
        self.table.heard(router, now)
        match message:
            case Start() if self.table.is_new(message.attempt):
                self._start(router, message, now)
            case Release():
                return self.table.release(router, message.attempt)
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
            self._fall_back(self.table.entries[lease], reason)

    def on_copied(self, sequence: Sequence, succeeded: bool, now: float) -> None:
        self._scheduler.unpin(sequence)
        if (attempt := self.table.entries.get(sequence.id)) is None or attempt.sequence is not sequence:
            return
        if (handoff := attempt.handoff) is None:
            self._run_here(attempt)
            return
        handoff.copies -= 1
        handoff.link_s += max(now - max(handoff.copying_since, self._last_copied_at), 0.0)
        self._last_copied_at = now
        if not succeeded:
            self._fall_back(attempt, "transfer")
        elif handoff.complete == handoff.shipment.num_blocks and not handoff.copies:
            handoff.copied_at = now
            self.link.observe(handoff.shipment.num_bytes, handoff.link_s, now)
            self._world.to_peer(handoff.peer, Confirm(sequence.id, handoff.link_s))

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None:
        self._send_tokens([output for output in outputs if output.sequence.owner is self])

    def on_tick(self, now: float) -> None:
        self.table.drop_silent(now)
        for attempt in [a for a in self.table.entries.values() if a.sequence.state is State.RESERVED]:
            stalled = now - attempt.progress_at > STALL_LIMIT_S
            if attempt.handoff is None and stalled:
                self._release(attempt)  # its router will find it missing, and resume it elsewhere
            elif attempt.handoff is None:
                if not attempt.sequence.is_loading:
                    self._run_here(attempt)
            elif stalled:
                self._fall_back(attempt, "stalled")
            elif attempt.handoff.copied_at is not None:  # the question may have been lost
                self._world.to_peer(attempt.handoff.peer, Confirm(attempt.sequence.id, attempt.handoff.link_s))

    def leases(self, peer: Peer) -> list[str]:
        """The attempts whose leases on this peer are to be renewed."""
        return [
            name for name, attempt in self.table.entries.items() if attempt.handoff and attempt.handoff.peer == peer
        ]

    def _start(self, router: bytes, start: Start, now: float) -> None:
        sequence = Sequence(start.attempt, start.job, self, itl_target_s=start.itl_target_s)
        sequence.kv.source = start.source
        if not len(sequence.tokens) < sequence.max_len <= self._max_model_len or not self._scheduler.reserve(sequence):
            self.table.tombstone(start.attempt)
            self._world.to_router(router, Refused(start.attempt))
            return
        attempt = Attempt(router, sequence, now, None)
        self.table.add(router, start.attempt, attempt)
        self._world.to_router(router, Accepted(start.attempt))
        self._spans.open(start.attempt, start.job.trace)
        self._scheduler.load_prefix(sequence, partial(self._prefill, attempt, start))

    def _prefill(self, attempt: Attempt, start: Start) -> None:
        sequence, peer = attempt.sequence, start.prefill
        facts = len(sequence.tokens), sequence.kv.num_hit_tokens, peer.id if peer else "this worker"
        logger.info("accepted %d tokens, %d of them cached, for %s to prefill", *facts, extra={"request": sequence.id})
        attempt.origin = Origin(None, sequence.kv.num_hit_tokens, cached_by_tier=sequence.kv.cached_by_tier)
        attempt.fetched_from = start.source if "peer" in sequence.kv.cached_by_tier else None
        if peer is None:
            self._run(sequence)
            return
        attempt.handoff = Handoff(peer, shipment := Incoming(self._scheduler.cache, sequence.kv))
        self._world.to_peer(peer, Prefill(sequence.id, sequence.job, shipment.first_block, start.prefill_source))

    def _receiving(self, peer: Peer, lease: str) -> tuple[Attempt, Handoff] | None:
        attempt = self.table.entries.get(lease)
        return (attempt, attempt.handoff) if attempt and attempt.handoff and attempt.handoff.peer == peer else None

    def _take_offer(self, attempt: Attempt, handoff: Handoff, offer: Offer, now: float) -> bool:
        end, has_blocks = len(offer.blocks), (offer.complete, offer.layers) > (handoff.complete, handoff.layers)
        if not ((has_blocks or offer.computed_tokens > handoff.computed_tokens) and handoff.shipment.is_valid(offer)):
            return False
        attempt.progress_at, handoff.computed_tokens = now, max(offer.computed_tokens, handoff.computed_tokens)
        if not has_blocks:
            return True

        def copy(blocks: range, layers: range) -> None:
            if copies := handoff.shipment.copies(offer, blocks, layers):
                handoff.copying_since = handoff.copying_since if handoff.copies else now
                handoff.copies += 1
                self._spans.begin(attempt.sequence.id, "kv_transfer", peer=handoff.peer.id)
                self._scheduler.pin(attempt.sequence)
                self._world.copy(attempt.sequence, handoff.peer, copies)

        if offer.complete > handoff.complete:
            begun = min(handoff.begun, offer.complete)  # after a failed step, the chunks may end elsewhere
            copy(range(handoff.complete, begun), range(handoff.layers, self._num_layers))
            copy(range(begun, offer.complete), range(self._num_layers))
            handoff.complete, handoff.begun, handoff.layers = offer.complete, offer.complete, 0
        layers = range(handoff.layers, offer.layers)
        same_chunk = not handoff.layers or end == handoff.begun
        if layers and same_chunk and self._world.worth_copying(handoff.peer, end - handoff.complete, len(layers)):
            copy(range(handoff.complete, end), layers)
            handoff.begun, handoff.layers = end, offer.layers
        return True

    def _commit(self, attempt: Attempt, handoff: Handoff, confirmed: Confirmed, now: float) -> None:
        assert handoff.copied_at is not None
        attempt.handoff = None
        self._spans.end(attempt.sequence.id, "kv_transfer", bytes=handoff.shipment.num_bytes)
        # This assumes that the question took no time to arrive, so it errs on the long side.
        exposed_s = max(now - handoff.copied_at + confirmed.held_s, 0.0)
        kv = attempt.sequence.kv
        if confirmed.cached_tokens > kv.num_hit_tokens:
            attempt.origin = Origin(handoff.peer.id, confirmed.cached_tokens, exposed_s, confirmed.cached_by_tier)
        else:
            attempt.origin = Origin(handoff.peer.id, kv.num_hit_tokens, exposed_s, kv.cached_by_tier)
        self._send_tokens([self._scheduler.commit(attempt.sequence, confirmed.sample)])
        self._world.committed(exposed_s)
        if confirmed.lends:
            self._world.keep_checkpoint(kv, handoff.peer)

    def _fall_back(self, attempt: Attempt, reason: str) -> None:
        self._world.fell_back(attempt.sequence.id, reason)
        self._spans.begin(attempt.sequence.id, "kv_transfer")  # if no copy has begun, this alone shows the failure
        self._spans.end(attempt.sequence.id, "kv_transfer", reason)
        self._give_up_handoff(attempt)
        self._run_here(attempt)

    def _run_here(self, attempt: Attempt) -> None:
        if (old := attempt.sequence).pins:
            # A copy may still write to its blocks, and some cannot be aborted. Leave those pinned, and take others.
            new = Sequence(old.id, old.job, self, itl_target_s=old.itl_target_s)
            new.num_counted = old.num_counted
            if not self._scheduler.reserve(new):
                return
            self._scheduler.release(old)
            attempt.sequence = new
        self._run(attempt.sequence)

    def _run(self, sequence: Sequence) -> None:
        self._spans.begin(sequence.id, "prefill", tokens=len(sequence.tokens), cached_tokens=sequence.kv.num_hit_tokens)
        self._scheduler.run(sequence)

    def _start_paced(self, attempt: Attempt, reason: str) -> None:
        """Go on from the tokens so far, as a sequence that holds up no other. The old one's blocks are still cached."""
        logger.info("set aside, as %s", reason, extra={"request": (old := attempt.sequence).id})
        job = replace(old.job, output=old.tokens[old.prompt_len :])
        attempt.sequence = new = Sequence(old.id, job, self, itl_target_s=old.itl_target_s)
        new.num_counted, new.paced_until = old.num_counted, 0
        self._scheduler.submit(new)

    def _give_up_handoff(self, attempt: Attempt) -> None:
        if attempt.handoff is not None:
            self._world.to_peer(attempt.handoff.peer, Release(attempt.sequence.id))
            attempt.handoff = None

    def _send_tokens(self, outputs: list[Output]) -> None:
        by_router: dict[bytes, list[Token]] = defaultdict(list)
        moves = []
        for output in outputs:
            name = output.sequence.id
            attempt = self.table.entries[name]
            if (fault := output.fault) and not fault.is_final:
                self._start_paced(attempt, fault.reason)
                continue
            ending = output.finish_reason, attempt.origin, fault.reason if fault else None
            by_router[attempt.router].append(Token(name, output.position, output.sample, *ending))
            moves += [(output.sequence.kv, attempt.fetched_from)] if attempt.fetched_from else []
            if attempt.origin:
                self._spans.end(name, "prefill")
                self._spans.begin(name, "decode", first_position=output.position)
            attempt.origin = attempt.fetched_from = None
            if output.finish_reason:
                self._release(attempt)
        for router, tokens in by_router.items():
            self._world.to_router(router, Tokens(tokens))
        for kv, peer in moves:  # only now, so that this does not delay the first token
            self._world.follow_move(kv, peer)

    def _release(self, attempt: Attempt) -> None:
        self.table.remove(attempt.sequence.id)
        self._spans.close(attempt.sequence.id)
        self._give_up_handoff(attempt)
        self._scheduler.release(attempt.sequence)
