"""Running a router or a worker as this process."""

import logging
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, NoReturn

from pydantic import BaseModel

from disagg.protocol.errors import DisaggError
from disagg.protocol.identity import Role
from disagg.protocol.settings import EngineSettings, RouterSettings, TransferSettings, WorkerSettings


class RouterSpec(BaseModel):
    role: Literal["router"] = "router"
    model: str | None
    revision: str | None
    workers: list[tuple[str, int]]
    settings: RouterSettings
    wait_for_all: bool = False

    def run(self, http: socket.socket) -> Coroutine[Any, Any, None]:
        sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it, for a tokenizer
        from disagg.router.app import Router

        return Router(self.workers, self.settings, self.wait_for_all).run(http, self.model, self.revision)


class WorkerSpec(BaseModel):
    role: Role
    model: str
    engine: EngineSettings
    transfer: TransferSettings
    ports: WorkerSettings = WorkerSettings()
    sharers: int = 1  # the ranks, of all workers, on its device

    def run(self, http: socket.socket) -> Coroutine[Any, Any, None]:
        from disagg.decode.role import DecodeRole
        from disagg.prefill.role import PrefillRole
        from disagg.worker.worker import Worker

        worker = Worker(self.role, PrefillRole if self.role == "prefill" else DecodeRole)
        return worker.run(http, self.model, self.engine, self.ports, self.transfer.kv_transport, self.sharers)


def start_logging(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("disagg").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _print_error(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)


def run_component(
    spec: RouterSpec | WorkerSpec, http: socket.socket, report: Callable[[str], None] = _print_error
) -> NoReturn:
    """The process ends without waiting for its threads, which may be in a long step or a download."""
    import uvloop

    start_logging(spec.role)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: os._exit(0))
    with suppress(ValueError, OSError):  # a stream is a file, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        uvloop.new_event_loop().run_until_complete(spec.run(http))
    except DisaggError as error:
        report(str(error))
    except BaseException:
        traceback.print_exc()
    os._exit(1)
