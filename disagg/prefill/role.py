"""The prefill role, wired to its transports."""

import logging

from disagg.prefill.leases import Leases
from disagg.protocol.messages import Hello, Message, Welcome
from disagg.worker.gauges import Handoffs
from disagg.worker.worker import WorkerContext

logger = logging.getLogger(__name__)


class PrefillRole:
    def __init__(self, context: WorkerContext) -> None:
        self._info, self._send, self._ranks = context.info, context.send, context.ranks
        self._leases = leases = Leases(context.scheduler, self._info.card.max_model_len, self._ranks, self._send)
        self.handoffs: Handoffs = leases
        self.on_launch, self.on_step, self.on_tick = leases.on_launch, leases.on_step, leases.on_tick

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        if not isinstance(message, Hello):
            return self._leases.on_message(caller, message, now)
        if mismatch := self._info.identity.mismatch(message.identity):
            logger.error("a decode worker %s", mismatch)
        # An incompatible worker gets an answer too, from which it learns how the two differ.
        self._send(caller, Welcome(self._info.id, self._info.identity, [] if mismatch else self._ranks.exports))
        return True
