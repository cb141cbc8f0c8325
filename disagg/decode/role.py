"""The decode role, wired to its sockets and its transport."""

import asyncio
import logging
import time
from concurrent.futures import Future
from functools import partial

from disagg.decode.attempts import Attempt, Attempts
from disagg.decode.link import PrefillLink
from disagg.protocol.messages import Message, Peer, Prefill
from disagg.worker.worker import Facilities

logger = logging.getLogger(__name__)


class DecodeRole:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities = facilities
        self._links: dict[Peer, PrefillLink] = {}
        self._attempts = Attempts(facilities.engine.scheduler, facilities.info.card.max_model_len, self)
        self.on_message, self.on_step = self._attempts.on_message, self._attempts.on_step

    def on_tick(self, now: float) -> None:
        self._attempts.on_tick(now)
        for peer, link in list(self._links.items()):
            link.renew(self._attempts.leases(peer), now)

    def to_router(self, router: bytes, message: Message) -> None:
        self._facilities.send(router, message)

    def to_prefill(self, peer: Peer, message: Message) -> None:
        if peer not in self._links and isinstance(message, Prefill):
            identity, staging = self._facilities.info.identity, self._facilities.staging
            self._links[peer] = PrefillLink(
                peer, identity, staging, partial(self._on_prefill_message, peer), partial(self._on_lost, peer)
            )
        if link := self._links.get(peer):
            link.send(message)

    def copy(self, attempt: Attempt, peer: Peer, theirs: list[int], ours: list[int]) -> None:
        transport = self._links[peer].transport
        assert transport is not None, "an offer follows the handshake"
        pieces = transport.pull(attempt.sequence.id, theirs, ours)
        everything = asyncio.gather(*map(asyncio.wrap_future, pieces), return_exceptions=True)
        everything.add_done_callback(lambda _: self._on_copied(attempt, pieces))

    def fell_back(self, attempt: str, reason: str) -> None:
        logger.warning("prefilling %s here, as its hand-off failed: %s", attempt, reason)
        self._facilities.metrics.fallbacks.labels(reason).inc()

    def _on_copied(self, attempt: Attempt, pieces: list[Future[int]]) -> None:
        errors = [piece.exception() for piece in pieces if not piece.cancelled()]
        arrived = [piece.result() for piece in pieces if not piece.cancelled() and piece.exception() is None]
        if any(errors) and attempt.handoff:
            logger.warning("a copy for %s failed: %s", attempt.sequence.id, next(filter(None, errors)))
        self._facilities.metrics.received_bytes.inc(sum(arrived))
        self._attempts.on_copied(attempt, len(arrived) == len(pieces))
        self._facilities.wake()

    def _on_prefill_message(self, peer: Peer, message: Message) -> None:
        self._attempts.on_prefill_message(peer, message, time.monotonic())
        self._facilities.wake()

    def _on_lost(self, peer: Peer, reason: str, explanation: str) -> None:
        logger.warning("%s %s", peer.id, explanation)
        self._links.pop(peer).close()
        self._attempts.on_prefill_lost(peer, reason)
        self._facilities.wake()
