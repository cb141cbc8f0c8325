"""What one router process can do: `python -m benchmarks.router`.

Streaming is counted in tokens for each second of the server's own processor time, at a pace that both servers keep up
with, so each event is one write. The bare server has its events ready as bytes; the router has a stand-in worker.
"""

import asyncio
import random
import socket
import statistics
import sys
import time
import tracemalloc

import aiohttp
import msgspec
import psutil
import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from benchmarks.measure import print_header, print_row
from disagg.bench.sim.profile import Profile
from disagg.net.channel import Listener, Wire
from disagg.net.serving import serve_http
from disagg.protocol.load import LOAD_PATH
from disagg.protocol.messages import (
    BlockEvents,
    Heartbeat,
    Introduce,
    Introduction,
    Message,
    Missing,
    Origin,
    Start,
    Token,
    Tokens,
)
from disagg.protocol.sampling import Sample
from disagg.router.cluster.prefixes import Chain, PrefixIndex
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import place
from disagg.router.scheduling.targets import Targets
from tests.support.cluster import Endpoint, Process, wait_for
from tests.support.workers import CARD, hold, load, worker_view

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, TOKENS, STEP_S = 256, 300, 0.025
LONG_CARD = msgspec.structs.replace(CARD, source=MODEL, vocab_size=49152, max_model_len=2**17)


async def stand_in_worker(app: web.Application) -> None:
    streams: dict[str, tuple[bytes, int]] = {}

    def on_message(caller: bytes, message: Message) -> bool:
        match message:
            case Introduce():
                control.send(caller, Introduction(info))
            case Heartbeat():
                control.send(caller, Missing([]))
            case Start():
                streams[message.attempt] = caller, 0
        return True

    class Idle:
        collect = load().series

    async def report(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(Idle()) if request.path == LOAD_PATH else msgspec.json.encode(info))

    control = Listener(Wire.make(None, CollectorRegistry()), "127.0.0.1", 0, on_message)
    info = msgspec.structs.replace(worker_view("d", "decode", card=LONG_CARD).info, control_port=control.port)
    app.add_routes([web.get("/info", report), web.get(LOAD_PATH, report)])
    while True:
        await asyncio.sleep(STEP_S)
        tokens = []
        for attempt, (caller, position) in list(streams.items()):
            last, sample = position + 1 == TOKENS, Sample(random.randrange(1000, 40000))
            tokens.append(
                Token(attempt, position, sample, "length" if last else None, None if position else Origin(None, 0))
            )
            streams.pop(attempt) if last else streams.update({attempt: (caller, position + 1)})
        if tokens:
            control.send(caller, Tokens(tokens))


