"""How many seconds a request is predicted to take on each worker, and what those seconds cost.

A cost weighs seconds against the latency targets: a cost of 1 stands for one missed target. Every cost is finite.
"""

from typing import NamedTuple

from disagg.protocol.step_time import AIM
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures

HANDOFF_S = 0.003  # for a hand-off's messages and its last blocks
_STEPS_AHEAD = 1.5  # a new prompt waits for the rest of the running step, and for the one that is already scheduled
_LATER_ARRIVALS = 3  # requests that are assumed to queue behind a prompt, and so to wait while it is computed
# Chunks are sized to keep decodes within their target, so delaying or slowing a decode seldom ends in a miss.
_DELAY_RISK, _PACE_RISK = 0.05, 0.3
_PREFIX_DISCOUNT = 0.25  # for a decode worker that holds the whole prompt
_CROWDING_COST = 0.5  # for a decode worker that has far more requests than the mean
_HEADROOM_COST = 3  # for each first-token target by which a prefill worker is behind


class Estimate(NamedTuple):
    """What computing a prompt on one worker is predicted to take."""

    held_tokens: int  # tokens that the worker has cached, and need not compute
    compute_s: float  # the device's time
    queue_s: float
    prefill_s: float  # the time on the clock, which includes the decodes that share its steps
    exposed_transfer_s: float = 0.0
    decode_delay_s: float = 0.0  # summed over the requests that decode on that worker

    @property
    def first_token_s(self) -> float:
        return self.queue_s + self.prefill_s + self.exposed_transfer_s


def estimate_prefill(worker: WorkerView, held: int, request: RequestFeatures, state: ClusterState) -> Estimate:
    """Predict the prefill on a worker that already holds `held` tokens of the prompt."""
    step, known, budget = worker.step_time, request.known_tokens, worker.info.max_num_batched_tokens
    compute_s, queue_s = step.compute_seconds(held, known), worker.queue_s(state.now, request.passes)
    if held and (rate := worker.info.host_bytes_a_second):  # offloaded blocks load while earlier prompts are computed
        queue_s = max(queue_s, worker.offloaded_tokens(request.chains) * worker.token_bytes / rate)
    if worker.role == "prefill" or not (decodes := worker.num_requests):
        return Estimate(held, compute_s, queue_s, step.prompt_seconds(held, known, budget))
    queue_s = max(queue_s, _STEPS_AHEAD * step.seconds(decodes, worker.context_tokens))
    prefill_s = step.prompt_seconds(held, known, budget, decodes, worker.context_tokens, state.targets.itl_s)
    return Estimate(held, compute_s, queue_s, prefill_s, decode_delay_s=decodes * compute_s)


def with_transfer(estimate: Estimate, prefill: WorkerView, decode: WorkerView, tokens: int) -> Estimate:
    """Add the hand-off of `tokens` to a prefill's estimate.

    The link works while the prompt is computed, so only the time that it needs beyond the prefill is exposed.
    """
    backlog_s = max(prefill.link_bytes / prefill.link_bytes_a_second, decode.link_bytes / decode.link_bytes_a_second)
    tokens += decode.state_tokens
    moving_s = tokens * decode.token_bytes / min(prefill.link_bytes_a_second, decode.link_bytes_a_second)
    exposed_s = HANDOFF_S + max(max(backlog_s - estimate.queue_s, 0) + moving_s - estimate.prefill_s, 0)
    return Estimate(estimate.held_tokens, estimate.compute_s, estimate.queue_s, estimate.prefill_s, exposed_s)


def prefill_cost(estimate: Estimate, state: ClusterState) -> float:
    """The cost of the request's own wait, and of the delay that its prompt causes to other requests."""
    ttft_s, itl_s = state.targets
    waiting = (estimate.first_token_s / ttft_s) ** 2 + _LATER_ARRIVALS * estimate.compute_s / ttft_s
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
    return cost - _PREFIX_DISCOUNT * held / request.known_tokens + (_CROWDING_COST if decodes > crowd else 0)


def joining_cost(decode: WorkerView, request: RequestFeatures, state: ClusterState) -> float:
    """One miss if the wait to join the batch after a hand-off would carry a short reply over the inter-token target."""
    itl_s, gaps = state.targets.itl_s, request.output_tokens - 1
    step_s = decode.step_time.seconds(decode.num_requests + 1, decode.context_tokens + request.known_tokens)
    step_s /= decode.speedup
    if decode.busy_until > state.now:
        step_s = max(step_s, AIM * itl_s)
    return 1 if gaps > 0 and step_s <= itl_s < step_s * (1 + _STEPS_AHEAD / gaps) else 0
