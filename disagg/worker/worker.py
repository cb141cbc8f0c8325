"""A worker process, whatever its role: its sockets, its probes, and its drain."""

import asyncio
import gc
import ipaddress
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
from prometheus_client import CollectorRegistry

from disagg.config.errors import DisaggError
from disagg.config.settings import ClusterSettings, EngineSettings, PortSettings, WorkerSettings
from disagg.engine.engine import Engine
from disagg.engine.startup.build import start_engine
from disagg.engine.startup.calibration import calibrate
from disagg.engine.startup.meters import share_cores
from disagg.engine.startup.sizing import HostUse
from disagg.engine.timing import StepFit
from disagg.net.channel import Listener, Wire
from disagg.net.serving import exposition, serve_http, until_first
from disagg.protocol.identity import Role, WorkerInfo
from disagg.protocol.load import LOAD_PATH, Load
from disagg.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    Draining,
    Heartbeat,
    Introduce,
    Introduction,
    Message,
    Missing,
    Prefill,
    Refused,
    Start,
    Subscribe,
)
from disagg.text.constraint import Compiler
from disagg.text.tokenizer import load_tokenizer
from disagg.transfer.depot import STORE_LANES
from disagg.transfer.store import open_client
from disagg.transfer.tcp import STAGING_BYTES
from disagg.worker.driver import Driver, StepObserver
from disagg.worker.feed import BlockFeed
from disagg.worker.gauges import Handoffs, read_load
from disagg.worker.metrics import WorkerMetrics
from disagg.worker.store_tier import LANE_BYTES
from disagg.worker.tiers import Tiers
from disagg.worker.transfers import Transfers

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.1


@dataclass(frozen=True)
class Facilities:
    """What a worker gives its role."""

    info: WorkerInfo
    engine: Engine
    transfers: Transfers
    metrics: WorkerMetrics
    wire: Wire
    send: Callable[[bytes, Message], None]
    wake: Callable[[], None]  # the scheduler may have something new to run


class Duties(StepObserver, Protocol):
    """What a role does with what happens."""

    handoffs: Handoffs

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        """Whether it had any effect."""

    def on_tick(self, now: float) -> None: ...


@dataclass(frozen=True)
class _Loaded:
    facilities: Facilities
    duties: Duties
    driver: Driver
    feed: BlockFeed
    tiers: Tiers

    def load(self) -> Load:
        self.driver.refresh_step_time()
        info, scheduler = self.facilities.info, self.facilities.engine.scheduler
        return read_load(info, scheduler, self.duties.handoffs, self.driver.step_began_at, time.monotonic())


