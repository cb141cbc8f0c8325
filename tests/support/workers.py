"""Workers as a router sees them, for tests with no processes."""

from disagg.config.settings import RouterSettings
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity, WorkerInfo
from disagg.protocol.layout import KVLayout
from disagg.protocol.load import Load
from disagg.protocol.messages import BlockEvents, Origin, Release, Start, Token, Tokens
from disagg.protocol.sampling import Sample, SamplingParams
from disagg.protocol.step_time import StepTime
from disagg.router.cluster.prefixes import Chain
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.router.scheduling.routed import ChoiceGroup, RoutedRequest
from disagg.router.tenants import DEFAULT_TENANT

CARD = ModelCard(source="m", revision=None, vocab_size=9, max_model_len=56, eos_token_ids=(), sampling_defaults={})
LAYOUT = KVLayout(kind="gqa", layers=2, heads=2, head_dim=16, dtype="float32", block_size=16)
# A full step, of 100 tokens, takes 0.11 s.
STEP_TIME = StepTime(base_s=0.01, early_token_s=0.001, token_s=0.001, context_s=0, pair_s=0, knee_tokens=8)


def load(step_time=STEP_TIME, free=1000, **gauges):
    return Load(step_time, blocks={"free": free, "cached": 0}, **gauges)


def worker_view(
    name, role, weights="w", card=CARD, budget=100, places=64, fetches=False, layouts=(LAYOUT,), windows=(), **gauges
):
    identity = Identity(model="m", weights=weights, layouts=layouts)
    sizes = {"max_num_batched_tokens": budget, "max_num_seqs": places, "capacity_tokens": 16000}
    info = WorkerInfo(
        id=name,
        role=role,
        pid=1,
        control_port=1,
        identity=identity,
        card=card,
        step_time=STEP_TIME,
        fetches=fetches,
        windows=windows,
        **sizes,
    )
    view = WorkerView(info, "host")
    view.on_scrape(load(**gauges), [], 0.0)
    return view


def hold(view, in_pool, **elsewhere):
    """Give a view the snapshot of a cache. It asks for another if it then wants a different stride."""
    while view.prefixes.apply(BlockEvents(0, in_pool, [], snapshot=True, **elsewhere), 0.0):
        pass


class Bench:
    """A dispatcher, and what it has sent."""

    def __init__(self, *workers, **settings):
        self.starts, self.released, self.received, self.now = [], [], [], 0.0
        self.others = []
        settings = RouterSettings(**{"ttft_target": 1.0, "itl_target": 0.2} | settings)
        self.dispatcher = Dispatcher(settings, self._send, self)
        for worker in workers:
            self.dispatcher.add_worker(worker)

    def _send(self, worker, message):
        if isinstance(message, Start):
            self.starts.append((worker, message.prefill and message.prefill.id, message))
        elif isinstance(message, Release):
            self.released.append(message.attempt)
        else:
            self.others.append((worker, message))

    def placed(self, *_):
        pass

    prefilled = resumed = preempted = moved = placed

    def submit(self, *names, length=5, hints=None, card=CARD, **more):
        for name in names:
            job, chains = card.job([1] * length, SamplingParams()), {("m-w", 16): Chain(hints)} if hints else {}
            self.dispatcher.submit(RoutedRequest(name, job, self.received.append, self.now, chains, **more), self.now)

    def offer(self, name, choices=1, tenant=DEFAULT_TENANT, priority=0, length=5):
        """A request of so many prompts, as a router offers it. They are returned, or None if the queue refuses."""
        group, job = ChoiceGroup(tenant, priority), CARD.job([1] * length, SamplingParams())
        if not self.dispatcher.admits(group, choices):
            return None
        names = [name] if choices == 1 else [f"{name}{index}" for index in range(choices)]
        requests = [RoutedRequest(each, job, self.received.append, self.now, group=group) for each in names]
        self.dispatcher.submit_all(requests, self.now)
        return requests

    def finish(self, attempt):
        self.hear(Tokens([Token(attempt, 0, Sample(1), "stop", Origin(None, 0))]))

    def hear(self, *messages):
        for message in messages:
            self.dispatcher.on_message(message, self.now)

    def scrape(self, name, failed=False, **gauges):
        worker = self.dispatcher.workers[name]
        self.dispatcher.on_scrape(worker, None if failed else load(**gauges), worker.newly_accepted(), self.now)

    @property
    def attempts(self):
        return [start.attempt for _, _, start in self.starts]
