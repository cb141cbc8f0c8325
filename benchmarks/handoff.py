"""What the hand-off of one long prompt costs: `python -m benchmarks.handoff SHAPE`.

A prefill and a decode worker share the device. The prefill alone is the same prompt on the decode worker itself.
"""

import argparse
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import SHAPES, save_shape
from disagg.cli.main import main as run_command
from disagg.transfer import tcp
from tests.support.workers_live import Worker

ROUNDS = 5
PACES = {"tcp": 0, "tcp at 25 Gbit/s": 25, "tcp at 10 Gbit/s": 10}
_SO_MAX_PACING_RATE = 47


def paced_worker(pace_file: Path) -> None:
    """A worker whose sockets the kernel paces, between them, to the Gbit/s in a file."""
    connections: list[socket.socket] = []
    tune = tcp.tune

    def remember(connection: socket.socket, receive_timeout_s: int) -> None:
        tune(connection, receive_timeout_s)
        connections.append(connection)

    def follow() -> None:
        while True:
            rate = int(float(pace_file.read_text() or 0) * 1e9 / 8 / tcp.SOCKETS)
            for connection in [connection for connection in connections if connection.fileno() >= 0]:
                connection.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, rate or -1)
            time.sleep(0.2)

    tcp.tune = remember
    threading.Thread(target=follow, daemon=True).start()
    run_command()


def measure(name: str, decode: Worker, prefill: Worker, length: int) -> None:
    def prompt() -> list[int]:
        return random.choices(range(decode.info.card.vocab_size), k=length)

    rounds = []
    for _ in range(ROUNDS + 1):
        decode.generate(prompt(), max_tokens=1)
        alone, before, sent = decode.first_token_s, decode.metrics(), decode.received_bytes()
        (token,) = decode.generate(prompt(), prefill.peer, max_tokens=1)
        assert token.origin.prefill_worker, decode.log
        exposed = decode.metrics()["disagg_handoff_exposed_seconds_sum"] - before["disagg_handoff_exposed_seconds_sum"]
        rounds.append((alone, decode.first_token_s - exposed, exposed, decode.received_bytes() - sent))
    alone, shipping, exposed, size = map(statistics.median, zip(*rounds[1:], strict=True))
    times = (f"{alone * 1e3:.1f}", f"{shipping * 1e3:.1f} ({shipping / alone - 1:+.1%})")
    print_row(name, f"{size / 2**20:.0f}", *times, f"{exposed * 1e3:.1f} ({exposed / alone:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"one of {', '.join(SHAPES)}, or any model")
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    model, length = save_shape(arguments.model) if arguments.model in SHAPES else arguments.model, arguments.tokens
    flags = model, "--load-format", "dummy", "--port", 0, "--num-kv-blocks", length // 8, "--max-model-len", length + 16
    flags += "--max-num-seqs", 8  # fewer graphs, for a quicker start
    # The same cores for a prefill, wherever it runs.
    env = {} if torch.cuda.is_available() else {"OMP_NUM_THREADS": "1"}
    print_header("Transport", "MiB", "Prefill alone, ms", "While shipping, ms", "Exposed, ms")
    with tempfile.NamedTemporaryFile() as pace_file:
        paced = sys.executable, "-m", "benchmarks.handoff", "--paced-by", pace_file.name
        with Worker("prefill", *flags, command=paced, env=env) as prefill:
            for transport in ("tcp", "cuda-ipc" if torch.cuda.is_available() else "shm"):
                with Worker("decode", *flags, "--kv-transport", transport, env=env) as decode:
                    workers = decode.wait_until_ready(), prefill.wait_until_ready()
                    for name, gbits in (PACES if transport == "tcp" else {transport: 0}).items():
                        Path(pace_file.name).write_text(str(gbits))
                        measure(name, *workers, length)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--paced-by"]:
        _, pace = sys.argv.pop(1), sys.argv.pop(1)
        paced_worker(Path(pace))
    else:
        main()
