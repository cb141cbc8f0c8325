"""The decode role, wired to its sockets and its transport."""

import asyncio
import logging
import time
from collections import Counter
from functools import partial

from disagg.decode.attempts import Attempts
from disagg.decode.link import PrefillLink
from disagg.engine.sequence import Sequence, State, Step
from disagg.protocol.messages import Message, Peer, Prefill
from disagg.transfer.dock import Pull
from disagg.worker.gauges import Handoffs
from disagg.worker.worker import Facilities

logger = logging.getLogger(__name__)


class DecodeRole:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities = facilities
        self._links: dict[Peer, PrefillLink] = {}
        self._copies: set[asyncio.Task[Counter[str]]] = set()  # the loop holds tasks only weakly
        self._layout, max_len = facilities.info.identity.cache, facilities.info.card.max_model_len
        scheduler = facilities.engine.scheduler
        self._attempts = Attempts(scheduler, max_len, self._layout.layers, self, self._layout.state_layers)
        self.handoffs: Handoffs = self._attempts
        self.on_message, self.on_step = self._attempts.on_message, self._attempts.on_step

    def on_launch(self, step: Step) -> None:
        pass

    def on_tick(self, now: float) -> None:
        self._attempts.on_tick(now)
        for peer, link in list(self._links.items()):
            link.renew(self._attempts.leases(peer), now)

    def to_router(self, router: bytes, message: Message) -> None:
        self._facilities.send(router, message)

    def to_prefill(self, peer: Peer, message: Message) -> None:
        if peer not in self._links and isinstance(message, Prefill):
            self._links[peer] = PrefillLink(
                peer, self._facilities, partial(self._on_prefill_message, peer), partial(self._on_lost, peer)
            )
        if link := self._links.get(peer):
            link.send(message)

    def copy(self, sequence: Sequence, peer: Peer, theirs: list[int], ours: list[int], layers: range) -> None:
        order = Pull(self._links[peer].name, sequence.id, theirs, ours, (layers.start, layers.stop))
        self._copies.add(copy := self._facilities.transfers.pull(order))
        copy.add_done_callback(partial(self._on_copied, sequence))

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        return blocks * layers * self._layout.block_bytes // self._layout.layers >= self._links[peer].least_bytes

    def committed(self, exposed_s: float) -> None:
        self._facilities.metrics.exposed.observe(exposed_s)

    def fell_back(self, attempt: str, reason: str) -> None:
        logger.warning("prefilling here, as the hand-off failed: %s", reason, extra={"request": attempt})
        self._facilities.metrics.fallbacks.labels(reason).inc()

    def _on_copied(self, sequence: Sequence, copy: asyncio.Task[Counter[str]]) -> None:
        self._copies.remove(copy)
        if error := copy.exception():
            if sequence.state is State.RESERVED:
                logger.warning("a copy failed: %s", error, extra={"request": sequence.id})
        else:
            for transport, size in copy.result().items():
                self._facilities.metrics.received_bytes.labels(transport).inc(size)
        self._attempts.on_copied(sequence, error is None, time.monotonic())
        self._facilities.wake()

    def _on_prefill_message(self, peer: Peer, message: Message) -> bool:
        self._facilities.wake()
        return self._attempts.on_prefill_message(peer, message, time.monotonic())

    def _on_lost(self, peer: Peer, reason: str, explanation: str) -> None:
        logger.warning("%s %s", peer.id, explanation)
        self._links.pop(peer).close()
        self._attempts.on_prefill_lost(peer, reason)
        self._facilities.wake()
