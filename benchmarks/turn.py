"""The router's own time for one turn of a long conversation: parsing, rendering, tokenising, checking and hashing.

With `--serve`, it also times the turn's first token through a real server, with Llama-3.1-8B's shape.
"""

import argparse
import json
import random
import statistics
import sysconfig
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import save_shape
from disagg.protocol.card import ModelCard
from disagg.protocol.messages import Start, encode
from disagg.router.api import chat
from disagg.router.model import ServedModel
from disagg.text.chat import ChatTemplate
from disagg.text.tokenizer import Tokenizer
from tests.support.cluster import serve

FIRST_MESSAGES, TURNS = 361, 15


def passages(tokenizer: Tokenizer, count: int, tokens: int) -> list[str]:
    """Pieces of the standard library's source, which is like what a coding agent reads."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    ids = tokenizer.encode("".join(file.read_text(encoding="utf-8") for file in files))
    return [tokenizer.decode(ids[start : start + tokens]) for start in range(0, count * tokens, tokens)]


def request_body(texts: list[str], salt: str) -> bytes:
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return json.dumps({"messages": messages, "max_tokens": 1, "cache_salt": salt}).encode()


def turn_ms(model: ServedModel, texts: list[str], salt: str) -> tuple[float, int]:
    body = request_body(texts, salt)
    began = time.perf_counter()
    (prompt,) = model.prepare(chat.parse(body)[0]).prompts
    encode(Start("attempt", prompt.job, None))
    return 1e3 * (time.perf_counter() - began), len(prompt.job.prompt)


def through_a_server(source: str, texts: list[str]) -> None:
    AutoTokenizer.from_pretrained(source).save_pretrained(folder := save_shape("llama-8b"))
    began, times = time.perf_counter(), []
    with serve(folder, "--prefill", 0, "--load-format", "dummy", dtype="bfloat16") as cluster:
        print(f"\nThe server was ready after {time.perf_counter() - began:.1f} s.\n")
        for end in range(FIRST_MESSAGES, len(texts) + 1, 2):
            body, began = request_body(texts[:end], "warm"), time.perf_counter()
            reply = cluster.http.post("/v1/chat/completions", content=body).raise_for_status()
            times.append((1e3 * (time.perf_counter() - began), reply.json()["usage"]))
            time.sleep(0.5)  # as an agent's tool would take
    median_ms, usage = sorted(times[1:], key=lambda each: each[0])[TURNS // 2]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    print_header("Cached tokens", "New tokens", "First token, ms")
    print_row(f"{cached:,}", usage["prompt_tokens"] - cached, f"{median_ms:.1f}")


def main(source: str, serves: bool) -> None:
    tokenizer = Tokenizer(source)
    sizes = {"vocab_size": tokenizer.size, "max_model_len": 2**17}
    card = ModelCard(source=source, revision=None, eos_token_ids=(), sampling_defaults={}, **sizes)
    model = ServedModel(source, card, tokenizer, ChatTemplate(tokenizer), frozenset({("", 16)}), follows_grammars=False)
    texts = passages(tokenizer, FIRST_MESSAGES + 2 * TURNS, 250)
    turn_ms(model, texts[:FIRST_MESSAGES], "warm")
    cold, warm = [], []
    for end in range(FIRST_MESSAGES + 2, len(texts) + 1, 2):  # each turn adds a reply and a message, of 250 tokens each
        cold.append(turn_ms(model, texts[:end], str(random.random())))
        warm.append(turn_ms(model, texts[:end], "warm"))
    print_header("Prompt tokens", "Never seen, ms", "All but 500 tokens seen, ms", "Time ratio")
    cold_ms, warm_ms = (statistics.median(ms for ms, _ in runs) for runs in (cold, warm))
    print_row(f"{warm[TURNS // 2][1]:,}", f"{cold_ms:.1f}", f"{warm_ms:.1f}", f"{warm_ms / cold_ms:.2f}")
    if serves:
        through_a_server(source, texts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--serve", action="store_true", help="also time the first token over HTTP, on a GPU")
    arguments = parser.parse_args()
    main(arguments.tokenizer, arguments.serve)
