"""A worker's process on a machine other than its first. It starts that machine's ranks, and relays their messages.

It imports no torch, and makes no decisions. Its HTTP port has only the probes.
"""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress

import msgspec
import zmq
from aiohttp import web
from zmq.utils.monitor import recv_monitor_message

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings, NodeSettings
from disagg.engine.ranks import machine_link as link
from disagg.engine.ranks.machine_link import Join, Joined, Relayed, State
from disagg.engine.ranks.pipe import Ended, Pipe, Setup, start_ranks
from disagg.net.curve import secure_caller
from disagg.net.listen import authority
from disagg.net.serving import serve_http, until_first

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_MS = 3000


class OtherMachine:
    def __init__(self, role: str, model: str, engine: EngineSettings, nodes: NodeSettings, secret: str) -> None:
        self._model, self._engine, self._nodes, self._secret = model, engine, nodes, secret
        self._join = Join(nodes.node_rank, link.shared_flags(role, nodes, engine))
        self._context = link.lasting_context()
        self._outbox = link.Outbox(self._context)
        self._state, self._is_stopping = State(), False  # the worker's, and this machine's own
        self._ranks_group: int | None = None
        self._rank_error: str | None = None

    async def run(self, http: socket.socket, stopping: asyncio.Event) -> None:
        """Serve until the worker ends. If `stopping` is set, the whole worker drains first."""
        app = web.Application()
        for path in ("/health", "/ready"):
            app.router.add_get(path, self._report)
        logger.info("machine %d answers probes on port %d", self._nodes.node_rank, http.getsockname()[1])
        try:
            async with serve_http(app, http):
                await until_first(asyncio.to_thread(self.follow, "disagg.worker.follower"), self._drain(stopping))
        finally:
            self.kill_ranks()

    def kill_ranks(self) -> None:
        if self._ranks_group:  # a rank that is frozen would not notice that its pipe had closed
            with suppress(ProcessLookupError):
                os.killpg(self._ranks_group, signal.SIGKILL)

    async def _drain(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        if self._ranks_group:
            logger.info("asking the worker to drain")
            self._is_stopping = True
            self._outbox.put(State(is_stopping=True))
            await asyncio.Future()

    async def _report(self, request: web.Request) -> web.Response:
        if request.path == "/ready" and (self._is_stopping or self._state.is_stopping):
            return web.Response(status=503, text="draining\n")
        if request.path == "/ready" and not self._state.is_ready:
            return web.Response(status=503, text="loading\n")
        return web.Response(text="ok\n")

    def follow(self, module: str) -> None:
        """Join the first machine, start ranks that run `module`, and relay their messages until the link breaks."""
        logger.info("joining the first machine at %s", authority(self._nodes.master_addr, self._nodes.master_port))
        while (joined := self._try_to_join()) is None:
            time.sleep(link.RETRY_S)
        connection, events, host = joined
        pipes, poller = self._start_ranks(module, host), zmq.Poller()
        for each in (connection, events, self._outbox.reader):
            poller.register(each, zmq.POLLIN)
        while events not in (ready := dict(poller.poll())) or connection in ready:
            if self._outbox.reader in ready:
                with suppress(zmq.Again):  # the link has broken, as the next event will say
                    connection.send(self._outbox.reader.recv(), zmq.DONTWAIT)
            match link.decode(connection.recv()) if connection in ready else None:
                case Relayed(message):
                    for pipe in pipes:
                        pipe.send(message)
                case State() as state:
                    self._state = state
        if not (self._is_stopping or self._state.is_stopping):
            raise DisaggError(self._rank_error or "the first machine's worker has ended or cannot be reached")

    def _try_to_join(self) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes], str] | None:
        """Return the link, a socket that is readable once it has broken, and this machine's address."""
        master, host = link.find_route(self._nodes)  # each time, since a new Pod has a new address
        connection, address = (
            link.open_link(self._context, zmq.DEALER, master),
            authority(master, self._nodes.master_port),
        )
        connection.connect_timeout = _CONNECT_TIMEOUT_MS
        secure_caller(connection, self._secret, link.FIRST, link.OTHER)
        endings = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        events = connection.get_monitor_socket(endings, f"inproc://events-{time.monotonic_ns()}")
        connection.connect(f"tcp://{address}")
        connection.send(link.encode(self._join))
        if connection in zmq.select([connection, events], [], [])[0]:
            answer = link.decode(connection.recv())
            assert isinstance(answer, Joined)
            if answer.refusal:
                raise DisaggError(answer.refusal)
            return connection, events, host
        if recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED:
            raise DisaggError(f"{address} hung up: check --master-port, and give both the same DISAGG_CLUSTER_SECRET")
        connection.disable_monitor()
        events.close(linger=0)
        connection.close()
        return None

    def _start_ranks(self, module: str, host: str) -> list[Pipe]:
        machines, count = self._nodes.nnodes, self._engine.tensor_parallel_size // self._nodes.nnodes
        first = self._nodes.node_rank * count
        setup = Setup(self._model, self._engine.model_dump_json(), 1, first, machines=machines, host=host)
        logger.info("joined, as ranks %d to %d on %s", first, first + count - 1, host)
        self._ranks_group, pipes = start_ranks(module, count, setup, own_group=True)
        for rank, pipe in pipes.items():
            threading.Thread(target=self._relay, args=(rank, pipe), name="rank-reader", daemon=True).start()
        return list(pipes.values())

    def _relay(self, rank: int, pipe: Pipe) -> None:
        last = b""
        for last in pipe:
            self._outbox.put(Relayed(last))
        ended = Ended.of(rank)
        with suppress(msgspec.DecodeError):  # its last message may say why
            ended = msgspec.msgpack.decode(last, type=Ended)
        self._rank_error = self._rank_error or ended.reason
        self._outbox.put(Relayed(link.encode(ended)))
