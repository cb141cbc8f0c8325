"""A discrete-event simulation of a cluster, which drives the routers' real queue, prefix index and placement."""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import fmean
from typing import cast

from disagg.bench.load.outcomes import Outcome
from disagg.bench.load.segments import Path, paths_of
from disagg.bench.load.workload import PREFIX_BLOCK, Arrival
from disagg.bench.sim.cache import hints_of
from disagg.bench.sim.clock import HOP_S, Clock
from disagg.bench.sim.engine import STEP_NOISE
from disagg.bench.sim.policies import POLICIES, RoutingPolicy
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.workers import Hardware, SimulatedWorker
from disagg.config.settings import RouterSettings
from disagg.kvcache.layout import STATE_SHARE
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity, Role, WorkerInfo
from disagg.protocol.layout import KVLayout
from disagg.protocol.load import scrape_interval_s
from disagg.protocol.messages import HEARTBEAT_INTERVAL_S, Message, Origin, Token, Tokens
from disagg.protocol.sampling import Job, Sample, SamplingParams
from disagg.router.cluster.prefixes import Chain, PrefixIndex
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.router.scheduling.placement import Placement
from disagg.router.scheduling.routed import Failure, RoutedRequest
from disagg.router.scheduling.targets import Targets

# From the client to the router's queue, and the first token's way back: HTTP, parsing, checks and hashes.
_FRONT_S, _FRONT_TOKEN_S = 0.002, 1e-6
_ASSUMED_RATES = {"host": 25e9, "disk": 2e9}  # bytes a second, where the profile has none
_SCRAPES_A_TARGET = 20  # scrapes take much of a simulation's time, so a loose first-token target gets fewer
_SAMPLE = Sample(0)


@dataclass(frozen=True)
class Setting:
    """All of a simulated cluster but its policy and its numbers of workers."""

    profile: Profile  # of the decode workers, and of the prefill workers unless they have their own
    targets: Targets
    link_gbps: float = 200.0  # of each worker
    routers: int = 1
    fetch_gbps: float | None = None  # if it is None, fetches go at the profile's rate, up to the link's
    host_bytes: int = 0  # of each worker
    disk_bytes: int = 0
    step_noise: float = STEP_NOISE
    prefill_profile: Profile | None = None

    def profile_of(self, role: Role) -> Profile:
        return self.prefill_profile if self.prefill_profile and role == "prefill" else self.profile

    def gpus_of(self, prefill: int, decode: int) -> int:
        return prefill * self.profile_of("prefill").tensor_parallel_size + decode * self.profile.tensor_parallel_size

    def decode_workers(self, gpus: int, prefill: int) -> int:
        """As many as fit beside so many prefill workers."""
        return (gpus - self.gpus_of(prefill, 0)) // self.profile.tensor_parallel_size

    def prefill_counts(self, gpus: int) -> list[int]:
        """Each number of prefill workers that leaves room for a decode worker, and no room for one more of either."""
        counts = [count for count in range(1, gpus) if self.decode_workers(gpus, count) > 0]
        return [n for n in counts if self.decode_workers(gpus, n + 1) < self.decode_workers(gpus, n)]


@dataclass(slots=True)
class _Request:
    path: Path
    output_tokens: int
    outcome: Outcome
    on_end: Callable[[], None] | None
    routed: RoutedRequest | None = None


