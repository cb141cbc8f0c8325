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
from disagg.engine.scheduler import Scheduler
from disagg.engine.startup.build import Loaded, load_model
from disagg.engine.startup.meters import share_cores
from disagg.engine.startup.sizing import HostUse
from disagg.engine.timing import StepFit
from disagg.net.channel import Listener, Wire
from disagg.net.serving import exposition, serve_http, until_first
from disagg.offload.store import open_client
from disagg.offload.store_tier import LANE_BYTES
from disagg.offload.tier import TierMetrics
from disagg.offload.tiers import Tiers
from disagg.offload.worker import STORE_LANES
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
from disagg.transfer.tcp import STAGING_BYTES
from disagg.worker.driver import Driver, StepObserver
from disagg.worker.feed import BlockFeed
from disagg.worker.gauges import Handoffs, read_load
from disagg.worker.grammars import GrammarWork
from disagg.worker.metrics import WorkerMetrics
from disagg.worker.ranks import Ranks

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.1


@dataclass(frozen=True)
class WorkerContext:
    """What a worker gives its role."""

    info: WorkerInfo
    scheduler: Scheduler
    ranks: Ranks
    metrics: WorkerMetrics
    wire: Wire
    send: Callable[[bytes, Message], None]
    wake: Callable[[], None]  # the scheduler may have something new to run


class RoleHandler(StepObserver, Protocol):
    """How a role handles messages, steps and the passing of time."""

    handoffs: Handoffs

    def on_message(self, caller: bytes, message: Message, now: float) -> bool:
        """Handle a message, and return whether it had any effect."""

    def on_tick(self, now: float) -> None: ...


@dataclass(frozen=True)
class _Serving:
    context: WorkerContext
    handler: RoleHandler
    driver: Driver
    feed: BlockFeed
    tiers: Tiers

    def load(self) -> Load:
        self.driver.refresh_step_time()
        info, scheduler = self.context.info, self.context.scheduler
        return read_load(info, scheduler, self.handler.handoffs, self.driver.step_began_at, time.monotonic())


