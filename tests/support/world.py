"""The real router, decode and prefill logic over a network that loses, repeats and reorders.

A slot of a pool holds a digest of the tokens up to it, and the next token follows from every slot of the context. So
a block that is read early, written twice or reused while it is needed changes the reply. A recurrent state, where
there is one, is a chain of digests that is updated in place.
"""

import random
from collections import Counter, deque
from functools import reduce

from disagg.config.settings import RouterSettings
from disagg.decode.attempts import Attempts
from disagg.engine.scheduler import Scheduler
from disagg.prefill.leases import Leases
from disagg.protocol.messages import Heartbeat, Peer, decode, encode
from disagg.protocol.paging import Paging
from disagg.protocol.sampling import Sample, SamplingParams
from disagg.router.scheduling.dispatch import Dispatcher, Failure, RoutedRequest
from tests.support.workers import CARD, STEP_TIME, load, worker_view

SIZE, LAYERS = 4, 3
ROUTING = RouterSettings(remote_prefill="always")
PEER = Peer("prefill", "host", 1)


def entry(tokens):
    return hash(tuple(tokens))


def next_token(entries):
    return hash(tuple(entries)) % 3


def recur(state, tokens):
    return reduce(lambda state, token: hash((state, token)), tokens, state)


def expected_output(job, hybrid):
    tokens = list(job.prompt)
    for _ in range(job.params.max_tokens):
        context = [entry(tokens[: end + 1]) for end in range(len(tokens))] * LAYERS
        tokens.append(next_token(context + [recur(0, tokens)] * hybrid))
    return tokens[len(job.prompt) :]


