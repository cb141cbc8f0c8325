"""The prefill role, wired to its transport."""

import logging
import socket

from disagg.prefill.leases import Leases
from disagg.protocol.messages import Hello, Message, Welcome
from disagg.transfer.tcp import TcpSource
from disagg.worker.worker import Facilities

logger = logging.getLogger(__name__)


class PrefillRole:
    def __init__(self, transfers: socket.socket, facilities: Facilities) -> None:
        self._info, self._send = facilities.info, facilities.send
        self._source = TcpSource(facilities.staging, transfers)
        self._leases = Leases(facilities.engine.scheduler, self._info.card.max_model_len, self._source, self._send)
        self.on_step, self.on_tick = self._leases.on_step, self._leases.on_tick

    def on_message(self, caller: bytes, message: Message, now: float) -> None:
        if not isinstance(message, Hello):
            self._leases.on_message(caller, message, now)
            return
        if mismatch := self._info.identity.mismatch(message.identity):
            logger.error("a decode worker %s", mismatch)
        # A stranger gets the answer too: from it, it learns how the two differ and asks for nothing.
        self._send(caller, Welcome(self._info.id, self._info.identity, self._source.port))
