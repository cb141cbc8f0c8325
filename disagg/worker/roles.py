"""Both ends of the hand-off, as one. A worker's role says only what work routers give it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from disagg.engine.forward import OnLayers
from disagg.engine.sequence import Output
from disagg.engine.step import Step
from disagg.protocol.messages import Heartbeat, Message
from disagg.worker.attempt_table import AttemptTable, reconcile
from disagg.worker.driver import StepObserver
from disagg.worker.gauges import Handoffs, LinkRate


class RoleHandler(StepObserver, Handoffs, Protocol):
    """How one end handles messages, steps and the passing of time."""

    tables: list[AttemptTable[Any]]

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        """Handle a message, and return whether it had any effect."""

    def on_tick(self, now: float) -> None: ...


class Roles:
    def __init__(self, handlers: Sequence[RoleHandler], send: Callable[[bytes, Message], None]) -> None:
        self._handlers, self._send = handlers, send
        self._tables = [table for handler in handlers for table in handler.tables]

    @property
    def is_busy(self) -> bool:
        return any(table.entries for table in self._tables)

    @property
    def link(self) -> LinkRate:
        """That of the end which had the last hand-off."""
        return max([handler.link for handler in self._handlers], key=lambda link: link.observed_at)

    @property
    def unmoved_bytes(self) -> int:
        return sum([handler.unmoved_bytes for handler in self._handlers])

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        if isinstance(message, Heartbeat):
            self._send(caller, reconcile(self._tables, caller, message))
        effects = [handler.on_message(caller, message, now) for handler in self._handlers]
        return any(effects) or isinstance(message, Heartbeat)

    def on_launch(self, step: Step) -> OnLayers | None:
        return next(filter(None, [handler.on_launch(step) for handler in self._handlers]), None)

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None:
        for handler in self._handlers:
            handler.on_step(step, outputs, now)

    def on_tick(self, now: float) -> None:
        for handler in self._handlers:
            handler.on_tick(now)
