"""The steps of an agent's load on the real engine: `python -m benchmarks.agents MODEL [--sweep] [--profile]`."""

import argparse
import logging
import statistics
import time

import torch

from benchmarks.loads import Load, print_profile, sequence, start, step_seconds
from benchmarks.measure import print_header, print_row
from benchmarks.shapes import AWQ, FP8_BLOCKS, MXFP4, NVFP4
from disagg.engine.engine import Engine
from disagg.engine.graphs import StepKind
from disagg.engine.sequence import Sequence
from disagg.engine.startup.calibration import calibrate, made_up_step, time_step
from disagg.engine.startup.made_up import again
from disagg.engine.step import Step, work_of
from disagg.engine.timing import fit

LONG = 100_000
# The shape, its weights' format and its KV's.
MODELS = {
    "llama-8b": ("llama-8b", None, "auto"),
    "llama-8b-fp8-kv": ("llama-8b", None, "fp8"),
    "llama-8b-kvarn4": ("llama-8b", None, "kvarn4"),
    "llama-8b-awq": ("llama-8b", AWQ, "auto"),
    "llama-8b-nvfp4": ("llama-8b", NVFP4, "auto"),
    "qwen3-1.7b": ("qwen3-1.7b", None, "auto"),
    "deepseek-v2-lite": ("deepseek-v2-lite", None, "auto"),
    "moe": ("qwen3-30b-a3b", FP8_BLOCKS, "auto"),
    "hybrid": ("qwen3.5-35b-a3b", FP8_BLOCKS, "auto"),
    "gpt-oss-20b": ("gpt-oss-20b", MXFP4, "auto"),
    "gemma-4-26b-a4b": ("gemma-4-26b-a4b", None, "auto"),
}
# Most are just past a graph's size, where the padding is worst.
SWEEP = (1, 3, 5, 9, 17, 33, 65, 129, 257, 513, 641, 720, 1025, 1537, 2049, 3073, 4097, 6145, 8192)


def made_up(engine: Engine, decodes: int, context: int, count: int, cached: int) -> Step:
    return tuple(made_up_step(engine.executor, engine.scheduler.max_num_seqs, decodes, context, count, cached).chunks)


def first_token_seconds(engine: Engine, prompt: Sequence) -> float:
    began = time.perf_counter()
    engine.scheduler.submit(prompt)
    while not engine.step():
        pass
    return time.perf_counter() - began


def following(engine: Engine, context: Sequence, count: int, max_tokens: int) -> Sequence:
    """A sequence whose prompt is that of `context`, and then so many new tokens."""
    job = sequence(engine, count, max_tokens).job
    return Sequence("", engine.card.job(context.job.prompt + job.prompt, job.params))


def shared_prefix_seconds(engine: Engine, streams: int, length: int) -> float:
    first_token_seconds(engine, shared := sequence(engine, length, 1))
    for _ in range(streams):
        engine.scheduler.submit(following(engine, shared, 32, 64))
    times = []
    while not engine.scheduler.idle:
        began = time.perf_counter()
        if len(engine.step()) == streams:
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def short_steps(engine: Engine, profile: bool) -> None:
    loads = {f"Decode {streams} x 1k": Load(streams, 1024) for streams in (1, 2, 4, 8, 16, 64)}
    for name, load in (loads | {"Prefill 8k": Load(chunk=8192)}).items():
        print_row(name, f"{step_seconds(engine, load, profile) * 1e3:.2f}", "")
    print_row("Decode 64 on one 8k prefix", f"{shared_prefix_seconds(engine, 64, 8192) * 1e3:.2f}", "")
    engine.reset()


def long_contexts(engine: Engine, profile: bool) -> None:
    """Each step is also predicted, by the step-time model that a worker fits at start."""
    model = fit(calibrate(engine.executor, engine.scheduler.max_num_seqs))
    for storage in engine.runner.storages:
        storage.scramble()
    shapes = {f"{count} new tokens over 100k": (0, 0, count, LONG) for count in (16, 256, 720, 2048)}
    shapes |= {f"{count} new over 100k, beside 8 x 8k": (8, 8192, count, LONG) for count in (128, 400)}
    shapes |= {
        f"Decode {streams} x {size // 1000}k": (streams, size, 0, 0)
        for streams, size in ((1, LONG), (8, 8192), (48, 2000))
    }
    for name, shape in shapes.items():
        seconds = time_step(engine.executor, step := made_up(engine, *shape), 0.2)
        print_row(name, f"{seconds * 1e3:.2f}", f"{model.seconds(*work_of(step)) * 1e3:.2f}")
        if profile:
            print_profile(lambda step=step: [engine.executor.execute(each) for each in (step, ())])
    print_row("100k prompt, cold", f"{first_token_seconds(engine, context := sequence(engine, LONG, 1)) * 1e3:.0f}", "")
    for count in (16, 256, 720):
        times = [first_token_seconds(engine, following(engine, context, count, 1)) for _ in range(5)]
        print_row(f"{count} new over 100k, from submission", f"{statistics.median(times) * 1e3:.2f}", "")
    engine.reset()


def kernel_seconds(engine: Engine, step: Step, tokens: int) -> float:
    """How long the GPU runs kernels for a step with no padding, which is given a graph of exactly its size."""
    forward, executor, step = engine.runner.forward, engine.executor, tuple(map(again, step))
    graphs, sizes = forward.graphs, forward.graphs._sizes[StepKind.MIXED]
    if tokens > 1 and tokens not in sizes:
        with torch.inference_mode():
            graphs.capture(tokens, StepKind.MIXED, forward._made_up_forward(tokens, 2))
    time_step(executor, step, 0.1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for each in (step, step, ()):
            executor.execute(each)
    graphs._sizes[StepKind.MIXED], busy_us, until = sizes, 0.0, 0.0
    for first, last in sorted(
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type.name == "CUDA"
    ):
        busy_us, until = busy_us + max(last - max(first, until), 0), max(last, until)  # kernels may overlap
    return busy_us / 2e6


def sweep(engine: Engine) -> None:
    print_header("A prompt of", "Wall, ms", "Kernels, ms", "Ratio")
    for tokens in SWEEP:
        wall = time_step(engine.executor, step := made_up(engine, 0, 0, tokens, 0), 0.1)
        kernels = kernel_seconds(engine, step, tokens)
        print_row(tokens, f"{wall * 1e3:.2f}", f"{kernels * 1e3:.2f}", f"{wall / kernels:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--sweep", action="store_true", help="compare wall time with kernel time at many step sizes")
    parser.add_argument("--profile", action="store_true", help="list the steps' kernels")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("disagg").setLevel(logging.INFO)  # which shows the graphs' memory
    shape, quantization, kv_format = MODELS[arguments.model]
    began = time.perf_counter()
    engine = start(shape, quantization, kv_cache_dtype=kv_format, max_model_len=-1)
    print(f"{torch.cuda.get_device_name()}: the engine started in {time.perf_counter() - began:.0f} s")
    print_header(arguments.model, "ms", "Predicted, ms")
    short_steps(engine, arguments.profile)
    if engine.card.max_model_len > LONG:
        long_contexts(engine, arguments.profile)
    if arguments.sweep:
        sweep(engine)
