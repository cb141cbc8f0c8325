"""A discrete-event simulation of a cluster, which drives the routers' real dispatch and placement."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from disagg.bench.load.outcomes import Outcome
from disagg.bench.load.workload import PREFIX_BLOCK, Arrival
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.workers import HOP_S, Clock, SimulatedWorker
from disagg.config.settings import RouterSettings
from disagg.kvcache.hashing import hints
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity, Role, WorkerInfo
from disagg.protocol.layout import KVLayout
from disagg.protocol.load import scrape_interval_s
from disagg.protocol.messages import HEARTBEAT_INTERVAL_S, BlockEvents, Message, Token
from disagg.protocol.sampling import Job, SamplingParams
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.costs import Estimate
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.router.scheduling.filters import can_decode
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import Placement, place
from disagg.router.scheduling.routed import Failure, RoutedRequest
from disagg.router.scheduling.targets import Targets

POLICIES = {"auto": "auto", "static": "always", "colocated": "never", "round-robin": "always"}  # and --remote-prefill

# From the client to the router's queue, and the first token's way back: HTTP, parsing, checks and hashes.
_FRONT_S, _FRONT_TOKEN_S = 0.002, 1e-6


@dataclass(frozen=True)
class Setting:
    """All of a simulated cluster but its policy and its numbers of workers."""

    profile: Profile
    targets: Targets
    link_gbps: float = 200.0  # of each worker
    routers: int = 1


def in_turn(workers: Collection[WorkerView], features: RequestFeatures, state: ClusterState) -> Placement | None:
    decoders = [worker for worker in workers if can_decode(worker, features) and not worker.full]
    prefillers = [worker for worker in workers if worker.role == "prefill"]
    if not decoders:
        return None
    decode, prefill = (min(role, key=lambda worker: worker.last_picked) for role in (decoders, prefillers))
    return Placement(decode, prefill, "always", Estimate(0, 0.0, 0.0, 0.0), features.known_tokens)


class Simulation:
    def __init__(self, setting: Setting, policy: str, arrivals: list[Arrival]) -> None:
        self.clock = Clock()
        self.workers: dict[str, SimulatedWorker] = {}
        self.outcomes = [Outcome(arrival.at_s, arrival.prompt_tokens) for arrival in arrivals]
        self.reasons: Counter[str] = Counter()
        self.remote_prefills = self.preemptions = 0
        self._setting, self._arrivals = setting, arrivals
        self._unfinished, self._missed = len(arrivals), 0
        # Blocks are coarse, for speed, but small beside the prompts.
        mean_prompt = fmean(arrival.prompt_tokens for arrival in arrivals)
        self._block_size = min(max(2 ** int(math.log2(mean_prompt / 16)), 16), PREFIX_BLOCK)
        # Of the profile's layouts, only their bytes a token matter here.
        width = Identity(model="", weights="", layouts=setting.profile.layouts).token_bytes // 2
        layouts = (
            KVLayout(kind="mla", layers=1, heads=1, head_dim=width, dtype="float16", block_size=self._block_size),
        )
        self._identity = Identity(model="", weights="", layouts=layouts)
        self._hashes: dict[str, list[bytes]] = {}  # by request
        self._prefixes: dict[tuple[int, int], int] = {}  # a number for each, by its parent's and its last id
        ttft_s, itl_s = setting.targets
        flags = RouterSettings.parse(remote_prefill=POLICIES[policy], ttft_target=ttft_s, itl_target=itl_s)
        self.routers = {
            name: Dispatcher(flags, partial(self._to_worker, name), self, in_turn if policy == "round-robin" else place)
            for name in (b"%d" % index for index in range(setting.routers))
        }
        for index, arrival in enumerate(arrivals):
            self.clock.at(arrival.at_s + _FRONT_S + _FRONT_TOKEN_S * arrival.prompt_tokens, self._arrive, index)
        self._tick()

    def add_worker(self, role: Role, profile: Profile | None = None, link_gbps: float | None = None) -> SimulatedWorker:
        profile = profile or self._setting.profile
        capacity = -(-profile.capacity_tokens // self._block_size) * self._block_size
        card = ModelCard(
            source="", revision=None, vocab_size=1, eos_token_ids=(), sampling_defaults={},
            max_model_len=min(profile.max_model_len, capacity),
        )  # fmt: skip
        info = WorkerInfo(
            id=f"{role}-{len(self.workers)}", role=role, pid=0, control_port=1, identity=self._identity, card=card,
            max_num_batched_tokens=profile.max_num_batched_tokens, max_num_seqs=profile.max_num_seqs,
            capacity_tokens=capacity, step_time=profile.step_time,
        )  # fmt: skip
        worker = self.workers[info.id] = SimulatedWorker(info, (link_gbps or self._setting.link_gbps) * 1e9 / 8, self)
        for name, router in self.routers.items():
            router.add_worker(view := WorkerView(info, "host"))
            worker.feed.subscribe(name, self.clock.now)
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

    def run(self, most_misses: float = math.inf) -> bool:
        """Run the simulation, and return whether it reached the end without exceeding the allowed misses."""
        advance = self.clock.advance
        while self._unfinished and self._missed <= most_misses:
            advance()
        return self._missed <= most_misses

    def hashes_of(self, attempt: str) -> list[bytes]:
        return self._hashes[attempt.partition("/")[0]]

    def to_router(self, router: bytes, worker: str, message: Message) -> None:
        if isinstance(message, BlockEvents):
            self.routers[router].workers[worker].prefixes.apply(message, self.clock.now)
        else:
            self.routers[router].on_message(message, self.clock.now)

    def placed(self, placement: Placement, waited_s: float) -> None:
        self.reasons[placement.reason] += 1
        self.remote_prefills += placement.prefill is not None

    def prefilled(self, placement: Placement, took_s: float) -> None:
        pass

    def preempted(self, request: RoutedRequest) -> None:
        self.preemptions += 1

    def resumed(self, request: RoutedRequest, reason: str) -> None:
        raise AssertionError(f"nothing fails in a simulation, yet a request resumed: {reason}")

    def _to_worker(self, router: bytes, worker: str, message: Message) -> None:
        self.clock.at(self.clock.now + HOP_S, self.workers[worker].receive, router, message)

    def _arrive(self, index: int) -> None:
        arrival, name = self._arrivals[index], str(index)
        self._hashes[name] = hashes = self._make_hashes(index, arrival)
        chains = {
            (self._identity.fingerprint, self._block_size): hints(hashes[: arrival.prompt_tokens // self._block_size])[
                ::-1
            ]
        }
        job = Job(prompt=[0] * arrival.prompt_tokens, params=SamplingParams(max_tokens=arrival.output_tokens))
        request = RoutedRequest(name, job, partial(self._deliver, name, self.outcomes[index]), self.clock.now, chains)
        self._submit(self.routers[b"%d" % (index % len(self.routers))], request, index)

    def _submit(self, router: Dispatcher, request: RoutedRequest, index: int) -> None:
        router.submit(request, self.clock.now)

    def _make_hashes(self, index: int, arrival: Arrival) -> list[bytes]:
        size, numbers, prefix = self._block_size, list[int](), 0
        for last_id in arrival.prefix_ids:
            prefix = self._prefixes.setdefault((prefix, last_id), len(self._prefixes) + 1)
            numbers += range(prefix * PREFIX_BLOCK, prefix * PREFIX_BLOCK + PREFIX_BLOCK // size)
        del numbers[arrival.prompt_tokens // size :]
        own = 2**55 + index * 2**24
        numbers += range(own + len(numbers), own + (arrival.prompt_tokens + arrival.output_tokens) // size)
        return [number.to_bytes(7) for number in numbers]

    def _deliver(self, name: str, outcome: Outcome, token: Token | Failure) -> None:
        assert isinstance(token, Token), token
        if not token.position:
            outcome.first_s = self.clock.now
            self._missed += outcome.ttft_s > self._setting.targets.ttft_s
        if token.finish_reason:
            outcome.last_s, outcome.output_tokens = self.clock.now, token.position + 1
            self._missed += outcome.ttft_s <= self._setting.targets.ttft_s and not outcome.meets(self._setting.targets)
            self._unfinished -= 1
            del self._hashes[name]

    def _scrape(self, router: Dispatcher, view: WorkerView, worker: SimulatedWorker) -> None:
        router.on_scrape(view, worker.load(), view.newly_accepted(), self.clock.now)
        self.clock.at(self._next(scrape_interval_s(len(self.workers))), self._scrape, router, view, worker)

    def _next(self, interval_s: float) -> float:
        """The time for something that recurs, past any stretch in which the cluster is empty."""
        idle = not self._hashes and self._unfinished
        empty_s = self._arrivals[-self._unfinished].at_s - self.clock.now if idle else 0.0
        return self.clock.now + max(empty_s // interval_s, 1) * interval_s

    def _tick(self) -> None:
        for router in self.routers.values():
            router.on_tick(self.clock.now)
        self.clock.at(self._next(HEARTBEAT_INTERVAL_S), self._tick)


def simulate(setting: Setting, policy: str, prefill: int, decode: int, arrivals: list[Arrival]) -> Simulation:
    """A cluster of these workers, ready to run."""
    simulation = Simulation(setting, policy, arrivals)
    simulation.resize("prefill", prefill)
    simulation.resize("decode", decode)
    return simulation
