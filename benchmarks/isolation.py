"""What one client's worst requests do to a bystander, on a real router and worker with a tiny model. It needs Linux.

Beside each input, a bystander probes `/health` and reads a stream. The router's memory is measured at its peak.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, pairwise

import httpx
from msgspec.structs import replace
from transformers import AutoTokenizer

from benchmarks.measure import print_header, print_row
from disagg.launch.process import raise_file_limit
from disagg.router.model import ServedModel
from disagg.text.chat import ChatTemplate
from disagg.text.tokenizer import Tokenizer
from tests.support.bodies import (
    CHAT,
    COMPLETIONS,
    LEAST,
    MIB,
    PARSERS,
    SHAPES,
    MemoryWatch,
    Shape,
    allowed_growth,
    prepare,
)
from tests.support.checkpoints import SMOL, random_model
from tests.support.cluster import Endpoint, Process, wait_for
from tests.support.workers import CARD
from tests.support.workers_live import Worker

Attack = Callable[[Endpoint], tuple[int, str]]  # it returns the bytes that it sent, and what came of them
AMBIGUOUS = 'start: e "."\ne: e e | C\nC: /[a-z ]/'
ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}


def sending(path: str, body: bytes) -> Attack:
    def attack(router: Endpoint) -> tuple[int, str]:
        response = router.http.post(path, content=body)
        message = "" if response.is_success else response.json()["error"]["message"]
        return len(body), f"{response.status_code} {message[:70]}".strip()

    return attack


def posting(path: str, **fields: object) -> Attack:
    return sending(path, json.dumps(LEAST[path] | fields, separators=(",", ":")).encode())


def hanging_up(count: int, body: bytes, sent: bytes) -> Attack:
    """Open many connections, send each some of a body, try one ordinary request, and close them all."""

    def attack(router: Endpoint) -> tuple[int, str]:
        url, head = (
            router.http.base_url,
            f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n",
        )
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.create_connection((url.host, url.port))).sendall(head.encode() + sent)
            time.sleep(2)
            response, queued = router.post("Hi", max_tokens=1), router.metrics()["disagg_requests_queued"]
        wait_for(lambda: not router.metrics()["disagg_requests_queued"])
        took_s = response.elapsed.total_seconds()
        result = f"{queued:.0f} queued, and another request got {response.status_code} in {took_s:.2f} s"
        return count * len(sent), result

    return attack


def named_attacks(tokenizer: AutoTokenizer) -> dict[str, Attack]:
    (letter,), (dot,) = tokenizer.encode("a"), tokenizer.encode(".")
    batch = json.dumps({"prompt": ["Hi"] * 1024, "max_tokens": 2000, "ignore_eos": True}).encode()
    ones, stops = [1] * (MIB // 2), ["a" * 4000 + f"{i:096}" for i in range(64)]

    def constrained(max_tokens: int = 200, **fields: object) -> Attack:
        options = {name: fields.pop(name) for name in ("grammar", "choice", "json", "regex") if name in fields}
        return posting(COMPLETIONS, structured_outputs=options, max_tokens=max_tokens, seed=0, **fields)

    return {
        "1 MiB of wrong `documents`": posting(CHAT, documents=ones),
        "1 MiB of wrong `choice`": posting(CHAT, structured_outputs={"choice": ones}),
        "1 MiB of wrong `tool_calls`": posting(CHAT, messages=[{"role": "assistant", "tool_calls": ones}]),
        "8 MiB of `[]` in `metadata`": posting(CHAT, metadata=[[]] * (8 * MIB // 3)),
        "`/tokenize` with 4 MiB": posting("/tokenize", prompt="1 2 " * MIB),
        "20 batches of 1,024 that hang up": hanging_up(20, batch, batch),
        "4,096 POSTs of only headers": hanging_up(4096, batch, b""),
        "64 long stop strings, nearly matched": posting(
            COMPLETIONS, stop=stops, max_tokens=4200, logit_bias={letter: 100}
        ),
        "An ambiguous grammar, `n` 64": constrained(2000, grammar=AMBIGUOUS, n=64, logit_bias={dot: -100}),
        "`choice` with `ignore_eos`": constrained(choice=["yes", "no"], ignore_eos=True),
        "A schema that requires itself": constrained(json=ENDLESS),
        "A regex that outgrows its lexer": constrained(regex=r"(\w+\s?){1,200}\."),
    }


def shaped_attacks() -> Iterator[tuple[str, Attack]]:
    for shape in SHAPES:
        for place, size in (("at", shape.within), ("past", shape.past)):
            yield f"{shape}, {place} its limit", sending(shape.path, shape.body(size))


def watch(url: str) -> None:
    """The bystander's process. For each line of input, it prints the worst that it has seen since the last one."""
    waits, arrivals = [0.0], [time.monotonic()]

    def probe(http: httpx.Client) -> None:
        while True:
            waits.append(http.get("/health").raise_for_status().elapsed.total_seconds())
            time.sleep(0.02)

    def stream(router: Endpoint) -> None:
        while True:
            with router.stream("Hi", max_tokens=2000) as (_, tokens):
                arrivals.extend(time.monotonic() for _ in tokens)

    threading.Thread(target=probe, args=[httpx.Client(base_url=url, timeout=300)], daemon=True).start()
    threading.Thread(target=stream, args=[Endpoint(url, None)], daemon=True).start()
    for _ in sys.stdin:
        print(max(waits, default=0), max(b - a for a, b in pairwise([*arrivals, time.monotonic()])), flush=True)
        del waits[:], arrivals[:-1]


