"""A worker process, whatever its role: its sockets, its probes, and its drain."""

import asyncio
import gc
import ipaddress
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import msgspec
import torch
from aiohttp import web
from prometheus_client import CollectorRegistry

from disagg.config.errors import DisaggError
from disagg.config.settings import (
    ClusterSettings,
    EngineSettings,
    NameSettings,
    NodeSettings,
    PortSettings,
    WorkerSettings,
)
from disagg.engine.ranks.machine_link import State, shared_flags
from disagg.engine.ranks.machines import OtherMachines
from disagg.engine.scheduler import Scheduler
from disagg.engine.startup.build import Loaded, load_model
from disagg.engine.startup.meters import gpus_of_machine, share_cores
from disagg.engine.startup.sizing import HostUse
from disagg.engine.timing import StepFit
from disagg.net.channel import Listener, Wire
from disagg.net.serving import exposition, serve_http, until_first
from disagg.net.tracing import Tracer
from disagg.offload.disk import check_folder
from disagg.offload.staged_tier import LANE_BYTES
from disagg.offload.store import open_client
from disagg.offload.tier import TierMetrics
from disagg.offload.tiers import Tiers
from disagg.offload.worker import LANES
from disagg.protocol.identity import Role, WorkerInfo
from disagg.protocol.load import LOAD_PATH, Load
from disagg.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    AskForIdle,
    Draining,
    Fetch,
    Heartbeat,
    Introduce,
    Introduction,
    Message,
    Missing,
    Prefetch,
    Prefetched,
    Prefill,
    Refused,
    Start,
    Subscribe,
)
from disagg.text.constraint import Compiler
from disagg.text.tokenizer import load_tokenizer
from disagg.transfer.nixl import has_rdma
from disagg.transfer.tcp import STAGING_BYTES
from disagg.worker.driver import Driver
from disagg.worker.feed import BlockFeed
from disagg.worker.gauges import read_load
from disagg.worker.grammars import GrammarWork
from disagg.worker.metrics import WorkerMetrics
from disagg.worker.prefix_sources import PrefixSources
from disagg.worker.ranks import Ranks
from disagg.worker.roles import RoleHandler, Roles
from disagg.worker.spans import Spans

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.1
_LINGER_S = 1.5  # for which a drained worker waits for peers to come for its prefixes


@dataclass(frozen=True)
class WorkerContext:
    """What a worker gives its handlers."""

    info: WorkerInfo
    scheduler: Scheduler
    ranks: Ranks
    tiers: Tiers
    prefix_sources: PrefixSources
    metrics: WorkerMetrics
    spans: Spans
    wire: Wire
    send: Callable[[bytes, Message], None]
    wake: Callable[[], None]  # the scheduler may have something new to run
    is_draining: Callable[[], bool]


@dataclass(frozen=True)
class _Serving:
    context: WorkerContext
    roles: Roles
    driver: Driver
    feed: BlockFeed

    def load(self) -> Load:
        self.driver.refresh_step_time()
        context, now = self.context, time.monotonic()
        load = read_load(context.info, context.scheduler, self.roles, self.driver.step_began_at, now)
        return replace(load, load_rates=context.prefix_sources.rates(now))