class Worker:
    def __init__(
        self,
        role: Role,
        make_handler: Callable[[WorkerContext], RoleHandler],
        settings: WorkerSettings,
        ports: PortSettings,
        cluster: ClusterSettings,
        tokenizer: str | None = None,
    ) -> None:
        self._role, self._make_handler, self._tokenizer = role, make_handler, tokenizer
        self._settings, self._ports, self._cluster = settings, ports, cluster
        self._registry = CollectorRegistry()
        self._serving: _Serving | None = None
        self._draining, self._awaits_router = False, ports.wait_for_router

    async def run(
        self, http: socket.socket, stopping: asyncio.Event, model: str, engine: EngineSettings, sharers: int
    ) -> None:
        """Serve until `stopping` is set and the work in hand is done."""
        host, port = http.getsockname()[:2]
        if self._cluster.cluster_secret is None and not ipaddress.ip_address(host).is_loopback:
            raise DisaggError(
                f"a worker on {host} would obey anyone who can reach it: give every router and worker the same "
                "DISAGG_CLUSTER_SECRET, such as one from `openssl rand -hex 32`"
            )
        if self._settings.kv_store:
            if not engine.enable_prefix_caching:
                raise DisaggError("--kv-store shares cached prefixes: leave out --no-enable-prefix-caching")
            open_client(self._settings.kv_store)  # so that a wrong URL is reported before the model loads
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
        loaded = await asyncio.wrap_future(thread.submit(_start, model, settings, self._settings, sharers))
        executor, cache, work = loaded.executor, loaded.cache, asyncio.Event()
        card = executor.card.with_eos(tokenizer.eos_token_id) if tokenizer else executor.card
        compiler = await asyncio.to_thread(Compiler, tokenizer, card.vocab_size, card.eos_token_ids)
        ranks_lost = [asyncio.wrap_future(executor.followers.lost)] if executor.followers else []
        fit, ranks = StepFit(await asyncio.wrap_future(thread.submit(loaded.calibrate))), Ranks(executor)

        def recompute_s(start: int, end: int) -> float:
            return fit.latest.prompt_seconds(start, end, executor.runner.limits.max_tokens)

        tiers = Tiers(cache, ranks, TierMetrics(self._registry), recompute_s, work.set)
        await until_first(self._open(host, loaded, ranks, tiers), *map(asyncio.shield, ranks_lost))
        grammars = GrammarWork(compiler, work.set)
        scheduler = loaded.scheduler(step_time=lambda: fit.latest, prefix_source=tiers, on_admit=grammars.on_admit)
        driver = Driver(executor, scheduler, thread, fit, work, self._settings.step_timeout)
        info = WorkerInfo(
            id=f"{self._role}-{secrets.token_hex(4)}",
            role=self._role,
            pid=os.getpid(),
            control_port=control.port,
            identity=executor.identity,
            card=executor.card,
            max_num_batched_tokens=scheduler.token_budget,
            max_num_seqs=scheduler.max_num_seqs,
            capacity_tokens=cache.capacity_tokens,
            step_time=fit.first,
            vocabulary=compiler.vocabulary,
            host_bytes_a_second=tiers.host_bytes_a_second,
            evicts_from_start=not cache.policies[0].resumes_anywhere,
        )
        metrics = WorkerMetrics(scheduler, executor.runner, tiers.host_pool, self._registry)
        context = WorkerContext(info, scheduler, ranks, metrics, wire, control.send, work.set)
        # Routers hear of the last pool's blocks, since a model with recurrent states can resume only at a saved one.
        feed = BlockFeed(cache.pools[-1], control.send, tiers.host_pool)
        self._serving = serving = _Serving(context, self._make_handler(context), driver, feed, tiers)
        metrics.publish_load(serving.load)
        gc.freeze()  # or a full collection would walk all of torch and transformers between two steps
        logger.info("%s is ready on port %d", info.id, port)
        await until_first(driver.run(serving.handler, feed, tiers, grammars), self._tick(serving), *ranks_lost)

    async def _open(self, host: str, loaded: Loaded, ranks: Ranks, tiers: Tiers) -> None:
        await ranks.open(self._role, self._settings.kv_transport, host, self._ports.transfer_port)
        if loaded.host_blocks:
            await tiers.open_host(loaded.host_blocks, loaded.executor.card.max_model_len)
        if self._settings.kv_store:
            await tiers.open_store(self._settings.kv_store)

    async def _drain(self, stopping: asyncio.Event) -> None:
        """What is unfinished at the deadline is resumed elsewhere, as after any worker's end."""
        await stopping.wait()
        self._draining, deadline = True, time.monotonic() + self._cluster.drain_timeout
        if self._serving is not None:
            logger.info("draining")
            scheduler, tiers = self._serving.context.scheduler, self._serving.tiers
            while (
                scheduler.cache.pool.num_held or not scheduler.idle or tiers.is_saving
            ) and time.monotonic() < deadline:
                await asyncio.sleep(_DRAIN_POLL_S)
            await asyncio.sleep(_DRAIN_POLL_S)  # for the last tokens to leave

    def _on_message(self, caller: bytes, message: Message) -> bool:
        # An unhealthy worker says nothing, so its peers take their work elsewhere.
        if self._serving is None or self._serving.driver.health_error:
            return False
        context, now = self._serving.context, time.monotonic()
        self._serving.feed.heard(caller, now)
        match message:
            case Subscribe():
                self._serving.feed.subscribe(caller, now)
                self._awaits_router = False
                return True
            case Introduce() if not self._draining:
                context.send(caller, Introduction(context.info))
                return True
            case Start() if self._draining:
                context.send(caller, Refused(message.attempt))
                return True
            case Prefill() if self._draining:
                context.send(caller, Missing([message.attempt]))
                return True
            case Start() | Prefill():
                context.info.card.check(message.job)
            case Heartbeat() if self._draining:
                context.send(caller, Draining())
        context.wake()
        return self._serving.handler.on_message(caller, message, now)

    async def _tick(self, serving: _Serving) -> None:
        reported = None
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            serving.handler.on_tick(time.monotonic())
            if not serving.driver.health_error:
                serving.feed.on_tick(time.monotonic())
            serving.driver.on_tick(HEARTBEAT_INTERVAL_S)
            if (health_error := serving.driver.health_error) and health_error != reported:
                logger.error("unhealthy: %s", health_error)
            reported = health_error

    async def _report(self, request: web.Request) -> web.Response:
        if self._serving is None:
            return web.Response(status=200 if request.path == "/health" else 503, text="loading\n")
        if request.path in ("/metrics", LOAD_PATH):
            return exposition(self._serving.context.metrics.load if request.path == LOAD_PATH else self._registry)
        if problem := self._serving.driver.health_error or (
            self._draining and request.path != "/health" and "draining"
        ):
            return web.Response(status=503, text=f"{problem}\n")
        if request.path == "/ready" and self._awaits_router:
            return web.Response(status=503, text="no router has found this worker\n")
        if request.path == "/info":
            return web.Response(body=msgspec.json.encode(self._serving.context.info), content_type="application/json")
        return web.Response(text="ok\n")


def _start(model: str, settings: EngineSettings, worker: WorkerSettings, sharers: int) -> Loaded:
    share_cores(max(sharers, settings.tensor_parallel_size))
    host = HostUse(STAGING_BYTES + (STORE_LANES * LANE_BYTES if worker.kv_store else 0), worker.kv_host_cache_bytes)
    loaded = load_model(model, settings, sharers=sharers, host=host, follower_module="disagg.worker.follower")
    if loaded.executor.runner.device.type == "cuda":
        torch.set_num_threads(1)  # the host's copies are small, and spinning helpers would only take cores
    return loaded
