"""A simulated worker: what it admits, loads, fetches and hands off, and what it tells routers."""

from bisect import insort, insort_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from disagg.bench.load.segments import Path, cut
from disagg.bench.sim.cache import FIRST_REPLY, Cache
from disagg.bench.sim.clock import HOP_S, Clock, Link
from disagg.bench.sim.engine import Engine, Sequence, rank_of
from disagg.decode.fetches import PATIENCE_S
from disagg.kvcache.groups.recurrent import LEAST_GAP, MILESTONE_TOKENS
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Message, Origin, Peer, Refused, Release, Start
from disagg.worker.gauges import LinkRate

_LAST_PIECE_S = 0.001
_REPORT_S = 0.1  # between block events, while a prompt is computed
_REPLIES = count(FIRST_REPLY)


@dataclass(frozen=True)
class Hardware:
    """What a worker has that routers are not told of."""

    block_size: int  # the real one, and not that of the hints
    state_bytes: int
    pool_states: int
    tier_states: int
    rates: dict[str, float]  # bytes a second: "host", "disk", "peer" for fetches and "link" for hand-offs
    noise: float


class Network(Protocol):
    clock: Clock
    workers: dict[str, "SimulatedWorker"]

    def truth_of(self, attempt: str) -> tuple[Path, int]:
        """An attempt's prompt, and how many tokens its reply will turn out to have."""

    def to_router(self, router: bytes, message: Message) -> None: ...

    def on_tokens(self, router: bytes, attempt: str, length: int, origin: Origin | None, has_ended: bool) -> None:
        """An attempt's reply is now so long."""

    def on_cache_changed(self, worker: "SimulatedWorker") -> None: ...


@dataclass(slots=True, eq=False)
class _Task:
    """An attempt on its decode worker, or its lease on a prefill worker."""

    name: str
    router: bytes
    worker: "SimulatedWorker"
    source: Peer | None
    sequence: Sequence = field(init=False)
    other: "_Task | None" = None  # the other end of its hand-off
    is_lease: bool = False
    is_admitted: bool = False
    is_live: bool = True
    has_token: bool = False
    reserved: int = 0  # tokens of the pool that it holds, and that are not in the cache
    admitted_tokens: int = 0  # each later token but the first takes more room
    resumed_at: int = 0
    counted: int = 0  # the position up to which its computed tokens are in the statistics
    shipped: int = 0  # tokens that the decode worker has, or that are on their way to it
    link_s: float = 0.0
    found: dict[str, int] = field(default_factory=dict)  # its cached tokens, by tier