@contextmanager
def cluster() -> Iterator[tuple[Endpoint, AutoTokenizer]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (tokenizer := AutoTokenizer.from_pretrained(SMOL)).save_pretrained(folder)
        random_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2**17).save_pretrained(folder)
        flags, env = ("--port", 0, "--device", "cpu", "--num-kv-blocks", 2**14), {"OMP_NUM_THREADS": "1"}
        worker = stack.enter_context(Worker("decode", folder, *flags, env=env)).wait_until_ready()
        process = stack.enter_context(Process("router", "--port", 0, "--worker", worker.address))
        router = Endpoint("http://127.0.0.1:" + process.wait_for_log(r"listening on port (\d+)")[1], process)
        wait_for(lambda: router.http.get("/ready").is_success, 120)
        yield router, tokenizer


def measure(router: Endpoint, bystander: subprocess.Popen[str], attack: Attack) -> tuple[str, float, float, int, float]:
    def worst() -> list[float]:
        print(file=bystander.stdin, flush=True)
        return [float(word) for word in bystander.stdout.readline().split()]

    def resumes() -> float:
        return sum(value for name, value in router.metrics().items() if name.startswith("disagg_resumes_total"))

    before, memory, _ = resumes(), MemoryWatch(router.process.popen.pid), worst()
    size, result = attack(router)
    time.sleep(0.2)
    return result, *worst(), round(resumes() - before), memory.growth() / allowed_growth(size)


def scaling() -> None:
    """The router's own time from a body to its jobs, in this process, so that no worker has to compute the prompts."""
    tokenizer = Tokenizer(SMOL)
    card = replace(CARD, vocab_size=tokenizer.size, max_model_len=2**20)
    model = ServedModel("m", card, tokenizer, ChatTemplate(tokenizer), frozenset({("", 16)}), follows_grammars=True)

    def cpu_s(shape: Shape, size: int) -> float:
        body, times = shape.body(size), []
        for _ in range(3):
            began = time.process_time()
            prepare(model, shape, body)
            times.append(time.process_time() - began)
        return min(times)

    ratios = {str(s): cpu_s(s, 10 * s.usual) / cpu_s(s, s.usual) for s in SHAPES if s.path in PARSERS}
    print(f"\nThe time for ten times the usual size, over that for the usual size. Of {len(ratios)} shapes, the worst:")
    print(*(f"  {ratios[name]:.1f} for {name}" for name in sorted(ratios, key=ratios.get)[-5:]), sep="\n")


def main(only: str | None) -> None:
    raise_file_limit()
    with cluster() as (router, tokenizer):
        command, pipe = [sys.executable, "-m", "benchmarks.isolation", "--watch", router.url], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as bystander:
            wait_for(lambda: router.metrics("decode")["disagg_requests_running"], 120)
            print_header("Input", "Result", "`/health`, s", "Stream's pause, s", "Resumes", "Growth, of that allowed")
            for name, attack in chain(named_attacks(tokenizer).items(), shaped_attacks()):
                if not only or re.search(only, name):
                    result, health_s, pause_s, resumes, growth = measure(router, bystander, attack)
                    print_row(name, result, f"{health_s:.2f}", f"{pause_s:.2f}", str(resumes), f"{growth:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="a regex for the inputs to try")
    parser.add_argument("--scaling", action="store_true", help="measure instead how time grows with size")
    parser.add_argument("--watch", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scaling:
        scaling()
    elif arguments.watch:
        watch(arguments.watch)
    else:
        main(arguments.only)
