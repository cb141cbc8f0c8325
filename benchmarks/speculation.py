"""Speculation beside plain decoding: `python -m benchmarks.speculation cpu`, with real weights, and `gpu [SHAPE]`."""

import argparse
import gc
import statistics
import time
from unittest.mock import patch

import torch

from benchmarks.cpu import seconds
from benchmarks.loads import Load, running, start, step_seconds
from benchmarks.measure import print_header, print_row
from disagg import LLM, SamplingParams
from disagg.engine.engine import Engine
from disagg.engine.launch import Span
from disagg.engine.speculation.ngram import Ngram

TARGET, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
EDITING = (
    "Fix the spelling mistakes in this text, and change nothing else:\n\n"
    "The harbour was quiet that morning, and the boats lay still while the fog came in from the sea. At the end of "
    "the pier an old man was mending a net, as he had done evry day for forty years. He looked up when the ferry "
    "sounded its horn, and watched the passengers step carefuly onto the wet planks. Most of them hurried towards the"
    " town, but one woman stopped beside him and asked the way to the lighthouse. He pointed north along the cliffs, "
    "and told her that the path would be slipery until the sun came out."
)
WRITING = "Explain to a beginner how a bicycle's gears work."
CASES = {
    "`ngram`, editing a text": ({"method": "ngram"}, EDITING),
    "`ngram`, writing one": ({"method": "ngram"}, WRITING),
    "135M drafting, editing": ({"model": SMALL}, EDITING),
    "135M drafting, writing": ({"model": SMALL}, WRITING),
    "135M always drafting, writing": ({"model": SMALL, "adaptive": False}, WRITING),
}


def cpu() -> None:
    params, settings = SamplingParams(temperature=0, max_tokens=112), {"device": "cpu", "num_kv_blocks": 256}
    plain = LLM(TARGET, max_model_len=1024, enable_prefix_caching=False, **settings)
    print_header("SmolLM2-360M", "Drafts accepted", "Tokens/s", "Plain, tokens/s", "Ratio")
    for name, (config, prompt) in CASES.items():
        llm = LLM(TARGET, max_model_len=1024, enable_prefix_caching=False, speculative_config=config, **settings)

        def reply(engine: LLM, prompt: str = prompt) -> list[int]:
            return engine.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)[0].outputs[0].token_ids

        if (tokens := reply(llm)) != reply(plain):
            raise SystemExit("the tokens differ, so their times mean nothing")
        rounds = [[seconds(lambda each=each: reply(each)) for each in (llm, plain)] for _ in range(3)]
        ours, theirs = (len(tokens) / statistics.median(times) for times in zip(*rounds, strict=True))
        drafts = llm._engine.scheduler.draft_length.drafts
        accepted = f"{drafts['accepted']} of {drafts.total()}"
        print_row(name, accepted, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")


def propose_wrongly(proposer: Ngram, spans: list[Span], device: object) -> None:
    for span in spans:
        span.drafts = [0] * span.num_speculative_tokens


def mean_step_seconds(engine: Engine, load: Load) -> float:
    """With the controller's probes, which a median would hide."""
    with running(engine, load):
        began = time.perf_counter()
        tokens = sum(len(engine.step()) for _ in range(load.steps))
        return (time.perf_counter() - began) * load.streams / tokens


def gpu(shape: str) -> None:
    print_header("Every draft wrong", "KV", "A token, ms", "Plain, ms", "Time ratio")
    cases = {
        "Verifying 4, 1 x 1k": (Load(1, 1024), step_seconds, False),
        "Verifying 4, 1 x 32k": (Load(1, 32768), step_seconds, False),
        "Adaptive length, 64 x 1k": (Load(64, 1024, decodes=400), mean_step_seconds, True),
    }
    for kv_format in ("auto", "fp8", "kvarn4"):
        engine = start(shape, kv_cache_dtype=kv_format, speculative_config={"method": "ngram"})
        for name, (load, measure, engine.scheduler.draft_length.adaptive) in cases.items():
            with patch.object(Ngram, "propose", propose_wrongly):
                ours = measure(engine, load)
            with patch.object(engine.scheduler, "draft_length", None):
                plain = measure(engine, load)
            print_row(name, kv_format, f"{ours * 1e3:.2f}", f"{plain * 1e3:.2f}", f"{ours / plain:.3f}")
        del engine
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["cpu", "gpu"])
    parser.add_argument("shape", nargs="?", default="llama-8b")
    arguments = parser.parse_args()
    cpu() if arguments.table == "cpu" else gpu(arguments.shape)
