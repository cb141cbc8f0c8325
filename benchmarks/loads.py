"""Steady loads on the real engine. A decoding sequence starts as it does after a hand-off, on random KV."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from benchmarks.shapes import save_shape
from disagg import SamplingParams
from disagg.config.settings import EngineSettings
from disagg.engine.engine import Engine
from disagg.engine.sequence import Sequence
from disagg.engine.startup.build import start_engine
from disagg.protocol.sampling import Sample

WARM_STEPS = 4


@dataclass(frozen=True)
class Load:
    streams: int = 0
    context: int = 0  # of each stream, half-way through the timed steps
    chunk: int = 0  # a new prompt of this length in every step
    top_p: float | None = None  # None is greedy
    decodes: int = 32  # steps to time

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(self.context - 1, 1)] * self.streams + [(0, self.chunk)] * bool(self.chunk)

    @property
    def steps(self) -> int:
        return 5 if self.chunk > 4096 else self.decodes


def start(shape: str, quantization: dict[str, object] | None = None, **settings: object) -> Engine:
    folder = save_shape(shape, quantization=quantization)
    return start_engine(folder, EngineSettings.parse(load_format="dummy", dtype="bfloat16", **settings))


def sequence(engine: Engine, length: int, max_tokens: int, top_p: float | None = None) -> Sequence:
    params = SamplingParams(temperature=1.0 if top_p else 0.0, top_p=top_p, max_tokens=max_tokens, ignore_eos=True)
    return Sequence("", engine.card.job(random.choices(range(engine.card.vocab_size), k=length), params))


@contextmanager
def running(engine: Engine, load: Load) -> Iterator[None]:
    scheduler, budget = engine.scheduler, engine.scheduler.token_budget
    for storage in engine.runner.storages:
        storage.scramble()  # each time, since a packed tile that an earlier load left would read as a page of NaN
    engine.runner.record_event()()
    for _ in range(load.streams):
        stream = sequence(engine, load.context - WARM_STEPS - load.steps // 2, load.steps + 64, load.top_p)
        assert scheduler.reserve(stream), "the pool is too small for this load"
        scheduler.commit(stream, Sample(random.randrange(engine.card.vocab_size)))
    if load.chunk:
        scheduler.token_budget = load.streams + load.chunk
        for _ in range(WARM_STEPS + load.steps + 4):
            scheduler.submit(sequence(engine, load.chunk, 1))
    for _ in range(WARM_STEPS):
        engine.step()
    yield
    scheduler.token_budget = budget
    engine.reset()


def step_seconds(engine: Engine, load: Load, profile: bool = False) -> float:
    with running(engine, load):
        times = []
        for _ in range(load.steps):
            began = time.perf_counter()
            outputs = engine.step() or engine.step()  # one without drafts is read a step late
            times.append(time.perf_counter() - began)
            assert len(outputs) >= len(load.spans) and all(output.finish_reason != "error" for output in outputs)
        if profile:
            print_profile(engine.step)
    return statistics.median(times)


def print_profile(work: Callable[[], object]) -> None:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    for kernel in sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)[:16]:
        print(f"    {kernel.device_time_total:9.0f} us {kernel.count:4} x {kernel.key[:70]}")
