"""The router process and its routes."""

import asyncio
import gc
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from disagg.config.errors import ContextOverflow, InvalidRequest
from disagg.config.settings import ClusterSettings, RouterSettings
from disagg.net.channel import Wire
from disagg.net.serving import exposition, serve_http, until_first
from disagg.router.api import dialects_for
from disagg.router.api.client import CLIENT, Client, TenantState
from disagg.router.api.dialect import Dialect, QueryHandler, RequestParser, StatefulParser
from disagg.router.api.generation import Generation
from disagg.router.cluster.discovery import PodWatch
from disagg.router.cluster.membership import Membership
from disagg.router.cors import allow_origins
from disagg.router.errors import ApiError, OverflowApiError
from disagg.router.keys import Keys, digest
from disagg.router.metrics import RouterMetrics
from disagg.router.model import ServedModel
from disagg.router.page import PAGE_PATHS, add_page
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.router.scheduling.routed import Failure
from disagg.text.chat import ChatTemplate, read_template
from disagg.text.tokenizer import Tokenizer
from disagg.text.trial import GrammarTrials

logger = logging.getLogger(__name__)

_OPEN_PATHS = ("/health", "/ready", "/metrics", *PAGE_PATHS)


class Router:
    """Serves the dialects' routes over a set of workers.

    It turns ready when the first decode worker joins, or with `wait_for_all`, when every worker has joined. Paths that
    belong to no dialect get their errors in the shape of the first.
    """

    def __init__(
        self,
        workers: list[tuple[str, int]] | PodWatch,
        settings: RouterSettings,
        cluster: ClusterSettings,
        wait_for_all: bool = False,
        dialects: Sequence[Dialect] = (),
    ) -> None:
        self._settings, self._wait_for_all = settings, wait_for_all
        self._metrics = RouterMetrics()
        self._changed = asyncio.Event()
        wire = Wire.make(cluster.cluster_secret, self._metrics.registry)
        self._dispatcher: Dispatcher = Dispatcher(settings, lambda *to: self._membership.send(*to), self._metrics)
        self._membership = Membership(wire, self._dispatcher, self._changed.set)
        self._workers = workers
        self._keys = Keys(settings.api_key, settings.tenants_file)
        self._tenant_states = defaultdict[str, TenantState](TenantState)
        self._metrics.watch(self._dispatcher, lambda: self._keys.is_stale)
        self._metrics.add_tenants(self._keys.names)
        self._model: ServedModel | None = None
        self._chat_template = read_template(settings.chat_template) if settings.chat_template else None
        self._active: set[Generation] = set()
        self._drain_timeout_s, self._draining = cluster.drain_timeout, False
        self._dialects = dialects or dialects_for(settings)
        self._dialect_at: dict[str, Dialect] = {}  # by path

    async def run(self, http: socket.socket, stopping: asyncio.Event, model: str | None, revision: str | None) -> None:
        app = web.Application(middlewares=[self._guard])
        for dialect in self._dialects:
            generate = partial(self._generate, dialect)
            routes = [web.post(path, partial(generate, parser)) for path, parser in dialect.parsers.items()]
            routes += [web.route(*route, partial(self._query, handler)) for route, handler in dialect.queries.items()]
            self._dialect_at |= {each.resource.canonical: dialect for each in app.add_routes(routes) if each.resource}
        app.router.add_get("/cluster", self._cluster)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._scrape)
        add_page(app)
        if self._settings.origins:
            allow_origins(app, self._settings.origins)
        async with serve_http(app, http) as hang_up:
            logger.info("listening on port %d", http.getsockname()[1])
            tasks = self._find_workers(), self._membership.run(), self._follow_model(model, revision)
            tenants = self._keys.follow(lambda: self._metrics.add_tenants(self._keys.names))
            await until_first(*tasks, tenants, self._drain(stopping, hang_up))
        if self._model:
            await self._trials.close()

    async def _find_workers(self) -> None:
        if isinstance(self._workers, PodWatch):
            await self._workers.run(self._membership.set_addresses)
        else:
            self._membership.set_addresses(self._workers)
            await asyncio.Future()

    async def _drain(self, stopping: asyncio.Event, hang_up: Callable[[], None]) -> None:
        await stopping.wait()
        hang_up()  # or a client that keeps its connection would bring its next request here too
        logger.info("draining")
        self._draining, deadline = True, time.monotonic() + self._drain_timeout_s
        while self._active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._dispatcher.fail_all(Failure(503, "the router is shutting down: send the request again"))

    async def _follow_model(self, name: str | None, revision: str | None) -> None:
        """Keep the served model in step with the workers, which say what it accepts and, if need be, which it is."""
        source, own_tokenizer = self._settings.tokenizer or name, self._settings.tokenizer is not None
        tokenizer = await asyncio.to_thread(Tokenizer, source, None if own_tokenizer else revision) if source else None
        while True:
            await self._changed.wait()
            self._changed.clear()
            awaited = self._wait_for_all and any(member.info is None for member in self._membership.members)
            if awaited or not (decoders := self._membership.ready("decode")):
                continue
            card = max((info.card for info in decoders), key=lambda card: card.max_model_len)
            tokenizer = tokenizer or await asyncio.to_thread(Tokenizer, card.source, card.revision)
            if self._model is None:
                self._trials = GrammarTrials(tokenizer.describe)
                gc.freeze()  # or a full collection would walk all of transformers between two tokens
            name = self._settings.served_model_name or name or card.source
            caches = {(view.fingerprint, view.block_size) for view in self._dispatcher.workers.values()}
            parsers = self._settings.tool_call_parser, self._settings.reasoning_parser
            template = ChatTemplate(tokenizer, self._chat_template, *parsers)
            if self._model is None and (problem := template.call_problem()):
                logger.warning("%s", problem)
            self._model = ServedModel(
                name,
                card.with_eos(tokenizer.eos_token_id),
                tokenizer,
                template,
                frozenset(caches),
                follows_grammars=any(info.vocabulary == tokenizer.digest for info in decoders),
            )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the API key, and give every error the shape of the route's dialect."""
        resource = request.match_info.route.resource
        dialect = self._dialect_at.get(resource.canonical if resource else request.path, self._dialects[0])
        try:
            if request.path not in _OPEN_PATHS:
                request[CLIENT] = self._authorise(request, dialect)
            return await handler(request)
        except ApiError as refusal:
            error = refusal
        except ContextOverflow as overflow:
            error = OverflowApiError(overflow)
        except InvalidRequest as invalid:
            error = ApiError(400, str(invalid), invalid.param)
        except web.RequestPayloadError:
            error = ApiError(400, "the body could not be read: check its Content-Encoding and length")
        except web.HTTPException as unrouted:
            error = ApiError(unrouted.status, f"{unrouted.reason}: {request.method} {request.path}")
        except ConnectionError:
            error = ApiError(400, "the connection closed before the body was complete")
        except Exception:
            logger.exception("%s %s failed", request.method, request.path)
            error = ApiError(500, "the router failed: its log has the details")
        headers = {"Retry-After": str(error.retry_after_s)} if error.status in (429, 503) else None
        response = web.json_response(dialect.render_error(error), status=error.status, headers=headers)
        if self._draining:
            response.force_close()  # so that the client's next try reaches another router
        return response

    def _authorise(self, request: web.Request, dialect: Dialect) -> Client:
        """Check the request's key. A router that requires no key still tells keys apart."""
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        owner = digest(request.headers.get(dialect.key_header or "") or (bearer if scheme.lower() == "bearer" else ""))
        if (tenant := self._keys.tenant(owner)) is None:
            header = f"{dialect.key_header}: KEY" if dialect.key_header else "Authorization: Bearer KEY"
            raise ApiError(401, f"send the API key as '{header}'", code="invalid_api_key")
        return Client(owner, tenant, self._tenant_states[tenant.name])

    def _served(self) -> ServedModel:
        if self._model is None:
            raise ApiError(503, "the model is still loading: wait until /ready answers 200")
        return self._model

    async def _generate(
        self, dialect: Dialect, parser: RequestParser | StatefulParser, request: web.Request
    ) -> web.StreamResponse:
        client, generation = request[CLIENT], None
        try:
            if self._draining:
                raise ApiError(503, "the router is shutting down: send the request again")
            interval_s = self._settings.sse_keep_alive_interval
            keep_alive = dialect.keep_alive, dialect.keep_alive_s if interval_s is None else interval_s
            generation = Generation(client, self._served(), self._trials, self._dispatcher, self._metrics, keep_alive)
            self._active.add(generation)
            return await generation.respond(request, parser)
        finally:
            self._active.discard(generation)
            self._metrics.on_request(client.tenant.name, generation.outcome if generation else "rejected")

    async def _query(self, handler: QueryHandler, request: web.Request) -> web.Response:
        return await handler(self._served(), request)

    async def _cluster(self, request: web.Request) -> web.Response:
        return web.json_response({"workers": self._membership.describe(), "prompt_tokens": self._metrics.prompt_tokens})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        if self._draining:
            raise ApiError(503, "the router is shutting down")
        if self._model is None or not self._membership.ready("decode"):
            raise ApiError(503, "no decode worker is ready")
        return web.Response(text="ok\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        return exposition(self._metrics.registry)
