"""Three workers that fetch from each other and drain, over a network that loses, repeats and reorders.

Their engines are those of `world.py`, so a block that is evicted while it is being fetched, or that is used although
its copy failed, changes a reply. The router is a script, which names sources at random.
"""

import random
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from msgspec.structs import replace

from disagg.decode.attempts import Attempts
from disagg.decode.fetches import Fetches
from disagg.decode.prefetches import Prefetches
from disagg.kvcache.blocks import GrowingPool
from disagg.kvcache.pools import Pools, by_pool
from disagg.prefill.idle import IdleConversations
from disagg.prefill.leases import Leases
from disagg.prefill.loans import Loans
from disagg.protocol import messages
from disagg.protocol.messages import Export, Heartbeat, Peer, decode, encode
from disagg.protocol.sampling import SamplingParams
from disagg.worker.attempt_table import reconcile
from disagg.worker.prefix_sources import PrefixSources
from tests.support.workers import CARD
from tests.support.world import KV, LAYERS, MODELS, SIZE, FakeEngine, expected_output

ROUTER = "router"
HOST_SIZES = {"full": [12], "hybrid": [12, 3], "windowed": [24], "mixed": [30]}


class FakeWorker:
    """Both ends of a worker. Its host tier is small and copies at once, and it has no disk."""

    def __init__(self, name, world):
        self.name, self.world, self.peer = name, world, Peer(name, "host", 1)
        self.engine = FakeEngine(24, world.layout, sources := PrefixSources(self))
        self.scheduler, self.cache, self.is_draining = self.engine.scheduler, self.engine.scheduler.cache, False
        self.host, self.disk = (Pools(GrowingPool() for _ in self.cache.pools) for _ in range(2))
        for pool, size in zip(self.host, HOST_SIZES[world.model], strict=True):
            pool.limit = size
        self.cache.in_host, self._log = self.host, self.cache.follow()
        self.memory = {False: [self.engine.pool, self.engine.states], True: [{}, {}]}  # by whether it is the host's
        self.host_exports = [Export(KV, {}, 0, 0)]
        self.attempts = Attempts(self.scheduler, CARD.max_model_len, self)
        self.leases = Leases(self.scheduler, CARD.max_model_len, self, self.send)
        self.fetches, self.loans = Fetches(self.cache, lambda *_: 0.0, self), Loans(self.cache, self, self)
        self.prefetches, self.idle = Prefetches(self.cache, self.fetches, self), IdleConversations(self.scheduler)
        self.keep_checkpoint, self.follow_move = self.prefetches.keep_checkpoint, self.prefetches.follow_move
        self.tables, self.peers = [self.attempts.table, self.leases.table, self.loans.table], set()
        sources.set_peers(self.fetches.load, self.fetches.link)

    def ignore(self, *_):
        pass

    # Granting guards nothing here: a copy from a revoked lease reads whatever lies there, as a mapped pool would.
    grant = revoke = committed = fell_back = lent = forget = ignore

    def now(self):
        return self.world.now

    def send(self, caller, message):
        self.world.send(self.name, caller.decode(), message, is_answer=True)

    to_router = send

    def to_peer(self, peer, message):
        self.peers.add(peer)
        self.world.send(self.name, peer.id, message)

    def worth_copying(self, *_):
        return True

    def fetched(self, blocks):
        self.world.seen["fetches"] += 1

    def fetch_failed(self, peer, reason):
        self.world.seen["failed fetches"] += 1

    def lend(self, name, in_pools, in_host, then):
        self.world.later(self, then)

    def copy(self, sequence, peer, copies):
        self.read(peer, sequence.id, copies, None, lambda ok: self.attempts.on_copied(sequence, ok, self.now()))

    def read(self, peer, lease, copies, host, done):
        source, evictions = self.world.workers[peer.id], self.world.workers[peer.id].evictions

        def finish():
            succeeded = not self.world.faulty() and peer.id in self.world.alive
            for storage, theirs, ours, layers in copies:
                for at, to in zip(theirs, ours, strict=True):
                    content = deepcopy(source.memory[host is not None][storage][at])
                    if storage:
                        self.engine.states[to] = content if succeeded else None
                    for layer in () if storage else layers:
                        self.engine.pool[to][layer] = content[layer] if succeeded else [None] * SIZE
            self.world.seen["copies from a host tier"] += host is not None
            self.world.seen["evictions during a fetch"] += (
                lease in self.fetches.entries and source.evictions > evictions
            )
            done(succeeded)

        self.world.later(self, finish, is_slow=self.world.rng.random() < 0.5)

    @property
    def evictions(self):
        return sum(sum(pool._withdrawals) for pool in (*self.cache.pools, *self.host))

    def load(self, name, kv, done):
        if name != "host" or self.cache.lookup(kv, self.host).blocks <= kv.num_published:
            return False

        def load():
            _, blocks = self.cache.begin_load(kv, self.host)
            for index, keys in by_pool(blocks):
                for stamp in self.host[index].stamps(keys):
                    self.memory[False][index][blocks[stamp.hash]] = deepcopy(self.memory[True][index][stamp.block])
            self.cache.end_load(kv, blocks.items(), "host")
            done()

        self.world.later(self, load)
        return True

    def save(self):
        for index, keys in by_pool(self._log.next_batch(self.host, self.cache.pools.__contains__, 2**30)):
            for stamp in self.cache.pools[index].stamps(keys):
                for slot in self.host[index].take_up_to(1):
                    self.memory[True][index][slot] = deepcopy(self.memory[False][index][stamp.block])
                    self.host[index].publish(slot, stamp.hash)
                    self.host[index].give_back([slot])

    def evict_all(self):
        """As a burst of requests would: take every block that is not held, and write to it."""
        for is_host, pools in ((False, self.cache.pools), (True, self.host)):
            for index, pool in enumerate(pools):
                for block in (blocks := pool.take_up_to(100)):
                    self.memory[is_host][index][block] = None if index else [[None] * SIZE for _ in range(LAYERS)]
                pool.give_back(blocks)

    def receive(self, caller, message):
        caller, now = caller.encode(), self.now()
        if isinstance(message, messages.Start) and self.is_draining:
            return self.send(caller, messages.Refused(message.attempt))
        if isinstance(message, messages.AskForIdle):
            return self.send(caller, self.idle.take_latest())
        if isinstance(message, Heartbeat):
            self.send(caller, reconcile(self.tables, caller, message))
        for end in (self.attempts, self.leases, self.loans):
            end.on_message(caller, message, now)
        return self.prefetches.on_message(caller, message)

    def hear(self, peer, message):
        self.attempts.on_prefill_message(peer, message, self.now())
        self.fetches.on_peer_message(peer, message)
        self.prefetches.on_peer_message(peer, message)

    def tick(self, revoke):
        for peer in sorted(self.peers, key=lambda peer: peer.id):
            if peer.id in self.world.alive:
                self.to_peer(peer, Heartbeat(self.attempts.leases(peer) + self.fetches.leases(peer)))
            else:
                self.peers.remove(peer)
                self.prefetches.on_peer_lost(peer)
                self.attempts.on_prefill_lost(peer, "unreachable")
                self.fetches.on_peer_lost(peer, "unreachable")
        self.attempts.on_tick(self.now())
        self.fetches.on_tick(self.now())
        self.prefetches.on_tick()
        for end in (self.leases, self.loans):
            end.on_tick(self.now() + 100 * revoke)  # which revokes every lease

    @property
    def is_at_rest(self):
        held = sum(pool.num_held for pool in (*self.cache.pools, *self.host))
        return not (held or self.fetches.entries or any(table.entries for table in self.tables))


