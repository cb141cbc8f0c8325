"""The prefill worker's end of the hand-off. Plain Python, with no tensors, I/O or clock."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output, Sequence, Step
from disagg.protocol.messages import Confirm, Confirmed, Heartbeat, Message, Missing, Offer, Prefill, Release
from disagg.protocol.sampling import Sample
from disagg.worker.ledger import Ledger


class Source(Protocol):
    """The transport's side that lets blocks be read."""

    def grant(self, name: str, blocks: Iterable[int]) -> None: ...

    def revoke(self, name: str) -> None: ...


@dataclass(slots=True)
class Lease:
    caller: bytes
    sequence: Sequence
    first_block: int
    offered: int  # blocks, counted from the sequence's first
    sample: Sample | None = None  # once the whole prompt is computed


class Leases:
    """A lease pins its sequence's blocks from the request until it is confirmed, released or no longer renewed."""

    def __init__(
        self, scheduler: Scheduler, max_model_len: int, source: Source, send: Callable[[bytes, Message], None]
    ) -> None:
        self._scheduler, self._max_model_len, self._source, self._send = scheduler, max_model_len, source, send
        self.ledger: Ledger[Lease] = Ledger(self._release)

    def on_message(self, caller: bytes, message: Message, now: float) -> None:
        self.ledger.heard(caller, now)
        match message:
            case Prefill() if message.attempt not in self.ledger.entries:
                self._open(caller, message)
            case Confirm():
                self._confirm(caller, message.attempt)
            case Release() if lease := self.ledger.find(caller, message.attempt):
                self._release(lease)
            case Heartbeat():
                self._send(caller, self.ledger.reconcile(caller, message))
                # No later offer would make up for a last one that was lost.
                for lease in self.ledger.entries.values():
                    if lease.caller == caller and lease.sample:
                        self._offer(lease)

    def on_step(self, step: Step, outputs: list[Output]) -> None:
        samples = {output.sequence: output.sample for output in outputs}
        for chunk in step:
            sequence = chunk.sequence
            if (lease := self.ledger.entries.get(sequence.id)) is None or lease.sequence is not sequence:
                continue
            lease.sample = samples.get(sequence)
            # A partial block is offered only when it is the last, and so will not change again.
            ready = len(sequence.blocks) if lease.sample else sequence.computed // self._scheduler.block_size
            if ready > lease.offered:
                self._source.grant(sequence.id, sequence.blocks[lease.offered : ready])
                lease.offered = ready
                self._offer(lease)

    def on_tick(self, now: float) -> None:
        self.ledger.drop_silent(now)

    def _open(self, caller: bytes, message: Prefill) -> None:
        sequence = Sequence(message.attempt, message.job)
        sequence.max_len = len(sequence.tokens) + 1  # so it never grows, and is never preempted
        if sequence.max_len > self._max_model_len:
            self._send(caller, Missing([message.attempt]))
            return
        self._scheduler.submit(sequence)
        self._scheduler.pin(sequence)
        self.ledger.add(caller, message.attempt, Lease(caller, sequence, message.first_block, message.first_block))

    def _offer(self, lease: Lease) -> None:
        self._send(lease.caller, Offer(lease.sequence.id, lease.sequence.blocks[lease.first_block : lease.offered]))

    def _confirm(self, caller: bytes, attempt: str) -> None:
        if (lease := self.ledger.find(caller, attempt)) is None:
            self._send(caller, Missing([attempt]))
        elif lease.sample:
            self._send(caller, Confirmed(attempt, lease.sample, lease.sequence.cached_tokens))
            self._release(lease)

    def _release(self, lease: Lease) -> None:
        self.ledger.remove(lease.sequence.id)
        self._source.revoke(lease.sequence.id)
        self._scheduler.release(lease.sequence)
        self._scheduler.unpin(lease.sequence)
