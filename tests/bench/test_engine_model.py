"""The simulator's model of a worker, against the real scheduler and block pool on the same step times."""

import random
from collections import deque
from statistics import fmean

import msgspec
import pytest

from disagg.bench.load.outcomes import Outcome
from disagg.bench.load.workload import PREFIX_BLOCK, Arrival
from disagg.bench.sim.clock import Clock
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting, simulate
from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Sequence
from disagg.engine.step import ChunkResult, StepResult, work_of
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.manager import KVCacheManager
from disagg.protocol.sampling import Job, Sample, SamplingParams
from disagg.router.scheduling.targets import Targets

PROFILE, ITL_S = msgspec.structs.replace(Profile.load("h100-llama-8b"), capacity_tokens=2**17), 0.025
FRONT_S = 0.0028  # and a microsecond for each token: what the simulator adds for HTTP and messages


def run_real(arrivals):
    """As on a GPU, a step is scheduled while the one before it runs."""
    cache = KVCacheManager(CacheLayout.of(*PROFILE.layouts), PROFILE.capacity_tokens // 16)
    scheduler = Scheduler(cache, max_num_seqs=256, token_budget=8192, step_time=lambda: PROFILE.step_time)
    clock, ends, outcomes = Clock(), deque(), [Outcome(each.at_s, each.prompt_tokens) for each in arrivals]

    def launch():
        while len(ends) < 2 and (step := scheduler.schedule()):
            ends.append((ends[-1] if ends else clock.now) + PROFILE.step_time.seconds(*work_of(step)))
            clock.at(ends[-1], complete, step)

    def complete(step):
        ends.popleft()
        for output in scheduler.complete(StepResult(tuple(ChunkResult((Sample(0),) * c.samples) for c in step))):
            outcome = output.sequence.owner
            outcome.first_s, outcome.last_s = outcome.first_s or clock.now, clock.now
            outcome.output_tokens += 1
        launch()

    def arrive(arrival, outcome):
        prompt = [each for each in arrival.prefix_ids for _ in range(PREFIX_BLOCK)][: arrival.prompt_tokens]
        job = Job(prompt=prompt, params=SamplingParams(max_tokens=arrival.output_tokens))
        sequence = Sequence("", job, outcome, itl_target_s=ITL_S)
        assert scheduler.reserve(sequence)
        scheduler.run(sequence)
        if not ends:
            launch()

    for arrival, outcome in zip(arrivals, outcomes, strict=True):
        clock.at(arrival.at_s + FRONT_S + 1e-6 * arrival.prompt_tokens, arrive, arrival, outcome)
    while not (scheduler.idle and outcomes[-1].last_s):
        clock.advance()
    return outcomes, scheduler.prompt_tokens["computed"]


@pytest.mark.parametrize(("rate", "prompt", "output", "prefixes"), [(20, 1000, 60, 400), (3, 9000, 100, 40)])
def test_the_model_gives_the_real_schedulers_latencies_and_hits(rate, prompt, output, prefixes):
    rng, arrivals, at_s = random.Random(0), [], 0.0
    for index in range(150):
        tokens, shared = round(prompt * rng.uniform(0.3, 1.7)), rng.randrange(prefixes)
        ids = [100 * shared + i if i < tokens // 1024 else 10**6 + 100 * index + i for i in range(tokens // 512 + 1)]
        arrivals.append(Arrival(at_s := at_s + rng.expovariate(rate), tokens, rng.randint(2, 2 * output), tuple(ids)))
    real, computed = run_real(arrivals)
    simulation = simulate(Setting(PROFILE, Targets(1000, ITL_S), step_noise=0), "colocated", 0, 1, arrivals)
    simulation.run()
    for latency in ("ttft_s", "itl_s"):
        ours, theirs = (fmean(getattr(each, latency) for each in own) for own in (simulation.outcomes, real))
        assert ours == pytest.approx(theirs, rel=0.05)
    assert simulation.workers["decode-0"].computed_tokens == pytest.approx(computed, rel=0.05)
    assert computed < 0.99 * sum(arrival.prompt_tokens for arrival in arrivals)
