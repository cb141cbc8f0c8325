"""The first token of a long conversation from each level of the cache: `python -m benchmarks.tiers [MODEL]`.

Two workers share the device, and each pool holds one conversation. The first has a host tier, and the second a disk
tier. Two copies of the default model do not fit on one card, so it has fewer experts, which leaves its KV the same.
"""

import argparse
import json
import math
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import FP8_BLOCKS, SHAPES, save_shape
from tests.support.cluster import Endpoint, Process, wait_for
from tests.support.workers_live import Worker

ROUNDS, NEW_TOKENS, STREAM_TOKENS = 3, 200, 2000
SHAPE, FEWER_EXPERTS = "qwen3.5-35b-a3b", {"num_experts": 64}


def tokens(worker: Worker, count: int) -> list[int]:
    return random.choices(range(worker.info.card.vocab_size), k=count)


def settle(worker: Worker) -> None:
    """Wait until its tiers have been still for a moment."""
    last, moved_at = None, time.perf_counter()
    while time.perf_counter() - moved_at < 0.3:
        if (now := [count for name, count in worker.metrics().items() if "tier_blocks_total" in name]) != last:
            last, moved_at = now, time.perf_counter()
        time.sleep(0.05)


def blocks_written_a_second(worker: Worker, blocks: int) -> float:
    """Watch its disk tier from the first write until it has so many blocks."""
    samples: list[tuple[float, float]] = []

    def has_all() -> bool:
        if count := worker.metrics()["disagg_kv_tier_blocks_total{disk}{saved}"]:
            samples.append((time.perf_counter(), count))
        return count >= blocks

    wait_for(has_all, 600, 0.02)
    seconds, written = (last - first for first, last in zip(samples[0], samples[-1], strict=True))
    return written / seconds if seconds else math.nan


def first_tokens(first: Worker, second: Worker, length: int) -> None:
    conversations, times = [tokens(first, length) for _ in range(2)], defaultdict(list)

    def turn(row: str, worker: Worker, index: int, tier: str | None, source: Worker | None = None) -> None:
        prompt, peer = conversations[index] + tokens(worker, NEW_TOKENS), source and source.peer
        (token,) = worker.generate(prompt, None, "salt", source=peer, checkpoints=(length,), max_tokens=1)
        found = token.origin.cached_by_tier
        is_as_meant = not tier or found.get(tier, 0) > 0.9 * length
        times[row if is_as_meant else f"Not as meant ({row}), but {found}"].append(worker.first_token_s)

    for index in (0, 1):
        turn("Recomputed", first, index, None)
        settle(first)
    with ThreadPoolExecutor(1) as watcher:
        writing = watcher.submit(blocks_written_a_second, second, length // 16)
        turn("A peer's host tier, by tcp, with the handshake", second, 0, "peer", first)
    for index in (1, 0) * ROUNDS:
        turn("The pool", first, index, "pool")
        turn("The host tier", first, 1 - index, "host")
        settle(first)
        turn("A peer's host tier, by tcp", second, index, "peer", first)
        settle(second)
    for index in (1, 0):
        turn("The disk tier", second, index, "disk")
        settle(second)

    print_header("The prefix comes from", "First token, s", "Fastest, s", "Faster than recomputing")
    for row, own in times.items():
        median = statistics.median(own)
        print_row(row, f"{median:.3f}", f"{min(own):.3f}", f"{min(times['Recomputed']) / median:.1f} x")
    size, rates = length * first.info.identity.token_bytes, "disagg_kv_load_bytes_per_second{%s}"
    print(f"\nA conversation has {size / 1e9:.2f} GB of KV. Rates in GB/s:")
    for tier, worker in (("host", first), ("peer", second), ("disk", second)):
        print(f"  loading from the {tier}: {worker.metrics()[rates % tier] / 1e9:.2f}")
    print(f"  writing to the disk: {writing.result() * 16 * size / length / 1e9:.2f}")


def drain(workers: list[Worker], length: int) -> None:
    """Stop the worker of a stream, and count what the other computes of its context."""
    addresses = [word for worker in workers for word in ("--worker", worker.address)]
    with Process("router", "--port", 0, *addresses, "--ttft-target", 3600) as process:
        router = Endpoint("http://127.0.0.1:" + process.wait_for_log(r"listening on port (\d+)")[1], process)
        wait_for(lambda: len(router.workers()) == 2 and router.http.get("/ready").is_success, 120)
        router.http.timeout = 3600
        with router.stream(tokens(workers[0], length), max_tokens=STREAM_TOKENS) as (response, stream):
            times = [time.perf_counter() for _ in zip(range(200), stream, strict=False)]
            old, new = sorted(workers, key=lambda worker: worker.info.id != response.headers["x-disagg-decode"])
            before = len(new.log)
            old.popen.terminate()
            times += [time.perf_counter() for _ in stream]
        moves = re.findall(r"accepted (\d+) tokens, (\d+) of them cached", new.log[before:])
        assert len(times) == STREAM_TOKENS and len(moves) == 1, "the stream did not move"
        (known, cached), pause_s = map(int, moves[0]), max(later - earlier for earlier, later in pairwise(times))
        print(f"\nA drain recomputed {known - cached} of {known} tokens. The longest pause was {pause_s:.3f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help=f"one of {', '.join(SHAPES)}, or any model. Unset: {SHAPE} in FP8")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--host-bytes", type=int, default=10**10, help="it must hold three conversations")
    parser.add_argument("--disk", help="a folder on the disk to measure. Unset: that of temporary files")
    parser.add_argument("--drain", action="store_true", help="also drain a stream of that length, through a router")
    arguments = parser.parse_args()
    model, length = arguments.model, arguments.tokens // 16 * 16
    if model is None:
        config = Path(model := save_shape(SHAPE, True, FP8_BLOCKS), "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | FEWER_EXPERTS))
    elif model in SHAPES:
        model = save_shape(model, True)
    longest = length + (STREAM_TOKENS if arguments.drain else NEW_TOKENS) + 16
    flags = "decode", model, "--load-format", "dummy", "--port", 0, "--kv-transport", "tcp", "--max-model-len", longest
    flags += "--num-kv-blocks", int(1.07 * longest) // 16, "--max-num-seqs", 4, "--gpu-memory-utilization", 0.45
    env = {} if torch.cuda.is_available() else {"OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryDirectory(dir=arguments.disk) as folder,
        Worker(*flags, "--kv-host-cache-bytes", arguments.host_bytes, env=env) as first,
        Worker(*flags, "--kv-host-cache-bytes", 0, "--kv-disk-cache", folder, env=env) as second,
    ):
        blocks, ready_at = first.wait_until_ready().info.host_capacity_tokens // 16, time.perf_counter()
        wait_for(lambda: first.metrics()["disagg_kv_host_blocks{free}"] >= blocks, 120)
        print(f"The host tier was all pinned {time.perf_counter() - ready_at:.1f} s after its worker was ready.\n")
        second.wait_until_ready()
        first_tokens(first, second, length)
        if arguments.drain:
            drain([first, second], length)


if __name__ == "__main__":
    main()
