"""A worker's connection to one peer that it takes KV from: the handshake, the choice of transport, then messages."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable

from disagg.kvcache.shipment import BlockCopy
from disagg.net.channel import Caller
from disagg.protocol.messages import SILENCE_LIMIT_S, Export, Heartbeat, Hello, Message, Peer, Welcome
from disagg.transfer.agent import Choice
from disagg.transfer.interface import TransferError
from disagg.worker.worker import WorkerContext

logger = logging.getLogger(__name__)


class PeerLink:
    """It asks nothing of the peer until a transport works, and ends by calling `on_lost(reason, explanation)`."""

    def __init__(
        self,
        peer: Peer,
        context: WorkerContext,
        on_message: Callable[[Message], bool],
        on_lost: Callable[[str, str], None],
    ) -> None:
        self._name, self._host_name = secrets.token_hex(8), secrets.token_hex(8)  # to its pools and its host tier
        self.least_bytes, self.least_block_bytes, self.used_at = 0, 0, time.monotonic()
        self._peer, self._identity, self._ranks = peer, context.info.identity, context.ranks
        self._on_message, self._on_lost = on_message, on_lost
        self._held: list[Message] | None = []  # None once it is connected
        self._connecting: asyncio.Task[list[list[Choice]]] | None = None
        self._connecting_host: asyncio.Task[list[list[Choice]]] | None = None
        self._closed = False
        self._heard_at = time.monotonic()
        self._caller = Caller(
            context.wire,
            peer.host,
            peer.control_port,
            self._receive,
            lambda: on_lost("unreachable", "cannot be reached"),
        )
        self._hello = Hello(self._identity, reads_stripes=True)
        self._caller.send(self._hello)

    def send(self, message: Message) -> None:
        self.used_at = time.monotonic()
        if self._held is None:
            self._caller.send(message)
        else:
            self._held.append(message)

    def pull(self, lease: str, copies: list[BlockCopy], host: list[Export] | None = None) -> asyncio.Task[Counter[str]]:
        """Copy from the peer's pools, or from its `host` tier, to which it connects the first time."""
        if host is None:
            return self._ranks.pull(self._name, lease, copies)
        if self._connecting_host is None:
            self._connecting_host = self._ranks.connect(self._host_name, self._peer.host, host, is_host_tier=True)
        return asyncio.create_task(self._pull_from_host(self._connecting_host, lease, copies))

    def renew(self, leases: list[str], now: float) -> None:
        if now - self._heard_at > SILENCE_LIMIT_S:
            self._on_lost("unreachable", f"has said nothing for {SILENCE_LIMIT_S:.0f} s")
        else:
            self._caller.send(Heartbeat(leases) if self._held is None else self._hello)

    def close(self) -> None:
        self._closed = True
        self._caller.close()
        self._ranks.disconnect(self._name)
        self._ranks.disconnect(self._host_name)

    async def _pull_from_host(
        self, connecting: asyncio.Task[list[list[Choice]]], lease: str, copies: list[BlockCopy]
    ) -> Counter[str]:
        try:
            await connecting
        except TransferError:
            if self._connecting_host is connecting:  # the next fetch tries again
                self._connecting_host = None
                self._ranks.disconnect(self._host_name)
            raise
        if self._closed:
            raise TransferError("the link was closed")
        return await self._ranks.pull(self._host_name, lease, copies)

    def _receive(self, message: Message) -> bool:
        self._heard_at = time.monotonic()
        if not isinstance(message, Welcome):
            return self._held is None and self._on_message(message)
        if message.worker != self._peer.id:
            self._on_lost("unreachable", f"has been replaced by {message.worker}")
        elif mismatch := self._identity.mismatch(message.identity):
            self._on_lost("incompatible", mismatch)
        elif self._connecting is None:
            self._connecting = self._ranks.connect(self._name, self._peer.host, message.exports)
            self._connecting.add_done_callback(self._on_connected)
        return True

    def _on_connected(self, connecting: asyncio.Task[list[list[Choice]]]) -> None:
        if (error := connecting.exception()) and not self._closed:
            self._on_lost("no_transport", f"cannot be read, since {error}")
        if self._closed:
            return
        for choice in {choice for choices in connecting.result() for choice in choices}:
            passed_over = f" (not {choice.passed_over})" if choice.passed_over else ""
            logger.info("KV from %s comes by %s%s", self._peer.id, choice.transport, passed_over)
            self.least_bytes = max(self.least_bytes, choice.least_bytes)
            self.least_block_bytes = max(self.least_block_bytes, choice.least_block_bytes)
        held, self._held = self._held or [], None
        for message in held:
            self._caller.send(message)
