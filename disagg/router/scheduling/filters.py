"""Which workers may take a request now. A request that no worker may take waits in the router."""

from bisect import insort

from disagg.protocol.step_time import AIM
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.costs import Estimate
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures

PATIENCE = 5  # a late request lets others pass until it has waited this many first-token targets, and is then overdue

_ON_TIME = 0.9  # the share of the first-token target that a prediction may use, since predictions err
_EFFICIENT_STEPS = 4  # whatever the target, a step may last this many lone steps, or the device would idle
_SHORTLISTED = 6  # workers, by each of three measures


def can_decode(worker: WorkerView, request: RequestFeatures) -> bool:
    """Whether a worker could generate the reply, however busy it is now."""
    same_weights = request.weights_id in (None, worker.weights_id)
    fits = request.max_total_tokens <= worker.info.card.max_model_len
    return worker.role == "decode" and not worker.draining and same_weights and fits


def can_prefill(worker: WorkerView, decode: WorkerView, request: RequestFeatures) -> bool:
    """Whether a worker could compute the prompt and hand its KV to `decode`."""
    is_peer = worker.role == "prefill" and worker.handoff_key == decode.handoff_key
    return is_peer and not worker.draining and request.known_tokens < worker.info.card.max_model_len


def needed_tokens(decode: WorkerView, held: int, request: RequestFeatures) -> float:
    """How much free KV a request needs on a decode worker that holds `held` tokens of its prompt."""
    needed = request.known_tokens - held + decode.extra_tokens + request.output_tokens
    return needed + (decode.offloaded_tokens(request.chains) if held else 0)


def has_room(decode: WorkerView, held: int, request: RequestFeatures, state: ClusterState) -> bool:
    """Whether a decode worker has enough free KV for the request, and a place in its batch."""
    needed = needed_tokens(decode, held, request)
    if decode.num_requests and not request.passes and 1 < request.waited_s / state.targets.ttft_s <= PATIENCE:
        # A request that is already late leaves room for one that can still be on time.
        needed += min(state.long_prompt_tokens, decode.info.capacity_tokens / 10)
    return decode.free_tokens >= needed and decode.num_requests < decode.info.max_num_seqs


def would_slow_its_betters(decode: WorkerView, request: RequestFeatures, state: ClusterState) -> bool:
    """Whether an outranked request would carry the worker's steps, which everyone shares, over the target."""
    if not (request.is_outranked and decode.num_requests):
        return False
    step = decode.step_time
    allowed_s = max(AIM * state.targets.itl_s * decode.speedup, _EFFICIENT_STEPS * step.seconds(1))
    return step.seconds(decode.num_requests + 1, decode.context_tokens + request.known_tokens) > allowed_s


def may_try_without_room(decode: WorkerView, request: RequestFeatures, state: ClusterState) -> bool:
    """Whether an overdue request should ask a worker that looks full, because the router's figures may be wrong.

    It does so only when this router has no request left there whose end would make room.
    """
    return request.waited_s / state.targets.ttft_s > PATIENCE and not decode.has_in_flight_load


def is_late(estimate: Estimate, request: RequestFeatures, state: ClusterState) -> bool:
    return request.waited_s + estimate.first_token_s > _ON_TIME * state.targets.ttft_s


def may_start_late(worker: WorkerView, estimate: Estimate, request: RequestFeatures, state: ClusterState) -> bool:
    """Whether a prompt that will be late may start on a worker, where it could make later prompts late too."""
    ttft_s = state.targets.ttft_s
    is_free = worker.behind_s(state.now, request.passes) < 0
    return is_free or (request.waited_s > PATIENCE * ttft_s and estimate.queue_s < ttft_s)


def shortlist(workers: list[WorkerView], request: RequestFeatures) -> list[tuple[WorkerView, int]]:
    """The workers that are worth costing, each with the tokens of the prompt that it holds.

    In a large cluster, these are the best few by step time, by cached prefix and by queue.
    """
    if len(workers) > 3 * _SHORTLISTED:
        workers = [worker for worker in workers if worker.id not in request.failed_on] or workers
        # Sorts are stable, so the quickest also come first among those that are alike in the other two measures.
        workers = sorted(workers, key=lambda w: w.step_time.seconds(w.num_requests + 1, w.context_tokens) / w.speedup)
        by_queue = sorted(workers, key=lambda worker: worker.busy_until)[:_SHORTLISTED]
        workers = list(dict.fromkeys(workers[:_SHORTLISTED] + _holding_most(workers, request) + by_queue))
    return [(worker, worker.held_tokens(request.chains, request.known_tokens)) for worker in workers]


def _holding_most(workers: list[WorkerView], request: RequestFeatures) -> list[WorkerView]:
    """The few workers that hold the most of the prompt.

    One look-up rules out most workers, whereas finding how much a worker holds takes a dozen.
    """
    best: list[tuple[WorkerView, int]] = []
    for worker in workers:
        if len(best) < _SHORTLISTED or worker.holds_over(request.chains, request.known_tokens, best[-1][1]):
            insort(best, (worker, worker.held_tokens(request.chains, request.known_tokens)), key=lambda pair: -pair[1])
            del best[_SHORTLISTED:]
    return [worker for worker, _ in best]