class SimulatedWorker:
    def __init__(self, info: WorkerInfo, hardware: Hardware, hint_block_size: int, network: Network) -> None:
        self.info, self._hardware, self._network, self._clock = info, hardware, network, network.clock
        sizes = {"pool": info.capacity_tokens, "host": info.host_capacity_tokens, "disk": info.disk_capacity_tokens}
        self.cache = Cache(sizes, hint_block_size, is_hybrid=hardware.state_bytes > 0)
        self.engine = Engine(info, self._clock, self, hardware.noise)
        self.waiting: list[Sequence] = []  # by rank
        self.computed_tokens = 0
        self._tasks: dict[str, _Task] = {}
        self._reserved = self._num_admitted = 0
        self._links = {name: Link(rate) for name, rate in hardware.rates.items()}
        self._write_backs, self._returning = Link(hardware.rates["host"]), 0  # and the tokens that they hold
        self._handoff_rate, self._fetch_rate, self._unmoved_bytes = LinkRate(), LinkRate(), 0.0
        self._token_bytes, self._reported_at = info.identity.token_bytes, 0.0

    @property
    def held_tokens(self) -> int:
        return self.cache.pool.pinned + self._reserved

    def load(self) -> Load:
        engine, now, size = self.engine, self._clock.now, self.info.identity.layouts[0].block_size
        running = len(engine.decodes) + len(engine.prompts) + len(engine.joining)
        attempts = [task for task in self._tasks.values() if not task.is_lease and task.sequence.joined_step < 0]
        rates = {name: self._hardware.rates[name] for name in self.cache.tiers if name != "pool"}
        return Load(
            step_time=engine.step_time,
            waiting=len(self._tasks) - running,
            running=running,
            context_tokens=engine.context + sum([task.sequence.known for task in attempts]),
            backlog_s=engine.backlog_s() if len(self._tasks) > len(engine.decodes) else 0.0,
            link_bytes_a_second=self._handoff_rate.bytes_a_second(now),
            link_backlog_bytes=self._unmoved_bytes,
            blocks={"free": (self.info.capacity_tokens - self.held_tokens) / size, "cached": 0},
            load_rates=rates | ({"peer": rate} if (rate := self._fetch_rate.bytes_a_second(now)) else {}),
        )

    def reply_lengths(self) -> dict[str, int]:
        tasks = [task for task in self._tasks.values() if task.has_token]
        return {task.name: self.engine.tokens_of(task.sequence) - task.sequence.path[-1][1] for task in tasks}

    def preload(self, path: Path) -> None:
        """Leave the cache as a turn with this prompt would have."""
        self.cache.pool.add(path)
        self._make_room()
        self.cache.save_below(path)
        for position in self._stops(path, 0, path[0][1]):
            self._save_state(path, position)

    def receive(self, router: bytes, message: Message) -> None:
        if isinstance(message, Start):
            self._start(router, message)
        elif isinstance(message, Release) and (task := self._tasks.get(message.attempt)):
            self._release(task)
            if task.other:
                task.other.worker._release(task.other)

    def admit_next(self) -> Sequence | None:
        if not self._admit(task := self.waiting[0].owner):
            return None
        del self.waiting[0]
        if (ready_at := self._load_prefix(task)) <= self._clock.now:
            self._publish(task)
            return task.sequence
        self._later(ready_at, task, self._compute)
        return None

    def most_steps(self, decodes: int) -> int:
        return (self.info.capacity_tokens - self.held_tokens) // decodes

    def on_run(self, began_at: float, chunks: list[Sequence], ended: list[Sequence], decoded: int) -> None:
        self._reserved += decoded
        for sequence in chunks:
            self._publish(task := sequence.owner)
            self.computed_tokens, task.counted = (
                self.computed_tokens + sequence.computed - task.counted,
                sequence.computed,
            )
            if sequence.stops and sequence.stops[0] == sequence.computed:
                self._save_state(sequence.path, sequence.stops.pop(0))
            if task.is_lease:
                self._ship(task, began_at)
        for sequence in ended:
            if not sequence.owner.is_lease:
                self._release(sequence.owner)
        while self.held_tokens - self._returning > self.info.capacity_tokens and len(self.engine.decodes) > 1:
            self._preempt(max(reversed(self.engine.decodes), key=rank_of).owner)
        self._make_room()
        if ended or not self.engine.prompts or self._clock.now - self._reported_at > _REPORT_S:
            self._reported_at = self._clock.now
            self._network.on_cache_changed(self)
        for sequence in dict.fromkeys(chunks + ended):
            task = sequence.owner
            if not task.is_lease and (
                not task.is_live or (sequence.known > task.admitted_tokens and not task.has_token)
            ):
                self._emit(task, task)

    def _start(self, router: bytes, start: Start) -> None:
        path, output_tokens = self._network.truth_of(start.attempt)
        task, job = _Task(start.attempt, router, self, start.source), start.job
        known, final = path[-1][1] + len(job.output), path[-1][1] + output_tokens
        task.sequence = Sequence(path, known, final, job.rank, start.itl_target_s, task)
        if (self.waiting and job.rank >= self.waiting[0].rank) or not self._admit(task):
            self._network.to_router(router, Refused(start.attempt))
            return
        self._tasks[task.name] = task
        self._network.to_router(router, Accepted(start.attempt))
        if start.prefill:
            task.other = lease = _Task(task.name, router, self._network.workers[start.prefill.id], start.prefill_source)
            lease.sequence = Sequence(path, known, known + 1, job.rank, 0.0, lease)
            lease.other, lease.is_lease = task, True
        self._later(self._load_prefix(task), task, self._ask if start.prefill else self._compute)

    def _admit(self, task: _Task) -> bool:
        """Reserve room for all of a sequence's tokens. Those that the pool has are pinned."""
        pool, sequence = self.cache.pool, task.sequence
        needed = sequence.known + 1 - self.cache.usable(sequence.path, pool.pinned_hit(sequence.path))
        if self._num_admitted >= self.info.max_num_seqs or self.held_tokens + needed > pool.capacity + 1:
            return False
        pool.pin(sequence.path)
        task.is_admitted, task.admitted_tokens = True, sequence.known
        task.reserved = sequence.known - pool.hit(sequence.path)
        self._num_admitted, self._reserved = self._num_admitted + 1, self._reserved + task.reserved
        self._make_room(sequence.path)
        return True

    def _load_prefix(self, task: _Task) -> float:
        """Lengthen a sequence's hit from the tiers and from its source, and return when that will be done."""
        sequence, cache, done_at = task.sequence, self.cache, self._clock.now
        path, size = sequence.path, self._hardware.block_size
        most, hit, matched = min(path[-1][1], sequence.known - 1) // size * size, 0, 0
        task.found = {}
        for name in ("pool", "host", "peer", "disk"):
            if name == "peer" and task.source:
                owner = (source := self._network.workers[task.source.id]).cache
                reach = owner.matched(path, hit)
            elif name in cache.tiers:
                owner = cache
                matched = reach = cache.tiers[name].hit(path, matched)
            else:
                continue
            if (found := owner.usable(path, min(reach // size * size, most))) > hit:
                moved = (found - hit) * self._token_bytes + self._hardware.state_bytes
                recompute_s = self.info.step_time.compute_seconds(hit, found)
                if name == "disk" and moved / self._hardware.rates[name] > recompute_s:
                    continue
                if owner is not cache:
                    most_bytes = (PATIENCE_S + recompute_s) * self._fetch_bytes_a_second(source)
                    done_at = self._fetch(source, path, hit, min(moved, most_bytes), done_at)
                    if moved > most_bytes:
                        continue  # it gives up on a link that is far slower than computing
                    self._save_state(path, found)
                    if not task.is_lease:
                        self._take_over(source, path, hit, found, done_at)
                elif name != "pool":
                    done_at = self._links[name].carry(moved, done_at)
                task.found[name], hit = found - hit, found
        sequence.computed = task.resumed_at = task.counted = hit
        sequence.stops = self._stops(path, hit, min(matched, most))
        return done_at

    def _fetch(self, source: "SimulatedWorker", path: Path, start: int, size: float, at: float) -> float:
        at += 2 * HOP_S
        in_memory = max([tier.hit(path, start) for name, tier in source.cache.tiers.items() if name != "disk"])
        if on_disk := source.cache.matched(path, start) - in_memory:
            at = source._links["disk"].carry(on_disk * self._token_bytes, at)
        done_at = max(end._links["peer"].carry(size, at) for end in (self, source))
        self._fetch_rate.observe(int(size), size / self._fetch_bytes_a_second(source), at)
        for end in (self, source):
            end._unmoved_bytes += size
            self._clock.at(done_at, end._on_moved, size)
        return done_at + 2 * HOP_S

    def _fetch_bytes_a_second(self, source: "SimulatedWorker") -> float:
        return min(self._hardware.rates["peer"], source._hardware.rates["peer"])

    def _take_over(self, source: "SimulatedWorker", path: Path, start: int, end: int, at: float) -> None:
        """A conversation has moved, so its source evicts it first. Its milestones follow in the background."""
        if host := source.cache.tiers.get("host"):
            host.demote(path, start)
        for position in source.cache.states.give_up(path, start, end) if source.cache.states else ():
            self._save_state(path, position)
            for each in (self, source):
                each._links["peer"].carry(self._hardware.state_bytes, at)

    def _on_moved(self, size: float) -> None:
        self._unmoved_bytes = max(self._unmoved_bytes - size, 0.0)

    def _stops(self, path: Path, hit: int, matched: int) -> list[int]:
        """Where a hybrid saves its state: at milestones, where its cached KV ended, and at the prompt's last block."""
        if not self.cache.states:
            return []
        size, stops = self._hardware.block_size, [hit]
        last = (path[-1][1] - 1) // size * size
        for position in sorted({*range(0, last, MILESTONE_TOKENS), matched // size * size, last}):
            if position - stops[-1] >= LEAST_GAP:
                stops.append(position)
        return stops[1:]

    def _save_state(self, path: Path, position: int) -> None:
        if self.cache.states:
            capacity = max(self._hardware.pool_states - self._num_admitted, self._hardware.tier_states)
            self.cache.states.save(path, position, capacity)

    def _later(self, time: float, task: _Task, action: Callable[[_Task], None]) -> None:
        if time > self._clock.now:
            self._clock.at(time, self._later, time, task, action)
        elif task.is_live:
            action(task)

    def _compute(self, task: _Task) -> None:
        self._publish(task)
        self.engine.add(task.sequence)

    def _ask(self, task: _Task) -> None:
        lease = task.other
        assert lease is not None
        self._publish(task)
        lease.shipped = task.sequence.computed
        lease.worker._later(self._clock.now + HOP_S, lease, lease.worker._open_lease)

    def _open_lease(self, lease: _Task) -> None:
        assert lease.other
        self._tasks[lease.name] = lease
        lease.sequence.computed = self.cache.pool.hit(lease.sequence.path)
        for end in (self, lease.other.worker):
            end._unmoved_bytes += self._unshipped_bytes(lease)
        insort(self.waiting, lease.sequence, key=rank_of)
        self.engine.wake()

    def _unshipped_bytes(self, lease: _Task) -> int:
        assert lease.other
        return (lease.sequence.final - 1 - lease.other.resumed_at) * self._token_bytes + self._hardware.state_bytes

    def _ship(self, lease: _Task, began_at: float) -> None:
        """The link is charged from the start of the steps that computed the blocks, since they leave layer by layer."""
        task = lease.other
        assert task is not None
        is_last, tokens = lease.sequence.known == lease.sequence.final, max(lease.sequence.computed - lease.shipped, 0)
        size, links = tokens * self._token_bytes + is_last * self._hardware.state_bytes, (self, task.worker)
        done_at = max(*(end._links["link"].carry(size, began_at) for end in links), self._clock.now + _LAST_PIECE_S)
        lease.shipped += tokens
        lease.link_s += size / min(end._links["link"].bytes_a_second for end in links)
        if is_last:
            task.worker._later(done_at + 3 * HOP_S, task, task.worker._commit)

    def _commit(self, task: _Task) -> None:
        lease = task.other
        assert lease is not None
        sequence, size = task.sequence, self._unshipped_bytes(lease)
        for end in (self, lease.worker):
            end._handoff_rate.observe(size, lease.link_s, self._clock.now)
        lease.worker._release(lease)
        sequence.computed, sequence.known = sequence.known, sequence.known + 1
        self._publish(task)
        for position in sequence.stops[-1:]:  # it fetches the last checkpoint too
            self._save_state(sequence.path, position)
        sequence.stops, task.other = [], None
        if sequence.known < sequence.final:
            self.engine.add(sequence)
        else:
            self._release(task)
        for end in (self, lease.worker):
            self._network.on_cache_changed(end)
        self._emit(task, lease)

    def _emit(self, task: _Task, computer: _Task) -> None:
        origin = None
        if not task.has_token:
            origin = Origin(
                computer.worker.info.id if computer.is_lease else None, computer.resumed_at, 0.0, computer.found
            )
        task.has_token, length = True, task.sequence.known - task.sequence.path[-1][1]
        self._network.on_tokens(task.router, task.name, length, origin, not task.is_live)

    def _publish(self, task: _Task) -> None:
        """Put what a sequence has computed or received of its prompt in the cache."""
        if path := cut(task.sequence.path, task.sequence.computed):
            new = min(self.cache.pool.add(path), task.reserved)
            task.reserved, self._reserved = task.reserved - new, self._reserved - new
            self.cache.save_below(path)

    def _free(self, task: _Task) -> None:
        sequence = task.sequence
        self.engine.remove(sequence)
        if task.is_admitted:
            self._reserved -= task.reserved + max(sequence.known - task.admitted_tokens - 1, 0)
            task.is_admitted, self._num_admitted = False, self._num_admitted - 1
            self._unpin(sequence.path)

    def _unpin(self, path: Path) -> None:
        """A prompt that has given up its copy in the host tier stays pinned until it has been written back."""
        pool, dirty_share = self.cache.pool, self.cache.dirty_share
        if dirty_share and (tokens := pool.pinned_once(path)):
            done_at = self._write_backs.carry(dirty_share * tokens * self._token_bytes, self._clock.now)
            self._returning += tokens
            self._clock.at(done_at, self._on_written_back, path, tokens)
        else:
            pool.unpin(path)

    def _on_written_back(self, path: Path, tokens: int) -> None:
        self._returning -= tokens
        self.cache.pool.unpin(path)
        self.cache.save_below(path)
        self._make_room()
        self._network.on_cache_changed(self)
        self.engine.wake()

    def _preempt(self, task: _Task) -> None:
        self._free(task)
        task.source = None
        insort_left(self.waiting, task.sequence, key=rank_of)

    def _release(self, task: _Task) -> None:
        task.is_live, sequence = False, task.sequence
        if self._tasks.pop(task.name, None) is None:
            return
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if task.is_lease and task.other:
            for end in (self, task.other.worker):
                end._on_moved(self._unshipped_bytes(task))
        if task.is_admitted and sequence.computed >= (prompt := sequence.path[-1][1]):
            self._free(task)
            # The reply is cached too. No later prompt has it, since a trace gives only the prompts' hashes.
            replied = (*sequence.path, (next(_REPLIES), sequence.known - 1)) if sequence.known > prompt + 1 else None
            self.cache.pool.add(replied or sequence.path)
            self.cache.save_below(replied or sequence.path)
            if self.cache.states:
                self.cache.states.end_turn(sequence.path, task.resumed_at, replied[-1] if replied else None)
                if replied and sequence.known - prompt > LEAST_GAP:
                    self._save_state(replied, sequence.known - 1)
        else:
            self._free(task)
        self.engine.wake()

    def _make_room(self, but: Path = ()) -> None:
        self.cache.pool.evict_to(self.info.capacity_tokens - self._reserved, but)