class Worker:
    def __init__(
        self,
        role: Role,
        make_handlers: Sequence[Callable[[WorkerContext], RoleHandler]],
        settings: WorkerSettings,
        ports: PortSettings,
        names: NameSettings,
        cluster: ClusterSettings,
        tokenizer: str | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        self._role, self._make_handlers, self._tokenizer = role, make_handlers, tokenizer
        self._settings, self._ports, self._names, self._cluster = settings, ports, names, cluster
        self._registry, self._tracer = CollectorRegistry(), tracer
        self._serving: _Serving | None = None
        self._machines: OtherMachines | None = None
        self._draining, self._awaits_router = False, ports.wait_for_router
        self._wanted_at = 0.0  # when it last had work or a peer came for a prefix, during a drain

    async def run(
        self,
        http: socket.socket,
        stopping: asyncio.Event,
        model: str,
        engine: EngineSettings,
        nodes: NodeSettings,
        sharers: int,
    ) -> None:
        """Serve until `stopping` is set and the work in hand is done."""
        host, port = http.getsockname()[:2]
        if self._cluster.cluster_secret is None and not ipaddress.ip_address(host).is_loopback:
            raise DisaggError(
                f"a worker on {host} would obey anyone who can reach it: give every router and worker the same "
                "DISAGG_CLUSTER_SECRET, such as one from `openssl rand -hex 32`"
            )
        _check_tiers(self._settings, engine)
        wire = Wire.make(self._cluster.cluster_secret, self._registry)
        control = Listener(wire, host, self._ports.control_port, self._on_message)
        app = web.Application()
        for path in ("/health", "/ready", "/info", "/metrics", LOAD_PATH):
            app.router.add_get(path, self._report)
        async with serve_http(app, http):
            await until_first(self._join(engine, nodes), stopping.wait())
            serving = self._serve(host, port, wire, control, model, engine, sharers)
            await until_first(serving, self._drain(stopping), self._watch_machines(stopping))

    async def _join(self, engine: EngineSettings, nodes: NodeSettings) -> None:
        if nodes.nnodes > 1:
            flags, secret = shared_flags(self._role, nodes, engine), str(self._cluster.cluster_secret)
            self._machines = await asyncio.to_thread(OtherMachines, nodes, flags, secret)

    async def _watch_machines(self, stopping: asyncio.Event) -> None:
        """Raise when one is lost, even while the model loads. If one is told to stop, the whole worker drains."""
        if self._machines:
            asyncio.wrap_future(self._machines.asked_to_stop).add_done_callback(lambda _: stopping.set())
        await (asyncio.wrap_future(self._machines.lost) if self._machines else asyncio.Future())

    async def _serve(
        self, host: str, port: int, wire: Wire, control: Listener, model: str, settings: EngineSettings, sharers: int
    ) -> None:
        # The engine is built on the thread that will run it: the GPU's libraries keep workspaces for each thread.
        thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        tokenizer = await asyncio.to_thread(load_tokenizer, self._tokenizer, model, settings.revision)
        machines = self._machines
        ranks_here = settings.tensor_parallel_size // (machines.count if machines else 1)
        starting = thread.submit(_start, model, settings, self._settings, sharers, ranks_here, machines)
        loaded = await asyncio.wrap_future(starting)
        executor, cache, work = loaded.executor, loaded.cache, asyncio.Event()
        card = executor.card.with_eos(tokenizer.eos_token_id) if tokenizer else executor.card
        compiler = await asyncio.to_thread(Compiler, tokenizer, card.vocab_size, card.eos_token_ids)
        ranks_lost = [asyncio.wrap_future(executor.followers.lost)] if executor.followers else []
        fit, ranks = StepFit(await asyncio.wrap_future(thread.submit(loaded.calibrate))), Ranks(executor)

        def recompute_s(start: int, end: int) -> float:
            return fit.latest.prompt_seconds(start, end, executor.runner.limits.max_tokens)

        tiers = Tiers(cache, ranks, TierMetrics(self._registry), recompute_s, work.set)
        # The ranks that may share the disk. Those of other workers on this machine each have a GPU, or share this one.
        sharers = sharers * gpus_of_machine() if executor.runner.device.type == "cuda" else sharers
        opening = self._open(host, loaded, ranks, tiers, max(sharers, ranks_here))
        await until_first(opening, *map(asyncio.shield, ranks_lost))
        grammars, sources = GrammarWork(compiler, work.set), PrefixSources(tiers)
        scheduler = loaded.scheduler(step_time=lambda: fit.latest, prefix_source=sources, on_admit=grammars.on_admit)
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
            host_bytes_a_second=tiers.rates["host"],
            evicts_from_start=not cache.policies[0].resumes_anywhere,
            fetches=True,
            host_capacity_tokens=cache.layout.tier_tokens(tiers.host_sizes[0]),
            disk_capacity_tokens=cache.layout.tier_tokens(tiers.disk[0].limit),
            served_names=tuple(self._names.served_model_name),
            variant=self._names.variant,
            windows=cache.layout.windows,
        )
        metrics = WorkerMetrics(scheduler, executor.runner, tiers, self._registry)
        spans = Spans(self._tracer, info.id)
        context = WorkerContext(
            info, scheduler, ranks, tiers, sources, metrics, spans, wire, control.send, work.set, lambda: self._draining
        )
        states = [pool for level in (cache.pools, tiers.host, tiers.disk) for pool in list(level)[1:]]
        feed = BlockFeed(cache.pool, control.send, tiers.host[0], tiers.disk[0], states)
        roles = Roles([make(context) for make in self._make_handlers], control.send)
        self._serving = serving = _Serving(context, roles, driver, feed)
        metrics.publish_load(serving.load)
        gc.freeze()  # or a full collection would walk all of torch and transformers between two steps
        if machines and not self._awaits_router:
            machines.announce(State(is_ready=True))
        logger.info("%s is ready on port %d", info.id, port)
        pinning = self._pin_host_tier(host, ranks, tiers)
        await until_first(driver.run(roles, feed, tiers, grammars), self._tick(serving), pinning, *ranks_lost)

    async def _open(self, host: str, loaded: Loaded, ranks: Ranks, tiers: Tiers, sharers: int) -> None:
        settings, port = self._settings, self._ports.transfer_port
        await ranks.open(settings.kv_transport, host, port)
        host_bytes = loaded.host_blocks * loaded.cache.layout.block_bytes
        has_host = host_bytes and await tiers.open_host(host_bytes, loaded.executor.card.max_model_len)
        if has_host and not self._registers_host_tier:
            await ranks.open_host(settings.kv_transport, host, port)
        if settings.kv_disk_cache and settings.kv_disk_cache_bytes != 0:
            await tiers.open_disk(settings.kv_disk_cache, settings.kv_disk_cache_bytes, sharers)
        if settings.kv_store:
            await tiers.open_store(settings.kv_store)

    @property
    def _registers_host_tier(self) -> bool:
        """NIXL pins all the memory that it exports at once, so peers can read the host tier only once it is pinned."""
        return self._settings.kv_transport == "nixl" or (self._settings.kv_transport == "auto" and has_rdma())

    async def _pin_host_tier(self, host: str, ranks: Ranks, tiers: Tiers) -> None:
        await tiers.pin_host()
        if tiers.host_sizes[0] and self._registers_host_tier:
            await ranks.open_host(self._settings.kv_transport, host, self._ports.transfer_port)
        await asyncio.Future()  # the worker ends with the first of its tasks

    async def _drain(self, stopping: asyncio.Event) -> None:
        """What is unfinished at the deadline is resumed elsewhere, as after any worker's end."""
        await stopping.wait()
        self._draining, deadline = True, time.monotonic() + self._cluster.drain_timeout
        if self._machines:
            self._machines.announce(State(is_stopping=True))
        if (serving := self._serving) is None:
            return
        logger.info("draining")
        scheduler, tiers, feed = serving.context.scheduler, serving.context.tiers, serving.feed
        for router in feed.subscribers:
            serving.context.send(router, Draining())
        self._wanted_at = time.monotonic()
        while (now := time.monotonic()) < deadline:
            if serving.roles.is_busy or scheduler.cache.pool.num_held or not scheduler.idle:
                self._wanted_at = now
            elif not (tiers.is_saving or (feed.has_router_that_fetches and now - self._wanted_at < _LINGER_S)):
                break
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
                self._serving.feed.subscribe(caller, now, message.stride)
                if self._machines and self._awaits_router and not self._draining:
                    self._machines.announce(State(is_ready=True))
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
            case Prefetch() if self._draining:
                context.send(caller, Prefetched(message.attempt, 0))
                return True
            case Start() | Prefill() | Prefetch():
                context.info.card.check(message.job)
            case Heartbeat() if self._draining:
                context.send(caller, Draining())
        context.wake()
        has_effect = self._serving.roles.on_message(caller, message, now)
        if has_effect and isinstance(message, Fetch | AskForIdle):
            self._wanted_at = now
        return has_effect or isinstance(message, AskForIdle)

    async def _tick(self, serving: _Serving) -> None:
        reported = None
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            serving.roles.on_tick(time.monotonic())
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


