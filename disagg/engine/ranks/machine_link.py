"""The control link between a worker's first machine and each of its others, as both ends know it.

ZeroMQ's CURVE authenticates and encrypts it, with keys that follow from the cluster's secret. Unlike on the cluster's
other sockets, nothing is ever dropped or sent again: a link that breaks ends the worker.
"""

import ipaddress
import logging
import socket
import threading
import time
from importlib.metadata import version
from typing import Any

import msgspec
import zmq

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings, NodeSettings
from disagg.protocol.messages import SILENCE_LIMIT_S

logger = logging.getLogger(__name__)

FIRST, OTHER = b"first machine", b"other machine"  # the two ends, for `curve_keys`
RETRY_S = 0.5
_MAY_DIFFER = {"device", "download_dir"}  # between machines, as may the model's folder


class Join(msgspec.Struct, tag=True):
    node_rank: int
    flags: dict[str, Any]  # as `shared_flags` gives them


class Joined(msgspec.Struct, tag=True):
    refusal: str = ""


class Relayed(msgspec.Struct, tag=True):
    """A message from one of the other machine's ranks, or for all of them."""

    message: bytes


class State(msgspec.Struct, tag=True):
    """The first machine repeats this. Another sends it once, to ask for a drain."""

    is_ready: bool = False
    is_stopping: bool = False


encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Join | Joined | Relayed | State).decode


def check_machines(nodes: NodeSettings, engine: EngineSettings, secret: str | None) -> None:
    if nodes.node_rank >= nodes.nnodes:
        raise DisaggError(f"--node-rank {nodes.node_rank} needs an --nnodes above it, since machines count from 0")
    if engine.parallelism.ranks % nodes.nnodes:
        raise DisaggError(
            f"--tensor-parallel-size {engine.tensor_parallel_size} does not divide among --nnodes {nodes.nnodes}: "
            "give the number of GPUs on all the machines together"
        )
    if nodes.nnodes > 1 and secret is None:
        raise DisaggError(
            "a worker's machines authenticate each other: give them all the same DISAGG_CLUSTER_SECRET, such as one "
            "from `openssl rand -hex 32`"
        )


def shared_flags(role: str, nodes: NodeSettings, engine: EngineSettings) -> dict[str, Any]:
    """What must be the same on all of a worker's machines."""
    flags = {"nnodes": nodes.nnodes} | engine.model_dump(exclude=_MAY_DIFFER)
    return {"release": version("disagg"), "role": role} | {f"--{k.replace('_', '-')}": v for k, v in flags.items()}


def find_route(nodes: NodeSettings) -> tuple[str, str]:
    """The first machine's address, and the address of this machine that leads to it.

    It waits until the name resolves, since a Pod's does only some time after the Pod has started.
    """
    has_warned = False
    while True:
        try:
            family, kind, _, _, target = socket.getaddrinfo(
                nodes.master_addr, nodes.master_port, type=socket.SOCK_DGRAM
            )[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # this sends nothing
                master = str(target[0])
                return master, master if ipaddress.ip_address(master).is_loopback else probe.getsockname()[0]
        except UnicodeError:
            raise DisaggError(f"--master-addr {nodes.master_addr!r} is neither a host's name nor an address") from None
        except OSError as error:
            if not has_warned:
                logger.warning("waiting for --master-addr %s, which gives: %s", nodes.master_addr, error.strerror)
            has_warned = True
            time.sleep(RETRY_S)


_contexts: list[zmq.Context[zmq.Socket[bytes]]] = []


def lasting_context() -> zmq.Context[zmq.Socket[bytes]]:
    """A context that is never collected. One that was collected along with its open sockets would wait for ever."""
    _contexts.append(zmq.Context())
    return _contexts[-1]


def open_link(context: zmq.Context[zmq.Socket[bytes]], kind: int, host: str) -> zmq.Socket[bytes]:
    link = context.socket(kind)
    link.ipv6, link.hwm, link.linger = ":" in host, 0, 0
    # ZeroMQ's own thread answers these, so a busy interpreter does not look like a lost machine.
    link.heartbeat_ivl, link.heartbeat_timeout = int(1000 * RETRY_S), int(1000 * SILENCE_LIMIT_S)
    return link


class Outbox:
    """Lets any thread hand messages to the one that owns a link, which reads them from `reader`."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]]) -> None:
        self.reader, self._writer, self._lock = context.socket(zmq.PULL), context.socket(zmq.PUSH), threading.Lock()
        self.reader.hwm = self._writer.hwm = 0
        self.reader.bind("inproc://outbox")
        self._writer.connect("inproc://outbox")

    def put(self, message: msgspec.Struct) -> None:
        with self._lock:
            self._writer.send(encode(message))
