"""How many seconds a request is predicted to take on each worker, and what those seconds cost.

A cost weighs seconds against the latency targets: a cost of 1 stands for one missed target. Every cost is finite.
"""

from typing import NamedTuple

from disagg.protocol.step_time import AIM, LEAST_CHUNK, StepWork
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.sources import Prefix

HANDOFF_S = 0.003  # for a hand-off's messages and its last blocks
LONG = 0.5  # a prompt that takes this share of the first-token target makes those behind it late
_STEPS_AHEAD = 1.5  # a new prompt waits for the rest of the running step, and for the one that is already scheduled
_MOST_STEPS_AHEAD = 2.25  # with a margin for noise
_FEWEST_GAPS, _SHORT_GAPS = 7, 16  # steps are shortened for replies between these lengths. More would cost too much
_SHORT_REPLY = 24  # tokens
_LATER_ARRIVALS = 3  # requests that are assumed to queue behind a prompt, and so to wait while it is computed
# Chunks are sized to keep decodes within their target, so delaying or slowing a decode seldom ends in a miss.
_DELAY_RISK, _PACE_RISK = 0.05, 0.3
_PREFIX_DISCOUNT = 0.25  # for a decode worker that holds the whole prompt
_FETCH_COST = 8  # for each first-token target for which a fetch keeps two links busy, and room in a pool idle
_BORROWING_COST = 0.3  # for a long reply on a prefill worker, whose chunks must then be small
_EVICTION_RISK = 3  # for each first-token target that a prompt takes to compute, in a cache that is full
_CROWDING_COST = 0.5  # for a decode worker that has far more requests than the mean
_HEADROOM_COST = 3  # for each first-token target by which a prefill worker is behind


class Estimate(NamedTuple):
    """What computing a prompt on one worker is predicted to take."""

    prefix: Prefix  # what the worker need not compute
    compute_s: float  # the device's time
    queue_s: float  # behind other prompts, or for its prefix to load
    prefill_s: float  # the time on the clock, which includes the decodes that share its steps
    exposed_transfer_s: float = 0.0
    decode_delay_s: float = 0.0  # summed over the requests that decode on that worker

    @property
    def held_tokens(self) -> int:
        return self.prefix.tokens

    @property
    def first_token_s(self) -> float:
        return self.queue_s + self.prefill_s + self.exposed_transfer_s


def estimate_prefill(worker: WorkerView, prefix: Prefix, request: RequestFeatures, state: ClusterState) -> Estimate:
    """Predict the prefill on a worker that has or gets this prefix. It loads while earlier prompts are computed."""
    step, known, budget = worker.step_time, request.known_tokens, worker.info.max_num_batched_tokens
    held, decodes, context = prefix.tokens, worker.num_requests, worker.context_tokens
    compute_s = step.compute_seconds(held, known)
    prefill_s = step.prompt_seconds(held, known, budget, decodes, context, state.targets.itl_s)
    queue = worker.queue_s if prefill_s > LONG * state.targets.ttft_s else worker.short_queue_s
    steps_ahead_s = _STEPS_AHEAD * step.seconds(decodes, context) if decodes else 0.0
    queue_s = max(queue(state.now, request.passes), prefix.load_s, steps_ahead_s)
    return Estimate(prefix, compute_s, queue_s, prefill_s, decode_delay_s=decodes * compute_s)


def with_transfer(estimate: Estimate, prefill: WorkerView, decode: WorkerView, tokens: int) -> Estimate:
    """Add the hand-off of `tokens` to a prefill's estimate.

    The link works while the prompt is computed, so only the time that it needs beyond the prefill is exposed.
    """
    backlog_s = max(prefill.link_bytes / prefill.link_bytes_a_second, decode.link_bytes / decode.link_bytes_a_second)
    moving_s = decode.moved_bytes(tokens) / min(prefill.link_bytes_a_second, decode.link_bytes_a_second)
    exposed_s = HANDOFF_S + max(max(backlog_s - estimate.queue_s, 0) + moving_s - estimate.prefill_s, 0)
    return Estimate(estimate.prefix, estimate.compute_s, estimate.queue_s, estimate.prefill_s, exposed_s)


def prefill_cost(estimate: Estimate, state: ClusterState) -> float:
    """The cost of the request's own wait, and of the delay that its prompt causes to other requests."""
    ttft_s, itl_s = state.targets
    waiting = (estimate.first_token_s / ttft_s) ** 2 + _LATER_ARRIVALS * estimate.compute_s / ttft_s
    waiting += _FETCH_COST * estimate.prefix.fetch_s / ttft_s
    return waiting + _DELAY_RISK * estimate.decode_delay_s / (itl_s * state.usual_output_tokens)