def _check_tiers(settings: WorkerSettings, engine: EngineSettings) -> None:
    """Report a wrong flag before the model loads."""
    if settings.kv_disk_cache_bytes and not settings.kv_disk_cache:
        raise DisaggError("--kv-disk-cache-bytes sizes the disk tier: also give its folder, with --kv-disk-cache")
    if (settings.kv_store or settings.kv_disk_cache) and not engine.enable_prefix_caching:
        flag = "--kv-store shares" if settings.kv_store else "--kv-disk-cache keeps"
        raise DisaggError(f"{flag} cached prefixes: leave out --no-enable-prefix-caching")
    if settings.kv_store:
        open_client(settings.kv_store)
    if settings.kv_disk_cache and settings.kv_disk_cache_bytes != 0:
        check_folder(settings.kv_disk_cache)


def _start(
    model: str,
    settings: EngineSettings,
    worker: WorkerSettings,
    sharers: int,
    ranks_here: int,
    machines: OtherMachines | None,
) -> Loaded:
    share_cores(max(sharers, ranks_here))
    lanes = LANES * (bool(worker.kv_store) + bool(worker.kv_disk_cache))
    host = HostUse(STAGING_BYTES + lanes * LANE_BYTES, worker.kv_host_cache_bytes)
    loaded = load_model(
        model, settings, sharers=sharers, host=host, follower_module="disagg.worker.follower", machines=machines
    )
    if loaded.executor.runner.device.type == "cuda":
        torch.set_num_threads(1)  # the host's copies are small, and spinning helpers would only take cores
    return loaded
