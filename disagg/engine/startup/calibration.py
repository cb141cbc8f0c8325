"""Timing made-up steps on an engine whose pool is still empty."""

import random
import statistics
import time
from itertools import pairwise

from disagg.engine.engine import Engine
from disagg.engine.sequence import Chunk, Sequence, Step, work_of
from disagg.engine.startup.meters import measuring_alone
from disagg.engine.startup.warm_up import PLAIN
from disagg.engine.timing import Timing, fit
from disagg.protocol.sampling import Job

Shape = tuple[int, int, int, int]  # streams, the context of each, a prompt's chunk, and where that starts

_ON_CPU: list[Shape] = [(1, 8, 0, 0), (8, 8, 0, 0), (8, 512, 0, 0), (0, 0, 32, 0), (0, 0, 128, 0), (0, 0, 128, 896)]
_ON_GPU: list[Shape] = [
    *((streams, context, 0, 0) for streams in (1, 32, 128, 256) for context in (64, 1024)),
    *((32, 1024, chunk, start) for chunk, start in ((128, 0), (448, 0), (448, 8192), (1024, 2048))),
    *((0, 0, chunk, start) for chunk, start in ((512, 0), (2048, 0), (2048, 16384), (4096, 0))),
]
_MORE_ON_CPU: list[Shape] = [(2, 256, 0, 0), (4, 1024, 0, 0), (16, 256, 0, 0), (8, 256, 128, 0), (0, 0, 512, 0)]
_MORE_ON_GPU: list[Shape] = [
    *((streams, context, 0, 0) for streams in (4, 16, 64) for context in (512, 4096)),
    *((64, 1536, chunk, start) for chunk in (192, 320, 768, 1536) for start in (0, 4096)),
    *((0, 0, chunk, start) for chunk, start in ((256, 0), (1024, 0), (8192, 0), (8192, 16384))),
]


def calibrate(engine: Engine, thorough: bool = False) -> list[Timing]:
    """A second or two. `thorough` takes more shapes, and keeps at each until a GPU's clock has settled under it."""
    device, forward = engine.runner.device, engine.runner.forward
    few, more = (_ON_GPU, _MORE_ON_GPU) if device.type == "cuda" else (_ON_CPU, _MORE_ON_CPU)
    shapes = few + more if thorough else few
    steps = list({work_of(step): step for step in (_step(engine, *shape) for shape in shapes)}.values())
    used = 1 + max(max(chunk.sequence.table) for step in steps for chunk in step)
    for storage in engine.runner.storages.values():
        storage.scramble(engine.runner.limits.max_seqs if storage.layout.kind == "state" else used)
    with measuring_alone([device]):
        timings = [(work_of(step), _seconds(engine, step, 0.3 if thorough else 0.03)) for step in steps]
    forward.steps.clear()
    if engine.scheduler.governor:
        engine.scheduler.governor.start(fit(timings))
    return timings


def _seconds(engine: Engine, step: Step, least_s: float) -> float:
    """The time between the ends of such steps, run back to back."""
    engine.execute(step)  # with overlap, this one only fills the pipeline
    ends = [time.perf_counter()]
    while len(ends) < 2 + engine.overlap or ends[-1] - ends[0] < least_s:
        engine.execute(step)
        ends.append(time.perf_counter())
        for chunk in step:
            chunk.fresh = False
    engine.execute([])
    return statistics.median(end - start for start, end in pairwise(ends[engine.overlap :]))


def _step(engine: Engine, streams: int, context: int, count: int, start: int) -> Step:
    """The nearest that the engine's limits allow. Each context has blocks of its own while the pool lasts."""
    limits, storage, longest = engine.runner.limits, engine.runner.forward.storage, engine.card.max_model_len - 1
    streams = min(streams, engine.scheduler.max_num_seqs - bool(count))
    count = min(count, limits.max_tokens - streams, longest)
    spans = [(min(context, longest) - 1, 1)] * streams + [(min(start, longest - count), count)] * bool(count)
    step, taken = [], 0
    for seat, (first, length) in enumerate(spans):
        prompt = [0] * first + random.choices(range(limits.vocab_size), k=length)
        sequence, paging = Sequence("", Job(prompt=prompt, params=PLAIN)), storage.layout.paging
        blocks = [(taken + index) % storage.num_blocks for index in range(paging.tail + paging.spanning(len(prompt)))]
        sequence.seat, sequence.tail, sequence.blocks = seat, blocks[: paging.tail], blocks[paging.tail :]
        step.append(Chunk(sequence, first, length, samples=True, fresh=True))
        taken += len(blocks)
    return step