async def bare_server(app: web.Application) -> None:
    step, events = asyncio.Event(), []

    async def learn(request: web.Request) -> web.Response:
        events[:] = [event + b"\n\n" for event in (await request.read()).split(b"\n\n")[:TOKENS]]
        return web.Response()

    async def stream(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            await step.wait()
            await response.write(event)
        return response

    app.add_routes([web.post("/events", learn), web.post("/v1/completions", stream)])
    while True:
        await asyncio.sleep(STEP_S)
        step.set()
        step.clear()


async def run_server(name: str) -> None:
    app, http = web.Application(), socket.create_server(("127.0.0.1", 0), backlog=1024)
    work = asyncio.create_task({"worker": stand_in_worker, "bare": bare_server}[name](app))
    await asyncio.sleep(0)
    async with serve_http(app, http):
        print(f"listening on port {http.getsockname()[1]}", flush=True)
        await work


async def tokens_a_second(server: Endpoint) -> tuple[float, bytes]:
    async def stream(session: aiohttp.ClientSession) -> bytes:
        body = {"prompt": "Once upon a time", "max_tokens": TOKENS, "stream": True}
        async with session.post(f"{server.url}/v1/completions", json=body, raise_for_status=True) as response:
            return await response.read()

    process = psutil.Process(server.process.popen.pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = sum(process.cpu_times()[:2])
        replies = await asyncio.gather(*(stream(session) for _ in range(STREAMS)))
    assert all(reply.count(b'"text":') == TOKENS for reply in replies)
    return STREAMS * TOKENS / (sum(process.cpu_times()[:2]) - before), replies[0]


def streaming() -> None:
    def port(process: Process) -> str:
        return process.wait_for_log(r"listening on port (\d+)")[1]

    own = sys.executable, "-m", "benchmarks.router"
    with (
        Process("worker", command=own) as worker,
        Process("bare", command=own) as plain,
        Process("router", "--port", 0, "--worker", f"127.0.0.1:{port(worker)}", "--ttft-target", 60) as real,
    ):
        router, bare = (Endpoint(f"http://127.0.0.1:{port(process)}", process) for process in (real, plain))
        wait_for(lambda: router.http.get("/ready").is_success, 120)
        rounds = []
        for _ in range(5):
            ours, events = uvloop.run(tokens_a_second(router))
            bare.http.post("/events", content=events)
            rounds.append((ours, uvloop.run(tokens_a_second(bare))[0]))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print_header(f"{STREAMS} streams", "Router, tokens/s", "Bare aiohttp, tokens/s", "Ratio")
    print_row("one core", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}")


def placing(num_prefill: int, num_decode: int, tokens: int) -> None:
    """Every worker holds a part of the prompt, so that each has to be searched, and may lend it."""
    rng, step_time = random.Random(0), Profile.load("h100-llama-8b").step_time
    hints, workers = [rng.getrandbits(56) for _ in range(tokens // 16)], []
    for index in range(num_prefill + num_decode):
        role, streams = ("decode", rng.randrange(64)) if index >= num_prefill else ("prefill", 0)
        gauges = {"running": streams, "context_tokens": 4000 * streams, "backlog_s": rng.random() / 2, "free": 20_000}
        view = worker_view(str(index), role, card=LONG_CARD, budget=8192, fetches=True, step_time=step_time, **gauges)
        held = hints[: rng.randrange(1, len(hints))] + [rng.getrandbits(56) for _ in range(20_000)]
        hold(view, held[: len(hints) // 8], offloaded=held[len(hints) // 8 :])
        workers.append(view)
    times = []
    for _ in range(200):
        features = RequestFeatures(tokens, tokens + 256, 256, {(workers[0].fingerprint, 16): Chain(hints, 16)})
        began = time.perf_counter()
        assert place(workers, features, ClusterState("auto", Targets(5, 0.04), 256, 20_000, 0.0))
        times.append(time.perf_counter() - began)
    cluster = f"{num_prefill} prefill and {num_decode} decode workers"
    print(f"Placing {tokens:,} tokens among {cluster}: {statistics.median(times) * 1e3:.2f} ms")


def indexing() -> None:
    """Ten workers hold 10 million tokens each, which have been replaced once over, with a state for every 10,000."""
    rng, indexes = random.Random(0), [PrefixIndex(needs_checkpoint=True) for _ in range(10)]
    tracemalloc.start()
    for index in indexes:
        seeds = [rng.getrandbits(52) for _ in range(200)]
        for turn, seed in enumerate(seeds):
            # As a worker does, this sends only the hints that are multiples of the stride.
            new, old = (list(range(16 * each, 16 * each + 100_000 // 16, 16)) for each in (seed, seeds[turn - 100]))
            gone = old if turn >= 100 else []
            index.apply(BlockEvents(turn, [], gone, False, new, [], new[::39], gone[::39]), 0.0)
    print(f"The index of 100 million tokens: {tracemalloc.get_traced_memory()[0] / 2**20:.0f} MiB")
    tracemalloc.stop()


if __name__ == "__main__":
    if sys.argv[1:]:
        uvloop.run(run_server(sys.argv[1]))
    else:
        placing(1, 7, 100_000)
        placing(64, 192, 2**15)
        placing(64, 192, 100_000)
        indexing()
        streaming()
