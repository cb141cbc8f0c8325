"""The decode role, wired to its sockets and its transport."""

import asyncio
import logging
import time
from collections import Counter
from functools import partial

from disagg.decode.attempts import Attempts
from disagg.decode.link import PrefillLink
from disagg.engine.sequence import Sequence, State
from disagg.engine.step import Step
from disagg.kvcache.shipment import BlockCopy
from disagg.protocol.messages import Message, Peer, Prefill
from disagg.worker.gauges import Handoffs
from disagg.worker.worker import WorkerContext

logger = logging.getLogger(__name__)


class DecodeRole:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._links: dict[Peer, PrefillLink] = {}
        self._copies: set[asyncio.Task[Counter[str]]] = set()  # the loop holds tasks only weakly
        layout = context.scheduler.cache.layout.storages[0]
        self._layer_bytes = layout.block_bytes // layout.layers  # of one block
        self._attempts = Attempts(context.scheduler, context.info.card.max_model_len, self)
        self.handoffs: Handoffs = self._attempts
        self.on_message, self.on_step = self._attempts.on_message, self._attempts.on_step

    def on_launch(self, step: Step) -> None:
        pass

    def on_tick(self, now: float) -> None:
        self._attempts.on_tick(now)
        for peer, link in list(self._links.items()):
            link.renew(self._attempts.leases(peer), now)

    def to_router(self, router: bytes, message: Message) -> None:
        self._context.send(router, message)

    def to_prefill(self, peer: Peer, message: Message) -> None:
        if peer not in self._links and isinstance(message, Prefill):
            self._links[peer] = PrefillLink(
                peer, self._context, partial(self._on_prefill_message, peer), partial(self._on_lost, peer)
            )
        if link := self._links.get(peer):
            link.send(message)

    def copy(self, sequence: Sequence, peer: Peer, copies: list[BlockCopy]) -> None:
        self._copies.add(copy := self._context.ranks.pull(self._links[peer].name, sequence.id, copies))
        copy.add_done_callback(partial(self._on_copied, sequence))

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        return blocks * layers * self._layer_bytes >= self._links[peer].least_bytes

    def committed(self, exposed_s: float) -> None:
        self._context.metrics.exposed.observe(exposed_s)

    def fell_back(self, attempt: str, reason: str) -> None:
        logger.warning("prefilling here, as the hand-off failed: %s", reason, extra={"request": attempt})
        self._context.metrics.fallbacks.labels(reason).inc()

    def _on_copied(self, sequence: Sequence, copy: asyncio.Task[Counter[str]]) -> None:
        self._copies.remove(copy)
        if error := copy.exception():
            if sequence.state is State.RESERVED:
                logger.warning("a copy failed: %s", error, extra={"request": sequence.id})
        else:
            for transport, size in copy.result().items():
                self._context.metrics.received_bytes.labels(transport).inc(size)
        self._attempts.on_copied(sequence, error is None, time.monotonic())
        self._context.wake()

    def _on_prefill_message(self, peer: Peer, message: Message) -> bool:
        self._context.wake()
        return self._attempts.on_prefill_message(peer, message, time.monotonic())

    def _on_lost(self, peer: Peer, reason: str, explanation: str) -> None:
        logger.warning("%s %s", peer.id, explanation)
        self._links.pop(peer).close()
        self._attempts.on_prefill_lost(peer, reason)
        self._context.wake()
