"""What a worker says of its load. Plain Python, with no I/O or clock."""

import math
from typing import Protocol

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import work_of
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.load import Load

_LINK_MEMORY_S = 10.0
_LINK_FORGOTTEN_AFTER_S = 30.0  # routers avoid a slow link, so it would never show that it has recovered
_LATENCY_S = 0.002  # of any copy. Left in, it would make a link that carries short prompts look slow


class LinkRate:
    """How fast recent hand-offs moved while they were moving."""

    def __init__(self) -> None:
        self._blocks, self._seconds, self._at = 0.0, 0.0, -math.inf

    def observe(self, blocks: int, seconds: float, now: float) -> None:
        kept = math.exp((self._at - now) / _LINK_MEMORY_S) if now > self._at else 1.0
        self._blocks = self._blocks * kept + blocks
        self._seconds, self._at = self._seconds * kept + max(seconds - _LATENCY_S, seconds / 10), now

    def blocks_a_second(self, now: float) -> float:
        return self._blocks / self._seconds if self._seconds and now - self._at < _LINK_FORGOTTEN_AFTER_S else 0.0


class Handoffs(Protocol):
    """Either role's end of them."""

    link: LinkRate

    @property
    def unmoved_blocks(self) -> int: ...


def read_load(info: WorkerInfo, scheduler: Scheduler, handoffs: Handoffs, step_began_at: float, now: float) -> Load:
    """`step_began_at` is of the step that is running, if one is."""
    step_time, pool, sequences = scheduler.step_time, scheduler.pool, scheduler.sequences
    assert step_time is not None
    prompts = scheduler.prompts_in_hand()
    streams = [len(sequence.tokens) for sequence in scheduler.running if len(sequence.tokens) - sequence.computed == 1]
    beside = scheduler.token_budget, len(streams), sum(streams), scheduler.step_target_s
    backlog_s = sum(step_time.prompt_seconds(start, end, *beside) for start, end in prompts)
    if scheduler.in_flight:
        # A step that overruns is taken to need as long again, so a worker that is stuck soon gets no more work.
        expected_s, elapsed_s = step_time.seconds(*work_of(scheduler.in_flight[0])), now - step_began_at
        backlog_s = max(backlog_s - min(elapsed_s, expected_s), backlog_s / 10) + max(elapsed_s - 2 * expected_s, 0)
    block_bytes = info.identity.token_bytes * scheduler.block_size
    held = "leased" if info.role == "prefill" else "active"  # a prefill worker holds blocks only under a lease
    return Load(
        step_time=step_time,
        waiting=len(sequences) - len(scheduler.running),
        running=len(scheduler.running),
        context_tokens=sum([len(sequence.tokens) for sequence in sequences]),
        backlog_s=backlog_s,
        link_bytes_a_second=handoffs.link.blocks_a_second(now) * block_bytes,
        link_backlog_bytes=handoffs.unmoved_blocks * block_bytes,
        blocks={"free": pool.num_free, "cached": pool.num_cached, held: pool.num_held},
        speedup=scheduler.governor.speedup if scheduler.governor else 1.0,
    )
