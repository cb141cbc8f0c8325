"""Packed KV and the host tier: `python -m benchmarks.kv formats`, `python -m benchmarks.kv host|write-back [MODEL]`."""

import argparse
import gc
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from benchmarks.loads import Load, start, step_seconds
from benchmarks.measure import print_header, print_row
from benchmarks.shapes import SHAPES, save_shape
from tests.support.workers_live import NotServed, Worker

SAVED = "disagg_kv_tier_blocks_total{host}{saved}"
REPLY_TOKENS = 64


def formats(profile: bool) -> None:
    print_header("Format", "Tokens", "MiB for an 8k prompt", "Decode 32 x 8k, ms", "Prefill 8k, ms")
    plain: list[float] = []
    for name in ("auto", "fp8", "kvarn4"):
        engine = start("llama-8b", kv_cache_dtype=name)
        (layout,), loads = engine.executor.identity.layouts, (Load(32, 8192), Load(chunk=8192))
        figures = [
            engine.scheduler.cache.capacity_tokens,
            len(engine.scheduler.cache.policies[0].shipped(8192, 0)) * layout.block_bytes / 2**20,
        ]
        figures += [1e3 * step_seconds(engine, load, profile) for load in loads]
        plain = plain or figures
        print_row(name, *(f"{own:,.1f} ({own / base:.2f})" for own, base in zip(figures, plain, strict=True)))
        del engine
        gc.collect()
        torch.cuda.empty_cache()


def small_worker(model: str, length: int, *more: object) -> Worker:
    """Its pool holds three requests of about that length."""
    flags = "decode", model, "--load-format", "dummy", "--port", 0, "--max-model-len", length + 16, "--max-num-seqs", 16
    return Worker(*flags, "--num-kv-blocks", 3 * (length // 16 + 1), *more)


def host(model: str, length: int) -> None:
    """Streams run beside short prompts, whose blocks are spilled or just dropped."""
    print_header("Host tier", "An evicted prompt's first token, ms", "A stream's token, ms", "Spilled, GB/s")
    for name, more in (("off", ("--kv-host-cache-bytes", 0)), ("on", ())):
        with small_worker(model, length, *more) as worker:
            worker.wait_until_ready()
            print_row(name, f"{returning_s(worker, length) * 1e3:.1f}", *beside_spills(worker, length))


def prompt(worker: Worker, length: int) -> list[int]:
    return random.choices(range(worker.info.card.vocab_size), k=length)


def returning_s(worker: Worker, length: int) -> float:
    prompts, times = [prompt(worker, length + 1) for _ in range(5)], []
    for each in prompts * 3:
        worker.generate(each, salt="same", max_tokens=1)
        times.append(worker.first_token_s)
        time.sleep(0.2)
    return statistics.median(times[5:])


def beside_spills(worker: Worker, length: int) -> tuple[str, str]:
    tokens, saved, began = length // 16, worker.metrics()[SAVED], time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        streams = [threads.submit(worker.generate, prompt(worker, length // 8), max_tokens=tokens) for _ in range(8)]
        for _ in range(16):
            worker.generate(prompt(worker, length // 8), max_tokens=tokens // 20 + 1)
        assert all(len(stream.result()) == tokens for stream in streams)
    seconds, blocks = time.perf_counter() - began, worker.metrics()[SAVED] - saved
    return (
        f"{seconds / tokens * 1e3:.2f}",
        f"{blocks * worker.info.identity.layouts[0].block_bytes / seconds / 1e9:.2f}",
    )


def write_back(model: str, length: int) -> None:
    """Seven conversations take turns, two at a time. The last tier holds them only if it gives up the running ones."""
    print_header("Host tier", "Turns a second", "A turn, ms", "Cached", "Saved a turn, MB")
    token_bytes = 0
    for name, held in (("Off", 0), ("With room to spare", 9), ("Full", 6.5)):
        with small_worker(model, length, "--kv-host-cache-bytes", int(held * length * token_bytes)) as worker:
            token_bytes = worker.wait_until_ready().info.identity.token_bytes
            print_row(name, *take_turns(worker, [prompt(worker, length - REPLY_TOKENS) for _ in range(7)]))


def take_turns(worker: Worker, prompts: list[list[int]]) -> tuple[str, ...]:
    def turn(each: list[int]) -> tuple[float, float]:
        began = time.perf_counter()
        while True:
            with suppress(NotServed):  # a router would also try again, once the worker had room
                tokens = worker.generate(each, salt="same", max_tokens=REPLY_TOKENS)
                return time.perf_counter() - began, tokens[0].origin.cached_tokens / len(each)
            assert worker.popen.poll() is None, worker.log

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(turn, prompts * 2))
        saved, began = worker.metrics()[SAVED], time.perf_counter()
        times, shares = zip(*threads.map(turn, prompts * 4), strict=True)
    rate, blocks = len(times) / (time.perf_counter() - began), worker.metrics()[SAVED] - saved
    size = blocks * worker.info.identity.layouts[0].block_bytes / len(times)
    return (
        f"{rate:.2f}",
        f"{statistics.median(times) * 1e3:.0f}",
        f"{statistics.fmean(shares):.0%}",
        f"{size / 1e6:.0f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["formats", "host", "write-back"])
    parser.add_argument("model", nargs="?", default="llama-8b", help=f"one of {', '.join(SHAPES)}, or any model")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--profile", action="store_true", help="list each step's kernels above its row")
    arguments = parser.parse_args()
    if arguments.table == "formats":
        formats(arguments.profile)
    else:
        table = host if arguments.table == "host" else write_back
        table(save_shape(arguments.model) if arguments.model in SHAPES else arguments.model, arguments.tokens)
