"""The transfer agents and offload workers of all of a worker's ranks, as one. A call succeeds only if all do."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

import msgspec

from disagg.config.errors import DisaggError
from disagg.engine.executor import Executor
from disagg.engine.runner import Runner
from disagg.kvcache.shipment import BlockCopy
from disagg.offload.worker import OffloadCommand, OffloadWorker
from disagg.protocol.identity import Role
from disagg.protocol.messages import Export
from disagg.transfer.agent import (
    Choice,
    Connect,
    Disconnect,
    Grant,
    Open,
    Pull,
    Revoke,
    TransferAgent,
    TransferCommand,
    answer_after,
)
from disagg.transfer.interface import TransferError

Answer = TypeVar("Answer")
Command = TransferCommand | OffloadCommand


class RankAgents:
    """One rank's agent and offload worker for each storage. A message is the storage's index and a command."""

    def __init__(self, runner: Runner) -> None:
        self._agents = [TransferAgent(storage, runner.kernels) for storage in runner.storages]
        self._offloaders = [OffloadWorker(storage) for storage in runner.storages]
        self._decode = msgspec.msgpack.Decoder(tuple[int, Command]).decode

    def handle(self, encoded: bytes) -> Future[bytes]:
        storage, command = self._decode(encoded)
        if isinstance(command, TransferCommand):
            return self._agents[storage].handle(command)
        done = self._offloaders[storage].handle(command)
        return answer_after([done], done.result)


class Ranks:
    """Answers come storage by storage, and for each storage rank by rank."""

    def __init__(self, executor: Executor) -> None:
        self._storages, self._followers = executor.runner.storages, executor.followers
        self._own, self._num_ranks = RankAgents(executor.runner), self._storages[0].layout.shard[1]
        self._siblings: str | None = None  # names the link among ranks that hold the same heads, and its grant
        self.exports: list[Export] = []

    async def open(self, role: Role, transport: str, host: str, port: int) -> None:
        relays = role == "decode" and any(self._num_ranks > storage.layout.heads for storage in self._storages)
        ports = [port + index * self._num_ranks if port else 0 for index in range(len(self._storages))]
        commands = [(index, Open(transport, host, own, relays or role == "prefill")) for index, own in enumerate(ports)]
        try:
            self.exports = await self._gather(self._send(commands), Export)
            if relays:
                self._siblings = secrets.token_hex(16)
                self.grant(self._siblings, {i: list(range(own.num_blocks)) for i, own in enumerate(self._storages)})
                await self.connect(self._siblings, host, self.exports, siblings=True)
        except TransferError as error:
            raise DisaggError(str(error)) from None

    def grant(self, name: str, blocks: Mapping[int, list[int]]) -> None:
        """Let these blocks of each storage be read. Every rank has taken this in before it starts a later step."""
        self._send([(storage, Grant(name, own)) for storage, own in blocks.items()])

    def revoke(self, name: str) -> None:
        self._send_to_all(Revoke(name))

    def connect(
        self, link: str, host: str, exports: list[Export], siblings: bool = False
    ) -> asyncio.Task[list[list[Choice]]]:
        each = len(exports) // len(self._storages)  # the peer's ranks
        parts = [exports[index * each : (index + 1) * each] for index in range(len(self._storages))]
        commands = [(index, Connect(link, host, own, siblings)) for index, own in enumerate(parts)]
        return asyncio.create_task(self._gather(self._send(commands), list[Choice]))

    def disconnect(self, link: str) -> None:
        self._send_to_all(Disconnect(link))

    def command(self, command: OffloadCommand, kind: type[Answer]) -> asyncio.Task[list[Answer]]:
        return asyncio.create_task(self._gather(self._send_to_all(command), kind))

    def pull(self, link: str, grant: str, copies: list[BlockCopy]) -> asyncio.Task[Counter[str]]:
        """The bytes that came from the peer, by transport. However it ends, no rank writes any more afterwards."""
        return asyncio.create_task(self._relay(copies, self._start_pull(link, grant, copies)))

    async def _relay(self, copies: list[BlockCopy], from_peer: list[Future[bytes]]) -> Counter[str]:
        received = await self._gather(from_peer, dict[str, int])
        if name := self._siblings:
            relayed = [copy._replace(theirs=copy.ours) for copy in copies]
            await self._gather(self._start_pull(name, name, relayed), dict[str, int])
        return sum(map(Counter, received), Counter())

    def _start_pull(self, link: str, grant: str, copies: list[BlockCopy]) -> list[Future[bytes]]:
        return self._send(
            [(c.storage, Pull(link, grant, c.theirs, c.ours, (c.layers.start, c.layers.stop))) for c in copies]
        )

    def _send_to_all(self, command: Command) -> list[Future[bytes]]:
        return self._send([(storage, command) for storage in range(len(self._storages))])

    def _send(self, commands: Sequence[tuple[int, Command]]) -> list[Future[bytes]]:
        answers = []
        for encoded in map(msgspec.msgpack.encode, commands):
            others = self._followers.call(encoded) if self._followers else []
            answers += [self._own.handle(encoded), *others]
        return answers

    @staticmethod
    async def _gather(answers: list[Future[bytes]], kind: type[Answer]) -> list[Answer]:
        decoded = []
        for answer in await asyncio.gather(*map(asyncio.wrap_future, answers), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise TransferError(str(answer))
            decoded.append(msgspec.msgpack.decode(answer, type=kind))
        return decoded
