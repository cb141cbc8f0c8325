"""Finding, watching and scraping workers."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from disagg.protocol.channel import Caller
from disagg.protocol.identity import PROTOCOL_VERSION, WorkerInfo
from disagg.protocol.listen import authority
from disagg.protocol.load import LOAD_PATH, Load
from disagg.protocol.messages import HEARTBEAT_INTERVAL_S, SILENCE_LIMIT_S, Heartbeat, Message
from disagg.router.dispatch import Dispatcher, Observer
from disagg.router.placement import WorkerView

logger = logging.getLogger(__name__)

_SCRAPE_INTERVAL_S = 0.1
_MOST_SCRAPES_A_SECOND = 300
_RETRY_S = 0.2
_HTTP_TIMEOUT = aiohttp.ClientTimeout(total=2.0)
_UNANSWERED = (aiohttp.ClientError, TimeoutError, ValueError, KeyError, msgspec.DecodeError)


@dataclass
class Member:
    """An address, and the worker that was last found there."""

    host: str
    port: int
    state: str = "starting"  # then ready, down or incompatible
    info: WorkerInfo | None = None
    problem: str | None = None

    @property
    def url(self) -> str:
        return f"http://{authority(self.host, self.port)}"


class Membership:
    def __init__(
        self,
        addresses: list[tuple[str, int]],
        remote_prefill: str,
        observer: Observer,
        on_change: Callable[[], None],
    ) -> None:
        self.members = [Member(host, port) for host, port in dict.fromkeys(addresses)]
        self._callers: dict[str, Caller] = {}
        self.dispatcher = Dispatcher(
            remote_prefill, lambda worker, message: self._callers[worker].send(message), observer
        )
        self._on_change = on_change
        self._model: str | None = None  # the first decode worker's: the router's tokenizer is that model's

    def ready(self, role: str) -> list[WorkerInfo]:
        return [worker.info for worker in self.dispatcher.workers.values() if worker.info.role == role]

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                **{name: getattr(member.info, name, None) for name in ("id", "role", "pid")},
                "state": member.state,
                "address": authority(member.host, member.port),
                "metrics_url": f"{member.url}/metrics",
                "problem": member.problem,
            }
            for member in self.members
        ]

    async def run(self) -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_HTTP_TIMEOUT) as http:
            await asyncio.gather(self._tick(), *(self._follow(member, http) for member in self.members))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            self.dispatcher.on_tick(time.monotonic())

    async def _follow(self, member: Member, http: aiohttp.ClientSession) -> None:
        while True:
            info = None
            with suppress(*_UNANSWERED):
                async with http.get(f"{member.url}/info", raise_for_status=True) as response:
                    info = msgspec.json.decode(await response.read(), type=WorkerInfo)
            if info is not None and info.id not in self._callers and self._admits(member, info):
                await self._watch(member, info, http)
            await asyncio.sleep(_RETRY_S)

    def _admits(self, member: Member, info: WorkerInfo) -> bool:
        problem = None
        if info.identity.protocol != PROTOCOL_VERSION:
            problem = f"speaks protocol {info.identity.protocol}, not {PROTOCOL_VERSION}: run the same release on both"
        elif info.role == "decode":
            self._model = self._model or info.identity.model
            if info.identity.model != self._model:
                problem = f"serves {info.card.source}, another model than this router's: give both the same model"
        if problem and (member.info is None or member.info.id != info.id):
            logger.error("%s %s", info.id, problem)
        member.info, member.problem, member.state = info, problem, "incompatible" if problem else "ready"
        return problem is None

    async def _watch(self, member: Member, info: WorkerInfo, http: aiohttp.ClientSession) -> None:
        """Use a worker until it is lost."""
        lost, heard_at = asyncio.Event(), time.monotonic()

        def on_message(message: Message) -> None:
            nonlocal heard_at
            heard_at = time.monotonic()
            self.dispatcher.on_message(message, heard_at)

        view = WorkerView(info, member.host)
        caller = self._callers[info.id] = Caller(member.host, info.control_port, on_message, lost.set)
        scraping = asyncio.create_task(self._scrape(member, view, http))
        logger.info("%s joined from %s", info.id, member.url)
        self.dispatcher.add_worker(view)
        self._note_changes()
        try:
            while not lost.is_set() and time.monotonic() - heard_at < SILENCE_LIMIT_S:
                caller.send(Heartbeat(self.dispatcher.attempts_on(info.id)))
                with suppress(TimeoutError):
                    await asyncio.wait_for(lost.wait(), HEARTBEAT_INTERVAL_S)
        finally:
            scraping.cancel()
            caller.close()
        logger.warning("%s is lost", info.id)
        member.state = "down"
        self.dispatcher.remove_worker(info.id, time.monotonic())
        del self._callers[info.id]
        self._note_changes()

    async def _scrape(self, member: Member, view: WorkerView, http: aiohttp.ClientSession) -> None:
        while True:
            sent_before = list(view.unseen)
            # A failed scrape leaves the old figures. Whether the worker lives is for heartbeats to say.
            with suppress(*_UNANSWERED):
                async with http.get(member.url + LOAD_PATH, raise_for_status=True) as response:
                    load = Load.parse(await response.text())
                self.dispatcher.on_scrape(view, load, sent_before)
            await asyncio.sleep(max(_SCRAPE_INTERVAL_S, len(self._callers) / _MOST_SCRAPES_A_SECOND))

    def _note_changes(self) -> None:
        """A prefill worker that no decode worker can take KV from gets no work, so say why."""
        decoders = self.ready("decode")
        for member in self.members:
            if member.info and member.info.role == "prefill" and member.info.id in self._callers:
                mismatches = [decoder.identity.mismatch(member.info.identity) for decoder in decoders]
                problem = mismatches[0] if mismatches and all(mismatches) else None
                if problem and problem != member.problem:
                    logger.error("%s cannot prefill for %s: it %s", member.info.id, decoders[0].id, problem)
                member.problem, member.state = problem, "incompatible" if problem else "ready"
        self._on_change()
