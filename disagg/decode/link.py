"""A decode worker's connection to one prefill worker: the handshake, then messages and blocks."""

import time
from collections.abc import Callable

from disagg.protocol.channel import Caller
from disagg.protocol.identity import Identity
from disagg.protocol.messages import SILENCE_LIMIT_S, Heartbeat, Hello, Message, Peer, Welcome
from disagg.transfer.staging import Staging
from disagg.transfer.tcp import TcpLink


class PrefillLink:
    """`on_lost(reason, explanation)` is the link's end. Nothing is asked of the peer until it has proved to match."""

    def __init__(
        self,
        peer: Peer,
        identity: Identity,
        staging: Staging,
        on_message: Callable[[Message], None],
        on_lost: Callable[[str, str], None],
    ) -> None:
        self._peer, self._identity, self._staging = peer, identity, staging
        self._on_message, self._on_lost = on_message, on_lost
        self._held: list[Message] = []
        self._heard_at = time.monotonic()
        self.transport: TcpLink | None = None
        self._caller = Caller(
            peer.host, peer.control_port, self._receive, lambda: on_lost("unreachable", "cannot be reached")
        )
        self._caller.send(Hello(identity))

    def send(self, message: Message) -> None:
        if self.transport is None:
            self._held.append(message)
        else:
            self._caller.send(message)

    def renew(self, leases: list[str], now: float) -> None:
        if now - self._heard_at > SILENCE_LIMIT_S:
            self._on_lost("unreachable", f"has said nothing for {SILENCE_LIMIT_S:.0f} s")
        else:
            self._caller.send(Heartbeat(leases) if self.transport else Hello(self._identity))

    def close(self) -> None:
        self._caller.close()
        if self.transport is not None:
            self.transport.close()

    def _receive(self, message: Message) -> None:
        self._heard_at = time.monotonic()
        if not isinstance(message, Welcome):
            self._on_message(message)
        elif message.worker != self._peer.id:
            self._on_lost("unreachable", f"has been replaced by {message.worker}")
        elif mismatch := self._identity.mismatch(message.identity):
            self._on_lost("incompatible", mismatch)
        elif self.transport is None:
            self.transport = TcpLink(self._staging, self._peer.host, message.transfer_port)
            for held in self._held:
                self._caller.send(held)
            self._held.clear()
