"""The docks of all of a worker's ranks, as one. A call succeeds only if it does on every rank."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from disagg.config.errors import DisaggError
from disagg.engine.engine import Engine
from disagg.protocol.identity import Role
from disagg.protocol.messages import Export
from disagg.transfer.dock import Choice, Connect, Disconnect, Dock, Grant, Open, Order, Pull, Revoke
from disagg.transfer.interface import TransferError

Answer = TypeVar("Answer")


class Docks:
    """One rank's: one for each group of layers, whose number is an order's first byte."""

    def __init__(self, engine: Engine) -> None:
        self._docks = [Dock(storage, engine.runner.kernels) for storage in engine.runner.storages.values()]

    def handle(self, encoded: bytes) -> Future[bytes]:
        return self._docks[encoded[0]].handle(encoded[1:])


class Transfers:
    """Orders speak of the whole cache, whose layers are those of its groups end to end. Answers come group by group."""

    def __init__(self, engine: Engine) -> None:
        self._groups = engine.runner.cache.groups
        self._most_blocks = max(storage.num_blocks for storage in engine.runner.storages.values())
        self._docks, self._followers = Docks(engine), engine.followers
        self._siblings: str | None = None  # the link among ranks that hold the same heads, and its grant
        self.exports: list[Export] = []

    async def open(self, role: Role, transport: str, host: str, port: int) -> None:
        relays = role == "decode" and any(layout.shard[1] > layout.heads for layout in self._groups)
        try:
            self.exports = await self._gather(
                self._send(Open(transport, host, port, relays or role == "prefill")), Export
            )
            if relays:
                self._siblings = secrets.token_hex(16)
                self.grant(self._siblings, range(self._most_blocks), range(self._most_blocks))
                await self._gather(self._send(Connect(self._siblings, host, self.exports, siblings=True)), list[Choice])
        except TransferError as error:
            raise DisaggError(str(error)) from None

    def grant(self, name: str, blocks: Iterable[int], slots: Iterable[int] = ()) -> None:
        """Every rank has taken this in before it starts any later step."""
        self._send(Grant(name, list(blocks), list(slots)))

    def revoke(self, name: str) -> None:
        self._send(Revoke(name))

    def connect(self, link: str, host: str, exports: list[Export]) -> asyncio.Task[list[list[Choice]]]:
        return self.order(Connect(link, host, exports, siblings=False), list[Choice])

    def order(self, order: Order, kind: type[Answer]) -> asyncio.Task[list[Answer]]:
        """Each rank's answer, once all have given one."""
        return asyncio.create_task(self._gather(self._send(order), kind))

    def disconnect(self, link: str) -> None:
        self._send(Disconnect(link))

    def pull(self, order: Pull) -> asyncio.Task[Counter[str]]:
        """The bytes that came from the peer, by transport. It ends, in whatever way, when no rank will write more."""
        return asyncio.create_task(self._relay(order, self._send(order)))

    async def _relay(self, order: Pull, first_leg: list[Future[bytes]]) -> Counter[str]:
        received = await self._gather(first_leg, dict[str, int])
        if name := self._siblings:
            await self._gather(self._send(Pull(name, name, order.ours, order.ours, order.layers)), dict[str, int])
        return sum(map(Counter, received), Counter())

    def _send(self, order: Order) -> list[Future[bytes]]:
        answers = []
        for group in range(len(self._groups)):
            if own := self._for_group(order, group):
                encoded = bytes([group]) + msgspec.msgpack.encode(own)
                others = self._followers.call(encoded) if self._followers else []
                answers += [self._docks.handle(encoded), *others]
        return answers

    def _for_group(self, order: Order, group: int) -> Order | None:
        layout = self._groups[group]
        match order:
            case Open():
                return replace(order, port=order.port and order.port + group * layout.shard[1])
            case Connect():
                own = [e for e in order.exports if (e.layout.owner, e.layout.kind) == (layout.owner, layout.kind)]
                return replace(order, exports=own)
            case Pull():
                before = sum(other.layers for other in self._groups[:group])
                first, end = (min(max(layer - before, 0), layout.layers) for layer in order.layers)
                return replace(order, layers=(first, end)) if first < end else None
        return order

    @staticmethod
    async def _gather(answers: list[Future[bytes]], kind: type[Answer]) -> list[Answer]:
        decoded = []
        for answer in await asyncio.gather(*map(asyncio.wrap_future, answers), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise TransferError(str(answer))
            decoded.append(msgspec.msgpack.decode(answer, type=kind))
        return decoded
