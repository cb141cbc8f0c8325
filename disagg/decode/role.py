"""The receiving end, wired to its sockets and its transports. Every worker runs it, whatever its role."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from disagg.decode.attempts import Attempts
from disagg.decode.fetches import Fetches
from disagg.decode.link import PeerLink
from disagg.decode.prefetches import Prefetches
from disagg.engine.sequence import Sequence
from disagg.engine.step import Step
from disagg.kvcache.shipment import BlockCopy
from disagg.protocol.messages import AskForIdle, Export, Fetch, Message, Peer, Prefill
from disagg.worker.attempt_table import AttemptTable
from disagg.worker.gauges import LinkRate
from disagg.worker.worker import WorkerContext

logger = logging.getLogger(__name__)

_MOST_IDLE_LINKS = 16  # each may have threads and staging buffers at both ends


class DecodeRole:
    def __init__(self, context: WorkerContext) -> None:
        self._context, cache = context, context.scheduler.cache
        self.name, self.now = secrets.token_hex(16), time.monotonic
        self._links: dict[Peer, PeerLink] = {}
        self._copies: set[asyncio.Task[Counter[str]]] = set()  # the loop holds tasks only weakly
        layout = cache.layout.storages[0]
        self._layer_bytes = layout.block_bytes // layout.layers  # of one block
        self._attempts = Attempts(context.scheduler, context.info.card.max_model_len, self, context.spans)
        self._fetches = Fetches(cache, context.tiers.recompute_s, self, context.spans)
        self._prefetches = Prefetches(cache, self._fetches, self, context.spans)
        context.prefix_sources.set_peers(self._fetches.load, self._fetches.link)
        self.tables: list[AttemptTable[Any]] = [self._attempts.table]
        self.link: LinkRate = self._attempts.link
        self.on_step = self._attempts.on_step
        self.keep_checkpoint, self.follow_move = self._prefetches.keep_checkpoint, self._prefetches.follow_move

    @property
    def unmoved_bytes(self) -> int:
        return self._attempts.unmoved_bytes + self._fetches.unmoved_bytes

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        return self._attempts.on_message(caller, message, now) or self._prefetches.on_message(caller, message)

    def on_launch(self, step: Step) -> None:
        pass

    def on_tick(self, now: float) -> None:
        self._attempts.on_tick(now)
        self._fetches.on_tick(now)
        self._prefetches.on_tick()
        leases = {peer: self._attempts.leases(peer) + self._fetches.leases(peer) for peer in self._links}
        idle = sorted([peer for peer, own in leases.items() if not own], key=lambda peer: -self._links[peer].used_at)
        for peer in idle[_MOST_IDLE_LINKS:]:
            self._links.pop(peer).close()
        for peer, link in list(self._links.items()):
            link.renew(self._attempts.leases(peer) + self._fetches.leases(peer), now)

    def to_router(self, router: bytes, message: Message) -> None:
        self._context.send(router, message)

    def to_peer(self, peer: Peer, message: Message) -> None:
        if isinstance(message, AskForIdle) and self._context.is_draining():
            return
        if peer not in self._links and isinstance(message, Prefill | Fetch | AskForIdle):
            self._links[peer] = PeerLink(
                peer, self._context, partial(self._on_peer_message, peer), partial(self._on_lost, peer)
            )
        if link := self._links.get(peer):
            link.send(message)

    def copy(self, sequence: Sequence, peer: Peer, copies: list[BlockCopy]) -> None:
        self.read(peer, sequence.id, copies, None, lambda ok: self._attempts.on_copied(sequence, ok, time.monotonic()))

    def read(
        self, peer: Peer, lease: str, copies: list[BlockCopy], host: list[Export] | None, done: Callable[[bool], None]
    ) -> None:
        self._copies.add(copy := self._links[peer].pull(lease, copies, host))
        copy.add_done_callback(partial(self._on_copied, peer, lease, done))

    def worth_copying(self, peer: Peer, blocks: int, layers: int) -> bool:
        link, block_bytes = self._links[peer], layers * self._layer_bytes
        return block_bytes >= link.least_block_bytes and blocks * block_bytes >= link.least_bytes

    def committed(self, exposed_s: float) -> None:
        self._context.metrics.exposed.observe(exposed_s)

    def fell_back(self, attempt: str, reason: str) -> None:
        logger.warning("prefilling here, as the hand-off failed: %s", reason, extra={"request": attempt})
        self._context.metrics.fallbacks.labels(reason).inc()

    def fetched(self, blocks: int) -> None:
        self._context.tiers.metrics.blocks.labels("peer", "loaded").inc(blocks)

    def fetch_failed(self, peer: Peer, reason: str) -> None:
        logger.warning("a fetch from %s failed: %s", peer.id, reason)
        self._context.metrics.failed_fetches.labels(reason).inc()

    def _on_copied(
        self, peer: Peer, lease: str, done: Callable[[bool], None], copy: asyncio.Task[Counter[str]]
    ) -> None:
        self._copies.remove(copy)
        if error := copy.exception():
            if lease in self._attempts.leases(peer) + self._fetches.leases(peer):
                logger.warning("a copy failed: %s", error, extra={"request": lease})
        else:
            for transport, size in copy.result().items():
                self._context.metrics.received_bytes.labels(transport).inc(size)
        done(error is None)
        self._context.wake()

    def _on_peer_message(self, peer: Peer, message: Message) -> bool:
        self._context.wake()
        effects = [
            self._attempts.on_prefill_message(peer, message, time.monotonic()),
            self._fetches.on_peer_message(peer, message),
            self._prefetches.on_peer_message(peer, message),
        ]
        return any(effects)

    def _on_lost(self, peer: Peer, reason: str, explanation: str) -> None:
        logger.warning("%s %s", peer.id, explanation)
        self._links.pop(peer).close()
        self._prefetches.on_peer_lost(peer)
        self._attempts.on_prefill_lost(peer, reason)
        self._fetches.on_peer_lost(peer, reason)
        self._context.wake()