def headroom_cost(decode: WorkerView, behind_s: float, state: ClusterState) -> float:
    """The cost of adding to the queue of a prefill worker that is `behind_s` behind, when long prompts need it.

    It is 0 if a long prompt would take under half the first-token target on the decode worker, and it is charged in
    full if such a prompt would take the whole target there.
    """
    (ttft_s, itl_s), budget = state.targets, decode.info.max_num_batched_tokens
    batch = decode.num_requests, decode.context_tokens
    long_prompt_s = decode.step_time.prompt_seconds(0, state.long_prompt_tokens, budget, *batch, itl_s)
    return _HEADROOM_COST * min(max(2 * long_prompt_s / ttft_s - 1, 0), 1) * behind_s / ttft_s


def decode_cost(decode: WorkerView, held: int, crowd: float, request: RequestFeatures, state: ClusterState) -> float:
    """The cost of the request's own time between tokens, and of what it adds to that of the worker's other requests.

    A worker with more than `crowd` requests counts as crowded.
    """
    step, decodes, context = decode.step_time, decode.num_requests, decode.context_tokens
    allowed_s = state.targets.itl_s * decode.speedup
    before = step.seconds(decodes, context) / allowed_s
    after = step.seconds(decodes + 1, context + request.known_tokens) / allowed_s
    cost = _PACE_RISK * ((decodes + 1) * after * after - decodes * before * before)
    if (
        decode.queue_s(state.now) > state.targets.ttft_s
    ):  # its steps will carry chunks for long, and the least may cost a miss
        work = StepWork(int(decodes) + 1, int(context) + request.known_tokens)
        cost += step.seconds(*work.with_chunk(state.long_prompt_tokens // 2, LEAST_CHUNK)) > allowed_s
    if decode.role == "prefill":
        cost += _BORROWING_COST * min(max(request.output_tokens * state.targets.itl_s / state.targets.ttft_s, 1 / 3), 1)
    return cost - _PREFIX_DISCOUNT * held / request.known_tokens + (_CROWDING_COST if decodes > crowd else 0)


def eviction_cost(decode: WorkerView, request: RequestFeatures, state: ClusterState) -> float:
    """The risk that the prompt, or one that it pushes out, is evicted before its next turn and computed again."""
    if not decode.info.host_capacity_tokens:
        return 0.0  # a pool alone is mostly filled by running requests, which the other costs see
    recompute_s = decode.step_time.compute_seconds(0, request.known_tokens)
    return _EVICTION_RISK * decode.fill * recompute_s / state.targets.ttft_s


def step_target_s(request: RequestFeatures, state: ClusterState) -> float:
    """The inter-token target that a worker is given with a hand-off.

    The second token waits for up to two steps that were scheduled without it. A short reply makes up for that only if
    its other steps are quicker. That costs throughput, so it is for short replies and for requests that outrank others.
    """
    gaps = max(min(request.output_tokens, state.short_output_tokens) - 1, _FEWEST_GAPS)
    if gaps >= _SHORT_GAPS or not (request.outranks or request.output_tokens < _SHORT_REPLY):
        return state.targets.itl_s
    return state.targets.itl_s * gaps / (gaps + _MOST_STEPS_AHEAD) / AIM


def joining_cost(decode: WorkerView, request: RequestFeatures, state: ClusterState) -> float:
    """The chance that the wait to join the batch after a hand-off carries a short reply over the inter-token target.

    Replies are taken to be evenly spread around their usual length, from that of a short one upwards.
    """
    itl_s, usual_gaps = state.targets.itl_s, request.output_tokens - 1
    step_s = decode.step_time.seconds(decode.num_requests + 1, decode.context_tokens + request.known_tokens)
    ahead_s = step_s = step_s / decode.speedup
    if decode.busy_until > state.now or state.busy_share > 0.5:  # in a burst it will have prompts by then
        ahead_s, step_s = max(step_s, AIM * itl_s), max(step_s, AIM * step_target_s(request, state))
    if usual_gaps <= 0 or step_s >= itl_s:
        return 0.0
    fewest_gaps = min(max(state.short_output_tokens - 1, _FEWEST_GAPS / 2), usual_gaps)
    # Where replies are short, the risk is taken at its worst, since a hand-off gains them little.
    steps_ahead = 2 * _STEPS_AHEAD if request.output_tokens < _SHORT_REPLY else _STEPS_AHEAD
    needed_gaps = steps_ahead * ahead_s / (itl_s - step_s)
    return min(max(needed_gaps - fewest_gaps, 0) / (2 * (usual_gaps - fewest_gaps) + 1), 1)
