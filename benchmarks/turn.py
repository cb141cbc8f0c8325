"""The router's own time for one turn of a long conversation: parsing, rendering, tokenising, checking and hashing."""

import argparse
import json
import random
import statistics
import sysconfig
import time
from pathlib import Path

from benchmarks.measure import print_header, print_row
from disagg.protocol.card import ModelCard
from disagg.protocol.messages import Start, encode
from disagg.router.api import chat
from disagg.router.model import ServedModel
from disagg.text.chat import ChatTemplate
from disagg.text.tokenizer import Tokenizer

TURNS = 15


def passages(tokenizer: Tokenizer, count: int, tokens: int) -> list[str]:
    """Pieces of the standard library's source, which is like what a coding agent reads."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    ids = tokenizer.encode("".join(file.read_text(encoding="utf-8") for file in files))
    return [tokenizer.decode(ids[start : start + tokens]) for start in range(0, count * tokens, tokens)]


def turn_ms(model: ServedModel, texts: list[str], salt: str) -> tuple[float, int]:
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    body = json.dumps({"messages": messages, "max_tokens": 100, "cache_salt": salt}).encode()
    began = time.perf_counter()
    (prompt,) = model.prepare(chat.parse(body)[0]).prompts
    encode(Start("attempt", prompt.job, None))
    return 1e3 * (time.perf_counter() - began), len(prompt.job.prompt)


def main(source: str) -> None:
    tokenizer = Tokenizer(source)
    sizes = {"vocab_size": tokenizer.size, "max_model_len": 2**17}
    card = ModelCard(source=source, revision=None, eos_token_ids=(), sampling_defaults={}, **sizes)
    model = ServedModel(source, card, tokenizer, ChatTemplate(tokenizer), frozenset({("", 16)}), follows_grammars=False)
    texts = passages(tokenizer, 375 + 2 * TURNS, 250)
    turn_ms(model, texts[:375], "warm")
    cold, warm = [], []
    for end in range(377, len(texts) + 1, 2):  # each turn adds a reply and a message, of 250 tokens each
        cold.append(turn_ms(model, texts[:end], str(random.random())))
        warm.append(turn_ms(model, texts[:end], "warm"))
    print_header("Prompt tokens", "Never seen, ms", "All but 500 tokens seen, ms", "Time ratio")
    cold_ms, warm_ms = (statistics.median(ms for ms, _ in runs) for runs in (cold, warm))
    print_row(f"{warm[TURNS // 2][1]:,}", f"{cold_ms:.1f}", f"{warm_ms:.1f}", f"{warm_ms / cold_ms:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().tokenizer)
