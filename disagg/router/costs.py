"""What a request is predicted to take in each place, and what that costs. A cost of 1 is one missed target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from disagg.protocol.steptime import AIM
from disagg.router.targets import Targets
from disagg.router.views import WorkerView

Chains = Mapping[tuple[str, int], list[int]]  # by fingerprint and block size: a prompt's hints, the last first

HANDOFF_S = 0.003  # for its messages and its last piece
_STEPS_AHEAD = 1.5  # of a prompt that arrives among streams: the rest of one, and the one that is scheduled already
_LATER_ARRIVALS = 3  # that queue behind a prompt, and so wait for its arithmetic too
# Chunks are sized to hold streams within their target, so delaying or slowing them seldom ends in a miss.
_DELAY_RISK, _PACE_RISK = 0.05, 0.3


@dataclass(frozen=True, slots=True)
class Demand:
    known_tokens: int
    most_tokens: int
    output_tokens: float  # a guess at how many are still to come
    chains: Chains
    waited_s: float = 0.0
    target: str | None = None  # a stream that has begun stays on the same weights
    failed_on: frozenset[str] = frozenset()  # workers to try last
    beside: str | None = None  # the decode worker that has just prefilled its prompt, for another choice


@dataclass(frozen=True, slots=True)
class Situation:
    remote_prefill: str
    targets: Targets
    usual_output_tokens: float
    long_prompt_tokens: int  # that nine in ten recent prompts are within
    now: float


class Estimate(NamedTuple):
    """What computing a prompt in one place is predicted to take."""

    held_tokens: int  # that need no computing
    compute_s: float  # of the device's time
    queue_s: float
    prefill_s: float  # by the clock
    exposed_transfer_s: float = 0.0
    stream_delay_s: float = 0.0  # summed over the streams that run there

    @property
    def first_token_s(self) -> float:
        return self.queue_s + self.prefill_s + self.exposed_transfer_s

    def cost(self, situation: Situation) -> float:
        ttft_s, itl_s = situation.targets
        waiting = (self.first_token_s / ttft_s) ** 2 + _LATER_ARRIVALS * self.compute_s / ttft_s
        return waiting + _DELAY_RISK * self.stream_delay_s / (itl_s * situation.usual_output_tokens)


def held_tokens(worker: WorkerView, demand: Demand) -> int:
    size = worker.block_size
    held = worker.prefixes.blocks_held(demand.chains.get((worker.fingerprint, size), [])) * size
    held = held and held - worker.given_up_tokens
    return held if held < demand.known_tokens else held - size  # the last token is always computed


def holds_over(worker: WorkerView, demand: Demand, tokens: int) -> bool:
    if worker.prefixes.ends_only:
        return held_tokens(worker, demand) > tokens
    chain, blocks = demand.chains.get((worker.fingerprint, worker.block_size), []), tokens // worker.block_size
    return blocks < len(chain) and chain[-1 - blocks] in worker.prefixes


def shelved_tokens(worker: WorkerView, demand: Demand) -> int:
    """Of those that it holds."""
    size = worker.block_size
    return worker.prefixes.blocks_shelved(demand.chains.get((worker.fingerprint, size), [])) * size


def computed_on(worker: WorkerView, held: int, demand: Demand, situation: Situation) -> Estimate:
    step, known, budget = worker.step_time, demand.known_tokens, worker.info.max_num_batched_tokens
    compute_s, queue_s = step.compute_seconds(held, known), max(worker.busy_until - situation.now, 0.0)
    if held and (rate := worker.info.host_bytes_a_second):  # they come back while the prompts ahead are computed
        queue_s = max(queue_s, shelved_tokens(worker, demand) * worker.token_bytes / rate)
    if worker.role == "prefill" or not (streams := worker.streams):
        return Estimate(held, compute_s, queue_s, step.prompt_seconds(held, known, budget))
    queue_s = max(queue_s, _STEPS_AHEAD * step.seconds(streams, worker.context_tokens))
    prefill_s = step.prompt_seconds(held, known, budget, streams, worker.context_tokens, situation.targets.itl_s)
    return Estimate(held, compute_s, queue_s, prefill_s, 0.0, streams * compute_s)


def shipped(computing: Estimate, prefill: WorkerView, decode: WorkerView, tokens: int) -> Estimate:
    """The link works while the prompt is computed, so only what it needs beyond that is exposed."""
    behind_s = max(prefill.link_bytes / prefill.link_bytes_a_second, decode.link_bytes / decode.link_bytes_a_second)
    tokens += decode.state_tokens
    moving_s = tokens * decode.token_bytes / min(prefill.link_bytes_a_second, decode.link_bytes_a_second)
    held, compute_s, queue_s, prefill_s, _, _ = computing
    return Estimate(
        held, compute_s, queue_s, prefill_s, HANDOFF_S + max(max(behind_s - queue_s, 0) + moving_s - prefill_s, 0)
    )


def need_of_headroom(decode: WorkerView, situation: Situation) -> float:
    """0 where a long prompt takes under half the first-token target on this worker, rising to 1 where it takes all."""
    (ttft_s, itl_s), budget = situation.targets, decode.info.max_num_batched_tokens
    beside = budget, decode.streams, decode.context_tokens, itl_s
    return min(max(2 * decode.step_time.prompt_seconds(0, situation.long_prompt_tokens, *beside) / ttft_s - 1, 0), 1)


def decoding_cost(worker: WorkerView, demand: Demand, situation: Situation) -> float:
    """Its own time between tokens, and what it adds to that of the others."""
    step, streams, context = worker.step_time, worker.streams, worker.context_tokens
    allowed_s = situation.targets.itl_s * worker.speedup
    before = step.seconds(streams, context) / allowed_s
    after = step.seconds(streams + 1, context + demand.known_tokens) / allowed_s
    return _PACE_RISK * ((streams + 1) * after * after - streams * before * before)


def joins_late(decode: WorkerView, demand: Demand, situation: Situation) -> bool:
    """Whether the wait for a seat in the batch, after the hand-off, would carry a short reply over the target."""
    itl_s, gaps = situation.targets.itl_s, demand.output_tokens - 1
    step_s = decode.step_time.seconds(decode.streams + 1, decode.context_tokens + demand.known_tokens) / decode.speedup
    if decode.busy_until > situation.now:
        step_s = max(step_s, AIM * itl_s)
    return gaps > 0 and step_s <= itl_s < step_s * (1 + _STEPS_AHEAD / gaps)
