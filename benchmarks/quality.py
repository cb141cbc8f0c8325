"""What each KV format costs a real model: `python -m benchmarks.quality TABLE GSM8K.jsonl`."""

import argparse
import json
import math
import random
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from benchmarks.measure import print_header, print_row
from disagg import LLM, SamplingParams
from disagg.engine.sequence import Sequence
from disagg.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LENGTH, HAYSTACK = 2048, 4096
USERS = "pelican walrus falcon badger lobster giraffe penguin otter cobra zebra moose hornet".split()  # noqa: SIM905


def start(kv_format: str, dtype: str) -> LLM:
    return LLM(MODEL, dtype=dtype, kv_cache_dtype=kv_format, max_model_len=HAYSTACK + 512, max_num_batched_tokens=256)


def read_text(path: Path) -> list[int]:
    problems = map(json.loads, path.read_text().splitlines())
    return Tokenizer(MODEL).encode("\n\n".join(f"Question: {p['question']}\nAnswer: {p['answer']}" for p in problems))


def perplexity(llm: LLM, text: list[int], passages: int) -> str:
    """Each token attends to the cache as it would have if it had been generated."""
    engine, logprobs = llm._engine, []
    for first in range(0, passages * LENGTH, LENGTH):
        job = engine.card.job(text[first : first + LENGTH], SamplingParams(max_tokens=1))
        engine.scheduler.submit(Sequence("", replace(job, prompt_logprobs=0)))
        while not (outputs := engine.step()):
            pass
        logprobs += [each.chosen for each in outputs[0].sample.prompt_logprobs or ()]
    return f"{math.exp(-fmean(logprobs)):.4f}"


def retrieval(llm: LLM, text: list[int], passages: int) -> str:
    """Codes are strewn evenly over a passage, and each is then asked for."""
    tokenizer, found, gap = Tokenizer(MODEL), 0, HAYSTACK // (len(USERS) + 1)
    for passage in range(passages):
        rng, haystack = random.Random(passage), text[passage * HAYSTACK :]
        codes, prompt = {user: str(rng.randrange(10**5, 10**6)) for user in USERS}, haystack[:gap]
        for index, (user, code) in enumerate(codes.items(), 1):
            prompt += tokenizer.encode(f"\nPassword of {user}={code}\n") + haystack[index * gap :][:gap]
        questions = [prompt + tokenizer.encode(f"\nPassword of {user}=") for user in codes]
        llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        results = llm.generate(questions, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
        found += sum(code == result.outputs[0].text for code, result in zip(codes.values(), results, strict=True))
    return f"{found} of {passages * len(USERS)}"


def main() -> None:
    tables = {"perplexity": (perplexity, 4), "retrieval": (retrieval, 1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--passages", type=int)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--formats", nargs="+", default=["auto", "fp8", "kvarn4"])
    arguments = parser.parse_args()
    text = read_text(arguments.problems)
    measure, passages = tables[arguments.table]
    print_header("--kv-cache-dtype", arguments.table)
    for kv_format in arguments.formats:
        print_row(kv_format, measure(start(kv_format, arguments.dtype), text, arguments.passages or passages))


if __name__ == "__main__":
    main()