class FakeEngine:
    def __init__(self, num_blocks, hybrid):
        self.states = [None] * 5 * hybrid
        sizes = {"num_blocks": num_blocks, "num_slots": len(self.states), "max_num_seqs": 3, "token_budget": 9}
        self.scheduler = Scheduler(paging=Paging(SIZE, state=int(hybrid)), fingerprint="", **sizes)
        self.scheduler.step_time = STEP_TIME
        self.pool = [[[None] * SIZE for _ in range(LAYERS)] for _ in range(num_blocks)]
        self.flights = deque()

    def launch(self, on_launch):
        if len(self.flights) < 2 and (step := self.scheduler.schedule()):
            self.flights.append(
                (step, [list(chunk.sequence.blocks) for chunk in step], on_launch(step), [*range(LAYERS + 1)])
            )

    def fail(self, role):
        if self.flights:
            for chunk in [chunk for step, *_ in self.flights for chunk in step if chunk.slots]:
                self.states[chunk.slots[1]] = None
            self.flights.clear()
            role.on_step([], self.scheduler.fail(), 0.0)

    def compute_layer(self, role):
        """A step touches its blocks well after its launch, which is when reusing them too early does harm."""
        if not self.flights:
            return
        step, tables, on_layers, layers_left = self.flights[0]
        layer, samples = layers_left.pop(0), []  # the one after the last is the head
        for chunk, blocks in zip(step, tables, strict=True):
            end = chunk.start + chunk.count
            for p in range(chunk.start, end) if layers_left else ():
                self.pool[blocks[p // SIZE]][layer][p % SIZE] = entry(chunk.sequence.tokens[: p + 1])
            if chunk.slots and not layers_left:  # after the last layer that has KV
                read, write = chunk.slots
                self.states[write] = recur(chunk.start and self.states[read], chunk.sequence.tokens[chunk.start : end])
            if chunk.samples and not layers_left:
                context = [self.pool[blocks[p // SIZE]][each][p % SIZE] for each in range(LAYERS) for p in range(end)]
                samples.append(Sample(next_token(context + ([self.states[write]] if chunk.slots else []))))
        if not layers_left:
            self.flights.popleft()
            role.on_step(step, self.scheduler.complete(step, samples), 0.0)
        elif on_layers:
            on_layers(layer + 1)


class World:
    def __init__(self, seed, fault_rate, hybrid=False):
        self.rng, self.fault_rate, self.now = random.Random(seed), fault_rate, 0.0
        self.wires = {name: [] for name in ("router>decode", "decode>router", "decode>prefill", "prefill>decode")}
        self.received = {}  # by request; None marks a cancellation
        self.copies, self.fallbacks, self.partial_copies = [], 0, 0
        self.decoder, self.prefiller = FakeEngine(14, hybrid), FakeEngine(11, hybrid)
        self.hybrid, state_layers = hybrid, range(LAYERS, LAYERS + hybrid)
        self.attempts = Attempts(self.decoder.scheduler, CARD.max_model_len, LAYERS, self, state_layers)
        self.leases = Leases(self.prefiller.scheduler, 44, LAYERS, self, lambda _, m: self.send("prefill>decode", m))
        self.dispatcher = Dispatcher(ROUTING, lambda _, m: self.send("router>decode", m), self)
        for role in ("decode", "prefill"):
            self.dispatcher.add_worker(worker_view(role, role))

    def placed(self, *_):
        pass

    # Granting guards nothing here: a copy from a revoked lease reads whatever lies there, as a mapped pool would.
    grant = revoke = prefilled = resumed = committed = placed

    def worth_copying(self, *_):
        return self.rng.random() < 0.7

    def fell_back(self, *_):
        self.fallbacks += 1

    def to_router(self, _, message):
        self.send("decode>router", message)

    def to_prefill(self, _, message):
        self.send("decode>prefill", message)

    def copy(self, sequence, _, theirs, ours, layers):
        self.copies.append(
            (self.now + (0.2 if self.rng.random() < 0.2 else 0), sequence, theirs, ours, layers)
        )  # some are slow

    def faulty(self):
        return self.rng.random() < self.fault_rate

    def send(self, wire, message):
        self.wires[wire] += [] if self.faulty() else [encode(message)] * (1 + self.faulty())

    def deliver(self, name=None, index=0):
        name = name or self.rng.choice(list(self.wires))
        if wire := self.wires[name]:
            message = decode(wire.pop(self.rng.randrange(len(wire)) if self.faulty() else index % len(wire)))
            {
                "router>decode": lambda: self.attempts.on_message(b"router", message, self.now),
                "decode>router": lambda: self.dispatcher.on_message(message, self.now),
                "decode>prefill": lambda: self.leases.on_message(b"decode", message, self.now),
                "prefill>decode": lambda: self.attempts.on_prefill_message(PEER, message, self.now),
            }[name]()

    def finish_copy(self, broken=False):
        if due := [copy for copy in self.copies if copy[0] <= self.now]:
            self.copies.remove(copy := self.rng.choice(due))
            _, sequence, theirs, ours, layers = copy
            succeeded = not (broken or self.faulty())
            for source, target in zip(theirs, ours, strict=True):
                if layers.start == LAYERS:
                    self.decoder.states[target] = self.prefiller.states[source] if succeeded else None
                    continue
                for layer in layers:
                    sent = self.prefiller.pool[source][layer]
                    self.decoder.pool[target][layer] = list(sent) if succeeded else [None] * SIZE
            self.partial_copies += len(layers) < LAYERS and layers.start < LAYERS
            self.attempts.on_copied(sequence, succeeded, self.now)

    def tick(self, revoke=False):
        self.now += 0.01
        self.send("router>decode", Heartbeat(self.dispatcher.attempts_on("decode")))
        self.send("decode>prefill", Heartbeat(self.attempts.leases(PEER)))
        self.attempts.on_tick(self.now)
        self.leases.on_tick(self.now + (100 if revoke or self.faulty() else 0))  # which revokes every lease
        for worker in self.dispatcher.workers.values():
            self.dispatcher.on_scrape(worker, load(), worker.newly_accepted(), self.now)

    def advance(self):
        actions = {
            self.deliver: 40,
            self.finish_copy: 4,
            self.tick: 1,
            lambda: self.decoder.launch(lambda step: None): 4,
            lambda: self.prefiller.launch(self.leases.on_launch): 4,
            lambda: self.decoder.compute_layer(self.attempts): 9,
            lambda: self.prefiller.compute_layer(self.leases): 9,
        }
        self.rng.choices(list(actions), list(actions.values()))[0]()
        if self.faulty() and self.rng.random() < 0.02:
            self.decoder.fail(self.attempts) if self.rng.random() < 0.5 else self.prefiller.fail(self.leases)

    def submit(self, prompt, max_tokens):
        job = CARD.job(prompt, SamplingParams(max_tokens=max_tokens))
        request = RoutedRequest(str(len(self.received)), job, (items := []).append, self.now)
        self.received[request] = items
        self.dispatcher.submit(request, self.now)

    def cancel(self, index):
        if live := [request for request in self.received if request.placement]:
            self.dispatcher.cancel(request := live[index % len(live)])
            self.received[request].append(None)

    def check_ownership(self):
        """Blocks sum to the pool, none has two writers, and none is read or published while it is being copied to."""
        copying = {
            block: sequence for _, sequence, _, ours, layers in self.copies if layers.start < LAYERS for block in ours
        }
        for engine, ledger in ((self.decoder, self.attempts.ledger), (self.prefiller, self.leases.ledger)):
            scheduler, pool, incoming = (
                engine.scheduler,
                engine.scheduler.pool,
                copying if engine is self.decoder else {},
            )
            writers = dict(incoming)
            holders = {entry.sequence for entry in ledger.entries.values()}
            holders |= {copy[1] for copy in self.copies if engine is self.decoder}
            for step, tables, *_ in engine.flights:
                for chunk, blocks in zip(step, tables, strict=True):
                    holders.add(chunk.sequence)
                    assert not incoming.keys() & set(blocks)
                    for block in blocks[chunk.start // SIZE : -(-(chunk.start + chunk.count) // SIZE)]:
                        assert writers.setdefault(block, chunk.sequence) is chunk.sequence
            held = Counter(block for sequence in holders for block in sequence.blocks)
            assert sorted([*held, *pool._free, *pool._cached]) == list(range(pool.num_blocks))
            assert all(held[block] == 1 and block in writer.blocks for block, writer in writers.items())
            assert not incoming.keys() & pool._hash_of.keys()
            assert not set(scheduler.running) & set(incoming.values())

    def finish(self):
        """Every request ends with the right tokens, and every block goes back."""

        def settled():
            assert not any(isinstance(item, Failure) for items in self.received.values() for item in items)
            ended = all(items and (items[-1] is None or items[-1].finish_reason) for items in self.received.values())
            schedulers = self.decoder.scheduler, self.prefiller.scheduler
            return ended and not any(
                owner.pool.num_held for each in schedulers for owner in (each, each.states) if owner
            )

        for _ in range(2000):
            if settled():
                break
            for _ in range(100):
                self.advance()
        assert settled(), "a request never ended, or a block was never given back"
        for request, items in self.received.items():
            tokens, expected = [item.sample.token for item in items if item], expected_output(request.job, self.hybrid)
            assert tokens == (expected[: len(tokens)] if items[-1] is None else expected)