class Simulation:
    def __init__(
        self, setting: Setting, policy: str | RoutingPolicy, mean_prompt_tokens: float, longest_request: int = 1
    ) -> None:
        self.clock = Clock()
        self.workers: dict[str, SimulatedWorker] = {}
        self.outcomes: list[Outcome] = []
        self.reasons: Counter[str] = Counter()
        self.remote_prefills = self.fetches = self.preemptions = self.misses = 0
        self._setting, self._policy = setting, POLICIES[policy] if isinstance(policy, str) else policy
        self._requests: dict[str, _Request] = {}  # those that are due or running
        self._due_at: list[float] = []
        self._names = count()
        # The router's hints are coarse, for speed, but small beside the prompts.
        self._block_size = min(max(2 ** int(math.log2(mean_prompt_tokens / 16)), 16), PREFIX_BLOCK)
        # Of the profile's layouts, only their sizes matter here. A model with windows is taken to have smaller tokens.
        self._held_share = setting.profile.held_share(mean_prompt_tokens)
        self._longest = longest_request
        self._max_model_len = min(setting.profile.max_model_len, self._capacity(setting.profile))
        width = int(Identity(model="", weights="", layouts=setting.profile.layouts).token_bytes * self._held_share / 2)
        blocks = KVLayout(kind="mla", layers=1, heads=1, head_dim=width, dtype="float16", block_size=self._block_size)
        states = [own.unsharded for own in setting.profile.layouts if own.kind == "state"]
        self._identity = Identity(model="", weights="", layouts=(blocks, *states))
        ttft_s, itl_s = setting.targets
        flags = RouterSettings.parse(remote_prefill=self._policy.remote_prefill, ttft_target=ttft_s, itl_target=itl_s)
        self.routers = {
            name: Dispatcher(flags, partial(self._to_worker, name), self, self._policy.place)
            for name in (b"%d" % index for index in range(setting.routers))
        }
        self.clock.at(0.0, self._tick)

    def add_worker(self, role: Role, profile: Profile | None = None, link_gbps: float | None = None) -> SimulatedWorker:
        setting, identity = self._setting, self._identity
        profile, link = profile or setting.profile_of(role), (link_gbps or setting.link_gbps) * 1e9 / 8
        fetch = setting.fetch_gbps * 1e9 / 8 if setting.fetch_gbps else min(profile.load_rates.get("peer", link), link)
        # Ranks that hold the same KV each keep their own copy in the tiers, and each load it.
        tier_rates = {name: rate / profile.kv_copies for name, rate in (_ASSUMED_RATES | profile.load_rates).items()}
        rates = tier_rates | {"link": link, "peer": fetch}
        host, disk = (setting.host_bytes, setting.disk_bytes) if self._policy.has_tiers else (0, 0)
        state_share = STATE_SHARE if identity.state_bytes else 0
        tier_states = int(max(host, disk) * state_share / (identity.state_bytes or 1))
        host, disk = (int(size * (1 - state_share) / identity.token_bytes / profile.kv_copies) for size in (host, disk))
        capacity = self._capacity(profile)
        card = ModelCard(
            source="", revision=None, vocab_size=1, eos_token_ids=(), sampling_defaults={},
            max_model_len=min(profile.max_model_len, capacity),
        )  # fmt: skip
        info = WorkerInfo(
            id=f"{role}-{len(self.workers)}", role=role, pid=0, control_port=1, identity=identity, card=card,
            max_num_batched_tokens=profile.max_num_batched_tokens, max_num_seqs=profile.max_num_seqs,
            capacity_tokens=capacity, step_time=profile.step_time, fetches=self._policy.fetches,
            host_capacity_tokens=host, disk_capacity_tokens=disk, host_bytes_a_second=rates["host"] if host else 0.0,
        )  # fmt: skip
        pool_states = profile.capacity_states or profile.max_num_seqs * 4 // 3
        sizes = profile.layouts[0].stripe_tokens, identity.state_bytes, pool_states, tier_states
        worker = SimulatedWorker(info, Hardware(*sizes, rates, setting.step_noise), self._block_size, self)
        self.workers[info.id] = worker
        for name, router in self.routers.items():
            router.add_worker(view := WorkerView(info, "host"))
            view.prefixes = PrefixIndex(PREFIX_BLOCK, needs_checkpoint=identity.state_bytes > 0)  # none is left out
            phase = (len(self.workers) * len(self.routers) + int(name)) * 0.618 % 1  # so that scrapes are spread out
            self.clock.at(self.clock.now + phase * scrape_interval_s(1), self._scrape, router, view, worker)
        return worker

    def resize(self, role: Role, count: int) -> None:
        """Change the number of a role's workers. Those that are no longer wanted drain."""
        views = next(iter(self.routers.values())).workers.values()
        serving = [view.id for view in views if view.role == role and not view.draining]
        for _ in range(count - len(serving)):
            self.add_worker(role)
        for router in self.routers.values():
            for name in serving[count:]:
                router.workers[name].draining = True

    def send(self, at_s: float, path: Path, output_tokens: int, on_end: Callable[[], None] | None = None) -> Outcome:
        """Have a client send a request. Like most clients it gives no `max_tokens`, so no router knows its length."""
        name, prompt_tokens = str(next(self._names)), path[-1][1]
        self.outcomes.append(outcome := Outcome(at_s, prompt_tokens))
        self._requests[name] = _Request(path, output_tokens, outcome, on_end)
        heapq.heappush(self._due_at, arrives_at := at_s + _FRONT_S + _FRONT_TOKEN_S * prompt_tokens)
        self.clock.at(arrives_at, self._arrive, name)
        return outcome

    def send_all(self, arrivals: list[Arrival]) -> None:
        paths = paths_of([(arrival.prompt_tokens, arrival.prefix_ids) for arrival in arrivals], PREFIX_BLOCK)
        for arrival, path in zip(arrivals, paths, strict=True):
            self.send(arrival.at_s, path, arrival.output_tokens)

    def run(self, most_misses: float = math.inf) -> bool:
        """Run the simulation, and return whether it reached the end without exceeding the allowed misses."""
        advance = self.clock.advance
        while self._requests and self.misses <= most_misses:
            advance()
        return self.misses <= most_misses

    def truth_of(self, attempt: str) -> tuple[Path, int]:
        request = self._requests[attempt.partition("/")[0]]
        return request.path, request.output_tokens

    def to_router(self, router: bytes, message: Message) -> None:
        self.clock.at(arrives_at := self.clock.now + HOP_S, self.routers[router].on_message, message, arrives_at)

    def on_tokens(self, router: bytes, attempt: str, length: int, origin: Origin | None, has_ended: bool) -> None:
        self.clock.at(self.clock.now + HOP_S, self._take_tokens, router, attempt, length, origin, has_ended)

    def on_cache_changed(self, worker: SimulatedWorker) -> None:
        if worker.cache.has_news:
            events = worker.cache.events()
            for router in self.routers.values():
                router.workers[worker.info.id].prefixes.apply(events, self.clock.now)

    def placed(self, placement: Placement, waited_s: float) -> None:
        self.reasons[placement.reason] += 1
        self.remote_prefills += placement.prefill is not None
        self.fetches += placement.source is not None

    def prefilled(self, placement: Placement, took_s: float) -> None:
        pass

    def preempted(self, request: RoutedRequest) -> None:
        self.preemptions += 1

    def resumed(self, request: RoutedRequest, reason: str = "its worker stops") -> None:
        raise AssertionError(f"nothing fails in a simulation, yet a request resumed: {reason}")

    moved = resumed

    def _capacity(self, profile: Profile) -> int:
        """With windows, a long request keeps a smaller share of its KV than the mean one, so it may need more room."""
        longest = min(self._longest, int(profile.capacity_tokens / profile.held_share(self._longest)))
        return max(int(profile.capacity_tokens / self._held_share), longest)

    def _to_worker(self, router: bytes, worker: str, message: Message) -> None:
        self.clock.at(self.clock.now + HOP_S, self.workers[worker].receive, router, message)

    def _arrive(self, name: str) -> None:
        heapq.heappop(self._due_at)
        request = self._requests[name]
        chains = {(self._identity.fingerprint, self._block_size): Chain(hints_of(request.path, self._block_size))}
        prompt = cast(list[int], range(request.outcome.prompt_tokens))  # only its length is read
        room = self._max_model_len - len(prompt)
        job = Job(prompt=prompt, params=SamplingParams(max_tokens=room))
        request.routed = RoutedRequest(name, job, partial(self._deliver, name), self.clock.now, chains)
        self._submit(self.routers[b"%d" % (int(name) % len(self.routers))], request.routed)

    def _submit(self, router: Dispatcher, request: RoutedRequest) -> None:
        router.submit(request, self.clock.now)

    def _catch_up(self, attempt: str, length: int) -> bool:
        """Give a router the middle of a reply, which it would only count. Return whether the attempt is live."""
        request = self._requests.get(attempt.partition("/")[0])
        if not (request and (routed := request.routed) and routed.placement and routed.attempt == attempt):
            return False
        if routed.fruitful_attempt == routed.attempts:
            routed.output += [0] * (length - len(routed.output))
        return True

    def _take_tokens(self, router: bytes, attempt: str, length: int, origin: Origin | None, has_ended: bool) -> None:
        if self._catch_up(attempt, length - 1):
            token = Token(attempt, length - 1, _SAMPLE, "stop" if has_ended else None, origin)
            self.routers[router].on_message(Tokens([token]), self.clock.now)

    def _deliver(self, name: str, token: Token | Failure) -> None:
        request, targets = self._requests[name], self._setting.targets
        outcome = request.outcome
        if isinstance(token, Failure):
            outcome.error, self.misses = token.message, self.misses + 1
        elif not token.position and token.origin:
            outcome.first_s, outcome.cached_tokens = self.clock.now, token.origin.cached_tokens
            outcome.cached_by_tier = token.origin.cached_by_tier
            self.misses += outcome.ttft_s > targets.ttft_s
        if isinstance(token, Token) and token.finish_reason:
            outcome.last_s, outcome.output_tokens = self.clock.now, token.position + 1
            self.misses += outcome.ttft_s <= targets.ttft_s and not outcome.meets(targets)
        if outcome.error or outcome.last_s:
            del self._requests[name]
            if request.on_end:
                request.on_end()

    def _scrape(self, router: Dispatcher, view: WorkerView, worker: SimulatedWorker) -> None:
        router.on_scrape(view, worker.load(), view.newly_accepted(), self.clock.now)
        interval_s = max(scrape_interval_s(len(self.workers)), self._setting.targets.ttft_s / _SCRAPES_A_TARGET)
        self.clock.at(self._next(min(interval_s, HEARTBEAT_INTERVAL_S)), self._scrape, router, view, worker)

    def _next(self, interval_s: float) -> float:
        """The time for something that recurs, past any stretch in which the cluster is empty."""
        is_empty = self._due_at and len(self._due_at) == len(self._requests)
        empty_s = self._due_at[0] - self.clock.now if is_empty else 0.0
        return self.clock.now + max(empty_s // interval_s, 1) * interval_s

    def _tick(self) -> None:
        for worker in self.workers.values():
            for attempt, length in worker.reply_lengths().items():
                self._catch_up(attempt, length)
        for router in self.routers.values():
            router.on_tick(self.clock.now)
        self.clock.at(self._next(HEARTBEAT_INTERVAL_S), self._tick)


def simulate(setting: Setting, policy: str, prefill: int, decode: int, arrivals: list[Arrival]) -> Simulation:
    """A cluster of these workers, ready to run."""
    longest = max(arrival.prompt_tokens + arrival.output_tokens for arrival in arrivals)
    simulation = Simulation(setting, policy, fmean(arrival.prompt_tokens for arrival in arrivals), longest)
    simulation.resize("prefill", prefill)
    simulation.resize("decode", decode)
    simulation.send_all(arrivals)
    return simulation