@dataclass(eq=False)
class Request:
    job: object
    output: list = field(default_factory=list)
    origins: list = field(default_factory=list)
    worker: str | None = None
    attempt: str | None = None
    has_ended: bool = False


class FetchingWorld:
    def __init__(self, seed, fault_rate, model="full"):
        self.rng, self.fault_rate, self.now = random.Random(seed), fault_rate, 0.0
        self.model, self.layout, self.numbers, self.seen = model, MODELS[model], count(), Counter()
        self.wires, self.pending, self.requests, self.workers, self.alive = {}, [], [], {}, {}
        self.moving = {}  # by the name of a prefetch: the request, and the worker that it moves to
        for _ in range(3):
            self._add_worker()

    def _add_worker(self):
        name = f"worker{len(self.workers)}"
        self.workers[name] = self.alive[name] = FakeWorker(name, self)

    def faulty(self):
        return self.rng.random() < self.fault_rate

    def send(self, sender, receiver, message, is_answer=False):
        if not self.faulty():
            self.wires.setdefault((sender, receiver, is_answer), []).extend([encode(message)] * (1 + self.faulty()))

    def later(self, worker, action, is_slow=False):
        self.pending.append((self.now + 0.05 * is_slow, worker, action))

    def deliver(self):
        if busy := [wire for wire, queue in self.wires.items() if queue]:
            queue = self.wires[wire := self.rng.choice(busy)]
            (sender, receiver, is_answer), index = wire, self.rng.randrange(len(queue)) if self.faulty() else 0
            message = decode(queue.pop(index))
            if receiver == ROUTER:
                self._route(message)
            elif (worker := self.alive.get(receiver)) and is_answer:
                worker.hear(self.workers[sender].peer, message)
            elif worker:
                worker.receive(sender, message)

    def finish_pending(self):
        if due := [each for each in self.pending if each[0] <= self.now]:
            self.pending.remove(each := self.rng.choice(due))
            if each[1].name in self.alive:
                each[2]()

    def tick(self, revoke=False):
        self.now += 0.01
        for name, worker in self.alive.items():
            worker.tick(revoke or (self.faulty() and self.rng.random() < 0.3))
            self.send(ROUTER, name, Heartbeat([r.attempt for r in self._live() if r.worker == name]))
        for request in [request for request in self.requests if not (request.has_ended or request.attempt)]:
            self._start(request)

    def advance(self, events=1):
        for _ in range(events):
            worker = self.rng.choice(list(self.alive.values()))
            actions = {
                self.deliver: 60,
                self.finish_pending: 8,
                self.tick: 1,
                worker.save: 6,
                partial(worker.engine.launch, worker.leases.on_launch): 8,
                partial(worker.engine.compute_layer, worker.attempts, worker.leases): 20,
            }
            self.rng.choices(list(actions), list(actions.values()))[0]()

    def pick(self, index=None):
        workers = [worker for worker in self.alive.values() if not worker.is_draining]
        return self.rng.choice(workers) if index is None else workers[index % len(workers)]

    def submit(self, new, max_tokens, after=None, worker=None, **peers):
        """A new conversation, or the next turn `after` one that has been sent, which may rewrite the end of it."""
        earlier = self.requests[after % len(self.requests)] if after is not None and self.requests else None
        prompt = (earlier.job.prompt + earlier.output)[: self.rng.choice([-2, 32, 32])][:32] if earlier else []
        job = CARD.job(prompt + new, SamplingParams(max_tokens=max_tokens))
        self.requests.append(request := Request(replace(job, checkpoints=(max(len(job.prompt) - 2, 0),))))
        request.worker = earlier and earlier.worker
        self._start(request, worker, **peers)
        return request

    def drain(self, index):
        """Tell a worker to stop: its streams are prefetched and then moved, and its idle conversations are adopted."""
        (worker := self.pick(index)).is_draining = True
        self._add_worker()
        for request in [request for request in self._live() if request.worker == worker.name]:
            self.moving[name := f"prefetch{next(self.numbers)}"] = request, (to := self.pick())
            self.send(ROUTER, to.name, messages.Prefetch(name, self._job(request), worker.peer))
        for other in [other for other in self.alive.values() if not other.is_draining]:
            self.send(ROUTER, other.name, messages.Adopt(worker.peer))
        return worker

    def stop_drained(self):
        """Their grace period ends, whatever is still under way."""
        for worker in [worker for worker in self.alive.values() if worker.is_draining]:
            del self.alive[worker.name]
            for other in self.alive.values():  # as its silence would, some seconds later
                reconcile(other.tables, worker.name.encode(), Heartbeat([]))
            for request in [request for request in self._live() if request.worker == worker.name]:
                request.attempt = None

    def _live(self):
        return [request for request in self.requests if request.attempt]

    def _job(self, request):
        return replace(request.job, output=list(request.output))

    def _start(self, request, worker=None, **peers):
        """The worker that had it last is its source, unless that is the one that it starts on."""
        if request.attempt:
            self.send(ROUTER, request.worker, messages.Release(request.attempt))
        worker, last = worker or self.pick(), self.workers.get(request.worker)
        if not peers:
            other = self.pick()
            peers = {"source": last.peer if last and last is not worker else None, "prefill": None}
            if other is not worker and self.rng.random() < 0.3:
                peers |= {"prefill": other.peer, "prefill_source": worker.peer}
        request.worker, request.attempt = worker.name, f"attempt{next(self.numbers)}"
        self.send(ROUTER, worker.name, messages.Start(request.attempt, self._job(request), **peers))

    def _route(self, message):
        live = {request.attempt: request for request in self._live()}
        match message:
            case messages.Tokens():
                for token in message.tokens:
                    if (request := live.get(token.attempt)) and request.attempt == token.attempt:
                        self._on_token(request, token)
            case messages.Refused() if message.attempt in live:
                live[message.attempt].attempt = None
            case messages.Missing():
                for attempt in live.keys() & message.attempts:
                    live[attempt].attempt = None
            case messages.Prefetched() if message.attempt in self.moving:
                request, to = self.moving.pop(message.attempt)
                if request.attempt and to.name in self.alive and request.worker != to.name:
                    self.seen["moved streams"] += 1
                    self._start(request, to, prefill=None, source=self.workers[request.worker].peer)

    def _on_token(self, request, token):
        if token.position > len(request.output):
            self._start(request)
        elif token.position == len(request.output):
            request.origins += [(len(request.job.prompt) + token.position, token.origin)] * bool(token.origin)
            request.output.append(token.sample.token)
            if token.finish_reason:
                request.attempt, request.has_ended = None, True

    def finish(self):
        """Every request ends with the right tokens, and every block goes back."""

        def settled():
            ended = all(request.has_ended for request in self.requests)
            return ended and not self.pending and all(worker.is_at_rest for worker in self.alive.values())

        for _ in range(1000):
            self.advance(200)
            if settled():
                break
        assert settled(), "a request never ended, or a block was never given back"
        for request in self.requests:
            assert request.output == expected_output(request.job, self.layout), "a reply is wrong"
