"""The first machine's end of the links to a worker's other machines."""

import ipaddress
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import zmq

from disagg.config.errors import DisaggError
from disagg.config.settings import NodeSettings
from disagg.engine.ranks import machine_link as link
from disagg.engine.ranks.machine_link import Join, Joined, Relayed, State
from disagg.net.curve import Gate
from disagg.net.listen import authority

logger = logging.getLogger(__name__)


class OtherMachines:
    """It is used like a `Pipe` that leads to all of their ranks at once."""

    def __init__(self, nodes: NodeSettings, flags: dict[str, Any], secret: str) -> None:
        self.count, self._flags, self.host = nodes.nnodes, flags, link.find_route(nodes)[1]
        self._state = State()
        self.lost: Future[None] = Future()  # fails when a link has broken
        self.asked_to_stop: Future[None] = Future()
        self._node_ranks: dict[bytes, int] = {}  # by the address that ZeroMQ has given each link
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        self._has_all, context = threading.Event(), link.lasting_context()
        self._socket, self._outbox = link.open_link(context, zmq.ROUTER, self.host), link.Outbox(context)
        self._socket.router_mandatory = True  # so that sending to a machine that has gone raises
        self._gate = Gate(self._socket, secret, link.FIRST, link.OTHER)
        address = authority(self.host, nodes.master_port)
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise DisaggError(f"cannot listen on {address} ({error}): change --master-port") from None
        logger.info("waiting on %s for %d more machine(s)", address, self.count - 1)
        if ipaddress.ip_address(self.host).is_loopback:
            logger.warning("--master-addr %s is a loopback address here, so no other host can join", nodes.master_addr)
        threading.Thread(target=self._run, name="machines", daemon=True).start()

    def wait_for_all(self) -> None:
        self._has_all.wait()

    def announce(self, state: State) -> None:
        """The other machines' probes and exit statuses follow the worker's state."""
        self._state = state
        self._outbox.put(state)

    def send(self, message: bytes) -> None:
        self._outbox.put(Relayed(message))

    def __iter__(self) -> Iterator[bytes]:
        while True:
            yield self._inbox.get()

    def _run(self) -> None:
        poller, stated_at = zmq.Poller(), 0.0
        for each in (self._socket, self._outbox.reader, self._gate.requests):
            poller.register(each, zmq.POLLIN)
        try:
            while True:
                ready = dict(poller.poll(int(1000 * link.RETRY_S)))
                if self._outbox.reader in ready:
                    self._send_to_all(self._outbox.reader.recv())
                if self._socket in ready:
                    self._take(*self._socket.recv_multipart())
                elif time.monotonic() - stated_at >= link.RETRY_S:
                    stated_at = time.monotonic()
                    self._send_to_all(link.encode(self._state))
                if self._gate.requests in ready:
                    self._gate.requests.send_multipart(self._gate.answer(self._gate.requests.recv_multipart()))
        except Exception as error:
            with suppress(Exception):  # a rank may have said why already
                self.lost.set_exception(error)

    def _send_to_all(self, frame: bytes) -> None:
        for address, node_rank in self._node_ranks.items():
            try:
                self._socket.send_multipart([address, frame])
            except zmq.ZMQError:
                raise DisaggError(f"the link to machine {node_rank} is lost, so its whole worker ends") from None

    def _take(self, address: bytes, frame: bytes) -> None:
        match link.decode(frame):
            case Join() as join:
                if refusal := self._refusal(join):
                    logger.error("refused a machine that wanted to join: %s", refusal)
                else:
                    logger.info("machine %d has joined", join.node_rank)
                    self._node_ranks[address] = join.node_rank
                with suppress(zmq.ZMQError):
                    self._socket.send_multipart([address, link.encode(Joined(refusal))])
                if len(self._node_ranks) == self.count - 1:
                    self._has_all.set()
            case Relayed(message) if address in self._node_ranks:
                self._inbox.put(message)
            case State(is_stopping=True) if address in self._node_ranks and not self.asked_to_stop.done():
                self.asked_to_stop.set_result(None)

    def _refusal(self, join: Join) -> str:
        for name, ours in self._flags.items():
            if (theirs := join.flags.get(name)) != ours:
                return f"machine {join.node_rank} has {name} {theirs}, but the first has {ours}: give both the same"
        if join.node_rank in self._node_ranks.values():
            return f"a machine with --node-rank {join.node_rank} has joined already: give each its own"
        return ""
