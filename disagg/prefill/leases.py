"""The prefill worker's end of the hand-off. Plain Python, with no tensors, I/O or clock."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Chunk, Output, Sequence, Step
from disagg.protocol.messages import Confirm, Confirmed, Heartbeat, Message, Missing, Offer, Prefill, Release
from disagg.protocol.sampling import Sample
from disagg.worker.gauges import LinkRate
from disagg.worker.ledger import Ledger

logger = logging.getLogger(__name__)


class Source(Protocol):
    """The transport's side that lets blocks be read."""

    def grant(self, name: str, blocks: Iterable[int], slots: Iterable[int]) -> None: ...

    def revoke(self, name: str) -> None: ...


@dataclass(slots=True)
class Lease:
    caller: bytes
    sequence: Sequence
    first_block: int
    offer: Offer | None = None  # the latest
    sample: Sample | None = None  # once the whole prompt is computed
    computed_at: float = 0.0
    asked_at: float | None = None  # the last copy may well end before the step does


class Leases:
    """A lease pins its sequence's blocks from the request until it is confirmed, released or no longer renewed."""

    def __init__(
        self,
        scheduler: Scheduler,
        max_model_len: int,
        layers: int,
        source: Source,
        send: Callable[[bytes, Message], None],
    ) -> None:
        self._layers, self._paging = layers, scheduler.paging
        self._scheduler, self._max_model_len, self._source, self._send = scheduler, max_model_len, source, send
        self.ledger: Ledger[Lease] = Ledger(self._release)
        self.link = LinkRate()

    @property
    def unmoved_blocks(self) -> int:
        return sum([self._blocks_to_move(lease) for lease in self.ledger.entries.values()])

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        self.ledger.heard(caller, now)
        match message:
            case Prefill() if self.ledger.is_new(message.attempt):
                self._open(caller, message)
            case Confirm():
                return self._confirm(caller, message, now)
            case Release():
                return self.ledger.release(caller, message.attempt)
            case Heartbeat():
                self._send(caller, self.ledger.reconcile(caller, message))
                # No later offer would make up for a last one that was lost.
                for lease in self.ledger.entries.values():
                    if lease.caller == caller and lease.sample and lease.offer:
                        self._send(caller, lease.offer)
            case _:
                return False
        return True

    def on_launch(self, step: Step) -> Callable[[int], None] | None:
        """Returns what to call when so many of the step's layers are complete."""
        for lease, chunk in self._leased(step):
            # Before the step, so that every rank knows of it before any offer can be taken up.
            if (slots := [lease.sequence.slot] * self._ends_state(chunk)) or chunk.fresh:
                self._source.grant(lease.sequence.id, self._written(lease)[lease.first_block :], slots)
        return partial(self._on_layers, step)

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None:
        samples = {output.sequence: output.sample for output in outputs}
        for output in outputs:
            if output.finish_reason == "error":  # the fault may be this worker's, so the decode worker tries too
                logger.warning("failed", extra={"request": output.sequence.id})
                self._send((lease := self.ledger.entries[output.sequence.id]).caller, Missing([output.sequence.id]))
                self._release(lease)
        for lease, chunk in self._leased(step):
            lease.sample, lease.computed_at = samples.get(lease.sequence), now
            slot = lease.sequence.slot if self._ends_state(chunk) else None
            self._offer(lease, self._end_block(chunk), self._end_block(chunk), 0, slot)
            self._answer(lease)

    def on_tick(self, now: float) -> None:
        self.ledger.drop_silent(now)

    def _open(self, caller: bytes, message: Prefill) -> None:
        sequence = Sequence(message.attempt, message.job)
        sequence.max_len = len(sequence.tokens) + 1  # so it never grows, and is never preempted
        if sequence.max_len > self._max_model_len:
            self._send(caller, Missing([message.attempt]))
            return
        logger.info("prefilling %d tokens", len(sequence.tokens), extra={"request": sequence.id})
        self._scheduler.submit(sequence)
        self._scheduler.pin(sequence)
        self.ledger.add(caller, message.attempt, Lease(caller, sequence, message.first_block))

    def _leased(self, step: Step) -> list[tuple[Lease, Chunk]]:
        leases = [(self.ledger.entries.get(chunk.sequence.id), chunk) for chunk in step]
        return [(lease, chunk) for lease, chunk in leases if lease and lease.sequence is chunk.sequence]

    def _on_layers(self, step: Step, layers: int) -> None:
        for lease, chunk in self._leased(step):
            if layers == self._layers:
                if not self._ends_state(chunk):  # whose own layers are not counted
                    self._offer(lease, self._end_block(chunk), self._end_block(chunk), 0)
            # A piece is as much as one layer of a full step, so a small chunk goes in few pieces or in one.
            elif layers % -(-self._scheduler.token_budget // chunk.count) == 0:
                self._offer(lease, self._paging.whole(chunk.start), self._end_block(chunk), layers)

    def _ends_state(self, chunk: Chunk) -> bool:
        return bool(self._paging.state) and chunk.samples

    def _blocks_to_move(self, lease: Lease) -> int:
        return max(self._paging.count_written(lease.sequence.max_len - 1) - lease.first_block, 0) + self._paging.state

    def _end_block(self, chunk: Chunk) -> int:
        # A partial block is offered only when it is the last, and so will not change again.
        return (self._paging.count_written if chunk.samples else self._paging.whole)(chunk.start + chunk.count)

    def _written(self, lease: Lease) -> list[int]:
        return self._paging.written(lease.sequence.blocks, lease.sequence.tail, lease.sequence.max_len - 1)

    def _offer(self, lease: Lease, complete: int, end: int, layers: int, slot: int | None = None) -> None:
        first, latest = lease.first_block, lease.offer
        offer = Offer(lease.sequence.id, self._written(lease)[first:end], max(complete - first, 0), layers, slot)
        # News of a step's layers may come after that of its end.
        if offer.blocks and (latest is None or (offer.complete, offer.layers) > (latest.complete, latest.layers)):
            lease.offer = offer
            self._send(lease.caller, offer)

    def _confirm(self, caller: bytes, question: Confirm, now: float) -> bool:
        if (lease := self.ledger.find(caller, question.attempt)) is None:
            self._send(caller, Missing([question.attempt]))
        elif lease.asked_at is None:
            lease.asked_at = now
            self.link.observe(self._blocks_to_move(lease), question.link_s, now)
            self._answer(lease)
            return True
        return False

    def _answer(self, lease: Lease) -> None:
        if lease.sample and lease.asked_at is not None:
            sequence, held_s = lease.sequence, lease.asked_at - lease.computed_at
            self._send(lease.caller, Confirmed(sequence.id, lease.sample, sequence.cached_tokens, held_s))
            self._release(lease)

    def _release(self, lease: Lease) -> None:
        self.ledger.remove(lease.sequence.id)
        self._source.revoke(lease.sequence.id)
        self._scheduler.release(lease.sequence)
        self._scheduler.unpin(lease.sequence)