class Worker:
    def __init__(
        self,
        role: Role,
        make_duties: Callable[[Facilities], Duties],
        settings: WorkerSettings,
        ports: PortSettings,
        cluster: ClusterSettings,
        tokenizer: str | None = None,
    ) -> None:
        self._role, self._make_duties, self._tokenizer = role, make_duties, tokenizer
        self._settings, self._ports, self._cluster = settings, ports, cluster
        self._registry = CollectorRegistry()
        self._loaded: _Loaded | None = None
        self._draining, self._awaits_router = False, ports.wait_for_router

    async def run(
        self, http: socket.socket, stopping: asyncio.Event, model: str, engine: EngineSettings, sharers: int
    ) -> None:
        """Until `stopping` is set, and the work in hand is done."""
        host, port = http.getsockname()[:2]
        if self._cluster.cluster_secret is None and not ipaddress.ip_address(host).is_loopback:
            raise DisaggError(
                f"a worker on {host} would obey anyone who can reach it: give every router and worker the same "
                "DISAGG_CLUSTER_SECRET, such as one from `openssl rand -hex 32`"
            )
        if self._settings.kv_store:
            if not engine.enable_prefix_caching:
                raise DisaggError("--kv-store shares cached prefixes: leave out --no-enable-prefix-caching")
            open_client(self._settings.kv_store)  # so that a wrong URL is told of before the model loads
        wire = Wire.make(self._cluster.cluster_secret, self._registry)
        control = Listener(wire, host, self._ports.control_port, self._on_message)
        app = web.Application()
        for path in ("/health", "/ready", "/info", "/metrics", LOAD_PATH):
            app.router.add_get(path, self._report)
        async with serve_http(app, http):
            await until_first(self._serve(host, port, wire, control, model, engine, sharers), self._drain(stopping))

    async def _serve(
        self, host: str, port: int, wire: Wire, control: Listener, model: str, settings: EngineSettings, sharers: int
    ) -> None:
        # The engine is built on the thread that will run it: the GPU's libraries keep workspaces for each thread.
        thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        tokenizer = await asyncio.to_thread(load_tokenizer, self._tokenizer, model, settings.revision)
        engine = await asyncio.wrap_future(thread.submit(_start, model, settings, self._settings, sharers))
        card = engine.card.with_eos(tokenizer.eos_token_id) if tokenizer else engine.card
        compiler = await asyncio.to_thread(Compiler, tokenizer, card.vocab_size, card.eos_token_ids)
        ranks_lost = [asyncio.wrap_future(engine.followers.lost)] if engine.followers else []
        fit = StepFit(await asyncio.wrap_future(thread.submit(calibrate, engine)))
        transfers = Transfers(engine)
        opening = transfers.open(self._role, self._settings.kv_transport, host, self._ports.transfer_port)
        await until_first(opening, *map(asyncio.shield, ranks_lost))
        driver = Driver(engine, thread, fit, compiler, self._settings.step_timeout)
        metrics, tiers = WorkerMetrics(engine, self._registry), Tiers(engine, driver.wake)
        await until_first(tiers.open(self._settings.kv_store, transfers, metrics), *map(asyncio.shield, ranks_lost))
        info = WorkerInfo(
            id=f"{self._role}-{secrets.token_hex(4)}",
            role=self._role,
            pid=os.getpid(),
            control_port=control.port,
            identity=engine.identity,
            card=engine.card,
            max_num_batched_tokens=engine.scheduler.token_budget,
            max_num_seqs=engine.scheduler.max_num_seqs,
            capacity_tokens=engine.scheduler.capacity_tokens,
            step_time=fit.first,
            vocabulary=compiler.vocabulary,
            host_bytes_a_second=tiers.host_bytes_a_second,
        )
        facilities = Facilities(info, engine, transfers, metrics, wire, control.send, driver.wake)
        # Where there are recurrent states, a prefix is held only as far as one is saved.
        feed = BlockFeed((engine.scheduler.states or engine.scheduler).pool, control.send, tiers.shelf)
        self._loaded = loaded = _Loaded(facilities, self._make_duties(facilities), driver, feed, tiers)
        metrics.publish_load(loaded.load)
        gc.freeze()  # or a full collection would walk all of torch and transformers between two steps
        logger.info("%s is ready on port %d", info.id, port)
        await until_first(driver.run(loaded.duties, feed, tiers), self._tick(loaded), *ranks_lost)

    async def _drain(self, stopping: asyncio.Event) -> None:
        """What is unfinished at the deadline is resumed elsewhere, as after any worker's end."""
        await stopping.wait()
        self._draining, deadline = True, time.monotonic() + self._cluster.drain_timeout
        if self._loaded is not None:
            logger.info("draining")
            scheduler, tiers = self._loaded.facilities.engine.scheduler, self._loaded.tiers
            while (scheduler.pool.num_held or not scheduler.idle or tiers.is_saving) and time.monotonic() < deadline:
                await asyncio.sleep(_DRAIN_POLL_S)
            await asyncio.sleep(_DRAIN_POLL_S)  # for the last tokens to leave

    def _on_message(self, caller: bytes, message: Message) -> bool:
        # An engine that is not well says nothing, so its peers take their work elsewhere.
        if self._loaded is None or self._loaded.driver.ailment:
            return False
        facilities, now = self._loaded.facilities, time.monotonic()
        self._loaded.feed.heard(caller, now)
        match message:
            case Subscribe():
                self._loaded.feed.subscribe(caller, now)
                self._awaits_router = False
                return True
            case Introduce() if not self._draining:
                facilities.send(caller, Introduction(facilities.info))
                return True
            case Start() if self._draining:
                facilities.send(caller, Refused(message.attempt))
                return True
            case Prefill() if self._draining:
                facilities.send(caller, Missing([message.attempt]))
                return True
            case Start() | Prefill():
                facilities.info.card.check(message.job)
            case Heartbeat() if self._draining:
                facilities.send(caller, Draining())
        facilities.wake()
        return self._loaded.duties.on_message(caller, message, now)

    async def _tick(self, loaded: _Loaded) -> None:
        reported = None
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            loaded.duties.on_tick(time.monotonic())
            if not loaded.driver.ailment:
                loaded.feed.on_tick(time.monotonic())
            loaded.driver.on_tick(HEARTBEAT_INTERVAL_S)
            if (ailment := loaded.driver.ailment) and ailment != reported:
                logger.error("unhealthy: %s", ailment)
            reported = ailment

    async def _report(self, request: web.Request) -> web.Response:
        if self._loaded is None:
            return web.Response(status=200 if request.path == "/health" else 503, text="loading\n")
        if request.path in ("/metrics", LOAD_PATH):
            return exposition(self._loaded.facilities.metrics.load if request.path == LOAD_PATH else self._registry)
        if problem := self._loaded.driver.ailment or (self._draining and request.path != "/health" and "draining"):
            return web.Response(status=503, text=f"{problem}\n")
        if request.path == "/ready" and self._awaits_router:
            return web.Response(status=503, text="no router has found this worker\n")
        if request.path == "/info":
            return web.Response(body=msgspec.json.encode(self._loaded.facilities.info), content_type="application/json")
        return web.Response(text="ok\n")


def _start(model: str, settings: EngineSettings, worker: WorkerSettings, sharers: int) -> Engine:
    share_cores(max(sharers, settings.tensor_parallel_size))
    host = HostUse(STAGING_BYTES + bool(worker.kv_store) * STORE_LANES * LANE_BYTES, worker.kv_host_cache_bytes)
    engine = start_engine(model, settings, sharers=sharers, host=host, follower_module="disagg.worker.follower")
    if engine.runner.device.type == "cuda":
        torch.set_num_threads(1)  # the host's copies are small, and spinning helpers would only take cores
    return engine
