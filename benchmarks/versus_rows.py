"""Times one engine's offline `LLM` for `benchmarks.versus`. It imports nothing of ours unless it is to time ours."""

import importlib
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

LONG_CONTEXT, STEP_TOKENS = 100_000, 8192
SHORT_REPLY, LONG_REPLY = 8, 104
THROUGHPUT_ROW = "256 x (1,024 in, 256 out), tokens/s"


class Timer:
    """Both engines are given the same prompts, since each draws them from the same seed in the same order."""

    def __init__(self, package: str, model: str, settings: dict[str, Any]) -> None:
        self._engine, self._random = importlib.import_module(package), random.Random(0)
        self._llm = self._engine.LLM(model, **settings)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(1000, 100_000), k=length)

    def seconds(self, prompts: list[list[int]], max_tokens: int = 1, cached: int = 0) -> float:
        """Of one call of `generate`, in which each prompt must find about `cached` tokens in the prefix cache."""
        params = self._engine.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        began = time.perf_counter()
        results = self._llm.generate(inputs, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        assert all(len(result.outputs[0].token_ids) == max_tokens for result in results)
        assert all(result.num_cached_tokens >= cached - 16 for result in results), "the pool is too small"
        return seconds

    def decode_ms(self, prompts: list[list[int]]) -> float:
        """A step's time, from the difference between long and short replies to prompts that are already cached."""
        self.seconds(prompts, SHORT_REPLY)
        short, long = (
            statistics.median(self.seconds(prompts, tokens, cached=len(prompts[0])) for _ in range(3))
            for tokens in (SHORT_REPLY, LONG_REPLY)
        )
        return 1e3 * (long - short) / (LONG_REPLY - SHORT_REPLY)

    def prefill_ms(self, length: int, context: list[int]) -> float:
        times = [self.seconds([context + self.prompt(length)], cached=len(context)) for _ in range(4)]
        return 1e3 * statistics.median(times[1:])

    def rows(self) -> Iterator[tuple[str, float]]:
        for streams, context in ((1, 1), (8, 1), (64, 2)):
            prompts = [self.prompt(1024 * context) for _ in range(streams)]
            yield f"Decode {streams} x {context}k", self.decode_ms(prompts)
        shared = self.prompt(8192)
        self.seconds([shared])
        yield "Decode 64 on one 8k prefix", self.decode_ms([shared + self.prompt(32) for _ in range(64)])
        for length in (720, 2048, 8192):
            yield f"Prefill {length:,}", self.prefill_ms(length, [])
        conversation = self.prompt(LONG_CONTEXT)
        # vLLM compiles kernels for a step's size when it first meets it, so each size is met before it is timed.
        self.seconds([self.prompt(LONG_CONTEXT % STEP_TOKENS)])
        yield "Prefill 100k", 1e3 * self.seconds([conversation])
        yield "Decode 1 x 100k", self.decode_ms([conversation])
        for length in (16, 256, 720):
            yield f"{length} new tokens over 100k cached", self.prefill_ms(length, conversation)
        self.seconds([self.prompt(1024) for _ in range(256)], 40)
        yield THROUGHPUT_ROW, 256 * 256 / self.seconds([self.prompt(1024) for _ in range(256)], 256)


if __name__ == "__main__":
    package, model, settings, out = sys.argv[1:]
    rows = {}
    for name, value in Timer(package, model, json.loads(settings)).rows():
        print(f"{package}: {name}: {value:.2f}", file=sys.stderr, flush=True)
        rows[name] = value
    releases = {name: version(name) for name in ("torch", "triton", *["vllm"] * (package == "vllm"))}
    Path(out).write_text(json.dumps({"releases": releases, "rows": rows}))
