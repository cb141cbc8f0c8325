"""Which workers may take a request now. A request that no worker may take waits in the router."""

from collections.abc import Collection
from heapq import nsmallest
from operator import attrgetter

from disagg.protocol.step_time import AIM
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.costs import LONG, Estimate
from disagg.router.scheduling.inputs import PATIENCE, YIELDS_FOR, ClusterState, RequestFeatures
from disagg.router.scheduling.sources import Sources

_QUIET = 0.22  # the share of a pool that may be in use when a prompt starts in the background
_ON_TIME = 0.9  # the share of the first-token target that a prediction may use, since predictions err
_EFFICIENT_STEPS = 4  # whatever the target, a step may last this many lone steps, or the device would idle
_SHORTLISTED = 6  # workers, by each of three measures


def can_decode(worker: WorkerView, request: RequestFeatures) -> bool:
    """Whether a worker could generate the reply, however busy it is now."""
    return worker.role == "decode" and _is_able(worker, request)


def _is_able(worker: WorkerView, request: RequestFeatures) -> bool:
    same_weights = request.weights_id in (None, worker.weights_id)
    return not worker.draining and same_weights and request.max_total_tokens <= worker.info.card.max_model_len


def can_prefill(worker: WorkerView, decode: WorkerView, request: RequestFeatures) -> bool:
    """Whether a worker could compute the prompt and hand its KV to `decode`."""
    is_peer = worker.role == "prefill" and worker.handoff_key == decode.handoff_key
    return is_peer and not worker.draining and request.known_tokens < worker.info.card.max_model_len


def spare_decoders(
    workers: list[WorkerView], decoders: list[WorkerView], request: RequestFeatures, state: ClusterState
) -> list[WorkerView]:
    """The prefill workers that may generate the reply in place of these decode workers.

    While one decodes, its chunks are small and its prompts slow. So it may do so only if it would spend less than a
    first-token target on other workers' prompts before the reply ends. If it has prompts now, more are taken to follow,
    unless no decode worker could keep the inter-token target.
    """
    # Nothing is preempted there, so a batch or an outranked request would keep it from others' prompts.
    if state.remote_prefill != "auto" or request.has_siblings or request.is_outranked:
        return []
    (ttft_s, itl_s), now = state.targets, state.now
    reply_s = request.output_tokens * itl_s
    spare = [worker for worker in workers if worker.role == "prefill" and worker.info.fetches]
    if spare and reply_s >= ttft_s:
        is_needed = bool(decoders) and all(_step_s(each, request.known_tokens) > AIM * itl_s for each in decoders)
        spare = [w for w in spare if (is_needed or w.busy_until <= now) and w.prefill_share(now) * reply_s < ttft_s]
    return [worker for worker in spare if _is_able(worker, request)]


def needed_tokens(decode: WorkerView, request: RequestFeatures) -> float:
    """How much free KV a request needs, if it shares none with a running one. Cached blocks count as free."""
    tokens = request.known_tokens + decode.extra_tokens + request.output_tokens
    return tokens * decode.held_share(tokens)


def has_room(decode: WorkerView, request: RequestFeatures, state: ClusterState) -> bool:
    """Whether a worker has enough free KV to decode the request, and a place in its batch."""
    short = needed_tokens(decode, request) - decode.free_tokens
    if decode.num_requests and not request.passes and 1 < request.waited_s / state.targets.ttft_s <= PATIENCE:
        # A request that is already late leaves room for one that can still be on time.
        short += min(state.long_prompt_tokens, decode.info.capacity_tokens / 10)
    if decode.num_requests >= decode.info.max_num_seqs:
        return False
    if short <= 0:
        return True
    short /= decode.held_share(request.known_tokens)  # the length of a shared prefix that would make up for it
    return (
        decode.runs_prefix(request.chains, short) and decode.held(request.chains, request.known_tokens).in_pool >= short
    )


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
    if goes_to_background(estimate, request, state) and not _is_quiet(worker, request, state):
        return False
    is_free = worker.behind_s(state.now, request.passes) < 0
    return is_free or (request.waited_s > PATIENCE * ttft_s and estimate.queue_s < ttft_s)


def must_wait(workers: Collection[WorkerView], request: RequestFeatures, state: ClusterState) -> bool:
    """Whether the workers' queues alone make a request late, and none is free. Then it need not be costed."""
    now, passes, ttft_s = state.now, request.passes, state.targets.ttft_s
    if request.waited_s > PATIENCE * ttft_s:
        return False
    left_s = _ON_TIME * ttft_s - request.waited_s
    return all(worker.short_queue_s(now, passes) > left_s and worker.behind_s(now, passes) >= 0 for worker in workers)


def _is_quiet(worker: WorkerView, request: RequestFeatures, state: ClusterState) -> bool:
    """A long prompt's chunks slow a worker's replies, which then hold their KV for longer. The pool must have room.

    Few workers are seldom quiet, so they get more leeway, and so does a prompt that has nearly waited its longest.
    """
    most_used = _QUIET * (1 + 1 / state.num_workers) + patience_used(request, state) ** 4
    return worker.free_tokens >= (1 - most_used) * worker.info.capacity_tokens


def patience_used(request: RequestFeatures, state: ClusterState) -> float:
    """The share that has passed of the time for which a long prompt may be kept in the background."""
    return request.waited_s / max(request.yields_s, YIELDS_FOR * state.targets.ttft_s)


def goes_to_background(estimate: Estimate, request: RequestFeatures, state: ClusterState) -> bool:
    """Whether a long prompt that will be late anyway should let cached conversations go first on its worker."""
    ttft_s = state.targets.ttft_s
    may_yield = state.is_conversational and not request.outranks and patience_used(request, state) < 1
    return may_yield and estimate.prefill_s > LONG * ttft_s and is_late(estimate, request, state)


def shortlist(workers: list[WorkerView], request: RequestFeatures, sources: Sources) -> list[WorkerView]:
    """The workers of one role that are worth costing. In a large cluster, they are the best few by three measures."""
    if len(workers) <= 3 * _SHORTLISTED:
        return workers
    workers = [worker for worker in workers if worker.id not in request.failed_on] or workers
    by_step = nsmallest(_SHORTLISTED, workers, _step_s)
    by_queue = nsmallest(_SHORTLISTED, workers, attrgetter("busy_until", "num_requests"))
    holders = [worker for worker in sources.holding_most(workers[0].role) if worker in workers]
    return list(dict.fromkeys(by_step + holders + by_queue))


def _step_s(worker: WorkerView, more_context: int = 0) -> float:
    return worker.step_time.seconds(worker.num_requests + 1, worker.context_tokens + more_context) / worker.speedup
