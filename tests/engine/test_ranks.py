"""A worker computes prompts, admits and preempts in order of rank."""

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Sequence, State
from disagg.engine.step import ChunkResult, StepResult
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.manager import KVCacheManager
from disagg.protocol.sampling import Job, Rank, Sample, SamplingParams
from tests.support.workers import LAYOUT


def new_scheduler(blocks=100):
    return Scheduler(KVCacheManager(CacheLayout.of(LAYOUT), blocks), max_num_seqs=8, token_budget=32)


def submit(scheduler, name, length=64, max_tokens=1, **rank):
    job = Job(prompt=[ord(name[0])] * length, params=SamplingParams(max_tokens=max_tokens), rank=Rank(**rank))
    scheduler.submit(sequence := Sequence(name, job))
    return sequence


def step(scheduler):
    chunks = scheduler.schedule()
    scheduler.complete(StepResult(tuple(ChunkResult((Sample(0),) * chunk.samples) for chunk in chunks)))
    return [chunk.request_id for chunk in chunks]


def test_a_prompt_of_a_better_rank_goes_ahead_of_one_that_has_begun_and_of_those_that_wait():
    scheduler = new_scheduler()
    submit(scheduler, "flex", priority=9)
    assert step(scheduler) == ["flex"]
    for name, rank in {
        "extra": {"is_extra_choice": True},
        "a": {},
        "urgent": {"priority": -1, "is_over_share": True},
        "b": {},
    }.items():
        submit(scheduler, name, **rank)
    order = [name for _ in range(9) for name in step(scheduler)]
    assert order == ["urgent", "urgent", "a", "a", "b", "b", "extra", "extra", "flex"]


def test_the_least_urgent_is_preempted_though_it_is_the_oldest_and_does_not_keep_urgent_ones_out():
    scheduler = new_scheduler(blocks=9)
    flex = submit(scheduler, "flex", 30, 100, priority=9)
    step(scheduler)
    others = [submit(scheduler, name, 14, 100) for name in "ab"]
    while not scheduler.preemptions:
        step(scheduler)
    assert [each.state for each in (flex, *others)] == [State.WAITING, State.RUNNING, State.RUNNING]
    late, urgent = (Sequence("", Job(prompt=[1], params=SamplingParams(), rank=Rank(each))) for each in (9, 0))
    assert (scheduler.reserve(late), scheduler.reserve(urgent)) == (False, True)
