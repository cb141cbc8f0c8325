"""A worker process, whatever its role.

All decisions are made on the event loop, so none needs a lock. The engine's thread only launches steps and waits
for them, so a long step never delays an answer, and the network never delays a step.
"""

import asyncio
import gc
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import msgspec
import torch
from aiohttp import web

from disagg.engine.engine import Engine
from disagg.engine.meters import usable_cores
from disagg.engine.sequence import Output, Step
from disagg.engine.startup import start_engine
from disagg.protocol.channel import Listener
from disagg.protocol.identity import Role, WorkerInfo
from disagg.protocol.load import LOAD_PATH
from disagg.protocol.messages import HEARTBEAT_INTERVAL_S, Message
from disagg.protocol.serving import exposition, serve_http
from disagg.protocol.settings import EngineSettings, WorkerSettings
from disagg.transfer.staging import Staging, staging_bytes
from disagg.worker.metrics import WorkerMetrics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facilities:
    """What a worker gives its role."""

    info: WorkerInfo
    engine: Engine
    staging: Staging
    metrics: WorkerMetrics
    send: Callable[[bytes, Message], None]
    wake: Callable[[], None]  # the scheduler may have something new to run


class Duties(Protocol):
    """What a role does with what happens."""

    def on_message(self, caller: bytes, message: Message, now: float) -> None: ...

    def on_step(self, step: Step, outputs: list[Output]) -> None: ...

    def on_tick(self, now: float) -> None: ...


class Worker:
    def __init__(self, role: Role, make_duties: Callable[[Facilities], Duties]) -> None:
        self._role, self._make_duties = role, make_duties
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._work = asyncio.Event()
        self._facilities: Facilities | None = None
        self._duties: Duties | None = None

    async def run(
        self, http: socket.socket, model: str, engine_settings: EngineSettings, settings: WorkerSettings, sharers: int
    ) -> None:
        host, port = http.getsockname()[:2]
        control = Listener(host, settings.control_port, self._on_message)
        app = web.Application()
        app.router.add_get("/health", self._health)
        for path in ("/ready", "/info", "/metrics", LOAD_PATH):
            app.router.add_get(path, self._report)
        async with serve_http(app, http):
            # Built on the thread that will run it: the GPU's libraries keep workspaces for each thread.
            loop = asyncio.get_running_loop()
            engine = await loop.run_in_executor(self._thread, _start, model, engine_settings, sharers)
            info = WorkerInfo(
                id=f"{self._role}-{secrets.token_hex(4)}",
                role=self._role,
                pid=os.getpid(),
                control_port=control.port,
                identity=engine.identity,
                card=engine.card,
                max_num_batched_tokens=engine.scheduler.token_budget,
            )
            staging, metrics = Staging(engine.runner.storage), WorkerMetrics(engine, self._role)
            self._facilities = Facilities(info, engine, staging, metrics, control.send, self._work.set)
            self._duties = self._make_duties(self._facilities)
            gc.freeze()  # or a full collection would walk all of torch and transformers between two steps
            logger.info("%s is ready on port %d", info.id, port)
            await asyncio.gather(self._drive(engine, self._duties), self._tick(self._duties))

    def _on_message(self, caller: bytes, message: Message) -> None:
        if self._duties is not None:
            self._duties.on_message(caller, message, time.monotonic())
            self._work.set()

    async def _drive(self, engine: Engine, duties: Duties) -> None:
        loop, scheduler = asyncio.get_running_loop(), engine.scheduler
        while True:
            self._work.clear()
            step = scheduler.schedule()
            if not scheduler.steps_in_flight:
                await self._work.wait()
            elif finished := await loop.run_in_executor(self._thread, engine.execute, step):
                duties.on_step(finished[0], scheduler.complete(*finished))

    async def _tick(self, duties: Duties) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            duties.on_tick(time.monotonic())
            self._work.set()

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _report(self, request: web.Request) -> web.Response:
        if self._facilities is None:
            return web.Response(status=503, text="loading\n")
        metrics = self._facilities.metrics
        if request.path == "/info":
            return web.Response(body=msgspec.json.encode(self._facilities.info), content_type="application/json")
        if request.path == "/ready":
            return web.Response(text="ok\n")
        return exposition(metrics.load if request.path == LOAD_PATH else metrics.everything)


def _start(model: str, settings: EngineSettings, sharers: int) -> Engine:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() // sharers))
    engine = start_engine(model, settings, sharers=sharers, staging_bytes=staging_bytes)
    if engine.runner.device.type == "cuda":
        torch.set_num_threads(1)  # the host's copies are small, and spinning helpers would only take cores
    return engine
