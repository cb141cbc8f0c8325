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
from disagg.engine.forward import OnLayers
from disagg.engine.meters import share_cores
from disagg.engine.sequence import Output, Step
from disagg.engine.startup import start_engine
from disagg.protocol.channel import Listener
from disagg.protocol.identity import Role, WorkerInfo
from disagg.protocol.load import LOAD_PATH
from disagg.protocol.messages import HEARTBEAT_INTERVAL_S, Message
from disagg.protocol.serving import exposition, serve_http
from disagg.protocol.settings import EngineSettings, WorkerSettings
from disagg.transfer.staging import staging_bytes
from disagg.worker.metrics import WorkerMetrics
from disagg.worker.transfers import Transfers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facilities:
    """What a worker gives its role."""

    info: WorkerInfo
    engine: Engine
    transfers: Transfers
    metrics: WorkerMetrics
    send: Callable[[bytes, Message], None]
    wake: Callable[[], None]  # the scheduler may have something new to run


class Duties(Protocol):
    """What a role does with what happens."""

    def on_message(self, caller: bytes, message: Message, now: float) -> None: ...

    def on_launch(self, step: Step) -> Callable[[int], None] | None:
        """What to call as the step's layers complete, if anything."""

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None: ...

    def on_tick(self, now: float) -> None: ...


class Worker:
    def __init__(self, role: Role, make_duties: Callable[[Facilities], Duties]) -> None:
        self._role, self._make_duties = role, make_duties
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._watcher = ThreadPoolExecutor(1, thread_name_prefix="layers")
        self._work = asyncio.Event()
        self._facilities: Facilities | None = None
        self._duties: Duties | None = None

    async def run(
        self,
        http: socket.socket,
        model: str,
        engine_settings: EngineSettings,
        settings: WorkerSettings,
        transport: str,
        sharers: int,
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
            ranks_lost = [asyncio.wrap_future(engine.followers.lost)] if engine.followers else []
            transfers = Transfers(engine)
            opening = asyncio.create_task(transfers.open(self._role, transport, host, settings.transfer_port))
            await next(asyncio.as_completed([opening, *ranks_lost]))
            info = WorkerInfo(
                id=f"{self._role}-{secrets.token_hex(4)}",
                role=self._role,
                pid=os.getpid(),
                control_port=control.port,
                identity=engine.identity,
                card=engine.card,
                max_num_batched_tokens=engine.scheduler.token_budget,
            )
            metrics = WorkerMetrics(engine, self._role)
            self._facilities = Facilities(info, engine, transfers, metrics, control.send, self._work.set)
            self._duties = self._make_duties(self._facilities)
            gc.freeze()  # or a full collection would walk all of torch and transformers between two steps
            logger.info("%s is ready on port %d", info.id, port)
            await asyncio.gather(self._drive(engine, self._duties), self._tick(self._duties), *ranks_lost)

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
                continue
            on_layers = self._when_complete(engine, duties.on_launch(step))
            try:
                finished = await loop.run_in_executor(self._thread, engine.execute, step, on_layers)
            except RuntimeError:
                if engine.followers:  # a collective fails when a rank has ended, which is the thing to report
                    await asyncio.sleep(1.0)
                raise
            if finished:
                duties.on_step(finished[0], scheduler.complete(*finished), time.monotonic())

    def _when_complete(self, engine: Engine, on_layers: OnLayers | None) -> OnLayers | None:
        """The engine's thread tells of layers as it launches them. The loop is to hear when they are complete."""
        if on_layers is None:
            return None
        loop = asyncio.get_running_loop()

        def relay(wait: Callable[[], None], layers: int) -> None:
            wait()
            loop.call_soon_threadsafe(on_layers, layers)

        def on_launched(layers: int) -> None:
            self._watcher.submit(relay, engine.runner.checkpoint(), layers)

        return on_launched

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
    share_cores(max(sharers, settings.tensor_parallel_size))
    engine = start_engine(
        model, settings, sharers=sharers, staging_bytes=staging_bytes, follower_module="disagg.worker.follower"
    )
    if engine.runner.device.type == "cuda":
        torch.set_num_threads(1)  # the host's copies are small, and spinning helpers would only take cores
    return engine
