"""What a router knows of one worker. This is plain Python, with no I/O or clock."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from disagg.kvcache.layout import CacheLayout
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.layout import blocks_for, held_tokens
from disagg.protocol.load import Load
from disagg.protocol.messages import Peer
from disagg.protocol.step_time import Speed
from disagg.router.cluster.prefixes import NO_CHAIN, NOTHING_HELD, Chain, HashChains, Held, PrefixIndex

_SHARE_MEMORY_S = 60.0
_INDEX_LAG_S = 0.1  # from a first token until the index surely shows the prompt


@dataclass(slots=True)
class InFlightLoad:
    """What one attempt adds to a worker's load."""

    num_requests: int = 0
    context_tokens: int = 0
    pool_tokens: int = 0
    prefill_s: float = 0.0
    link_bytes: float = 0.0
    chain: Chain = NO_CHAIN
    in_background: bool = False  # its prompt is computed there, and lets others go first
    accepted: bool = False  # once the worker has accepted the attempt, any scrape that begins later includes it


class Arriving(NamedTuple):
    tokens: int
    wait_s: float


class WorkerView:
    """A worker's last scraped load, corrected by the attempts that this router has started or seen end since.

    The correction keeps a burst from all going to one worker, and keeps the figures useful while scrapes fail.
    """

    def __init__(self, info: WorkerInfo, host: str) -> None:
        self.info, self.host = info, host
        self.id, self.role, self.fingerprint = info.id, info.role, info.identity.fingerprint
        self.weights_id, cache = info.identity.weights_id, CacheLayout.of(*info.identity.layouts)
        self.block_size, self.token_bytes = (size := cache.block_size), info.identity.token_bytes
        self.unusable_hit_tokens = cache.lookahead * size  # the end of a prefix hit, which is computed again
        # Each request's sink and residual blocks, and the rest of its last stripe.
        self.extra_tokens = ((cache.storages[0].extra_blocks + 1) * cache.context_ranks - 1) * size
        self._stripe_tokens = cache.storages[0].stripe_tokens
        # A recurrent state has as many bytes as this many tokens.
        self.state_tokens = blocks_for(cache.state_bytes, cache.block_bytes) * size
        self.handoff_key = info.identity.handoff_key  # equal for two workers that can exchange KV
        # A worker of an earlier release reports its recurrent states in place of its blocks.
        ends_only = info.evicts_from_start or (cache.state_bytes > 0 and not info.fetches)
        self.prefixes = PrefixIndex(size, ends_only, needs_checkpoint=cache.state_bytes > 0, stripe=cache.context_ranks)
        self._cache_key = self.fingerprint, size
        self.step_time, self.speedup = info.step_time, 1.0
        self.speed = self._first_speed = Speed.of(info.step_time, info.max_num_batched_tokens)  # at its best
        self.num_requests = self.context_tokens = self.link_bytes = 0.0
        self.free_tokens: float = info.capacity_tokens  # cached blocks count as free, since they can be evicted
        self.cache_tokens = max(info.capacity_tokens, info.host_capacity_tokens, info.disk_capacity_tokens, 1)
        self.fill = 0.0  # the share of that which `Footprints` puts down to it
        self.link_bytes_a_second = math.inf
        self.load_rates = {"host": info.host_bytes_a_second or math.inf}  # bytes a second into its pool, by tier
        self.busy_until = -math.inf  # when it will have computed the prompts that it has
        self.full = False  # it refused a request, and nothing has changed since
        self.draining = False  # it gets no new work
        self.is_stopping = False  # it has been told to stop, so its streams and its cache should move
        self.last_picked = 0
        self._prefill_share, self._prefill_share_at = 0.0, -math.inf
        self._in_flight: dict[str, InFlightLoad] = {}  # by attempt
        self._unscraped: dict[str, InFlightLoad] = {}  # the attempts that no scrape has included yet
        self._arriving: dict[str, tuple[Chain, float]] = {}  # prompts that the index may lack, and when each is due
        self._in_background: set[str] = set()
        self._prefilled_at: dict[str, float] = {}  # of those of them that have their first token

    @property
    def peer(self) -> Peer:
        return Peer(self.id, self.host, self.info.control_port)

    @property
    def has_in_flight_load(self) -> bool:
        return bool(self._in_flight)

    @property
    def has_arriving(self) -> bool:
        return bool(self._arriving)

    def queue_s(self, now: float, passes: float = 0.0) -> float:
        """How long a new prompt waits for the worker's others, if it goes ahead of the share `passes` of them."""
        return max(self.busy_until - now, 0.0) * (1 - passes)

    def short_queue_s(self, now: float, passes: float = 0.0) -> float:
        """As `queue_s`, for a prompt that also goes ahead of those which were started in the background."""
        if (queue_s := self.queue_s(now, passes)) and self._in_background:
            ahead = [self._in_flight[attempt] for attempt in self._arriving.keys() - self._in_background]
            return min(queue_s, sum([load.prefill_s for load in ahead]))
        return queue_s

    def prefill_share(self, now: float) -> float:
        """The share of its recent time that it spent on prompts for other workers."""
        return self._prefill_share * math.exp((self._prefill_share_at - now) / _SHARE_MEMORY_S)

    def behind_s(self, now: float, passes: float = 0.0) -> float:
        """By how long the worker's prompts outlast one full step. While this is negative, the worker is *free*."""
        return self.queue_s(now, passes) - self.step_time.seconds(self.info.max_num_batched_tokens)

    def chain(self, chains: HashChains) -> Chain:
        return chains.get(self._cache_key, NO_CHAIN)

    def held(self, chains: HashChains, known_tokens: int) -> Held:
        """How many tokens of a prompt the worker has cached and could reuse."""
        size, (total, in_memory, in_pool) = self.block_size, self.prefixes.blocks_held(self.chain(chains))
        if not total:
            return NOTHING_HELD
        total = total * size - self.unusable_hit_tokens
        total = total if total < known_tokens else total - self._stripe_tokens  # the last token is always computed
        return Held(total, min(in_memory * size, total), min(in_pool * size, total))

    def probe(self, chains: HashChains, tokens: int) -> int | None:
        """For `prefixes.may_hold`, which says with one look-up whether it may hold more than `tokens` of a prompt."""
        return self.prefixes.probe(self.chain(chains), tokens // self.block_size)

    def runs_prefix(self, chains: HashChains, tokens: float) -> bool:
        """Whether one of this router's requests there has the prompt's first so many tokens."""
        running = [load.chain for load in self._in_flight.values()]
        return self.chain(chains).shares(running, math.ceil(tokens / self.block_size))

    def held_share(self, tokens: float) -> float:
        """How much of a request's KV its pool must hold. That is all of it, unless some layers keep only a window."""
        return held_tokens(tokens, self.info.windows, self.block_size) / tokens if tokens else 1.0

    def largest_batch(self, context_tokens: float) -> float:
        """How many requests of this length it can decode at once."""
        held = held_tokens(context_tokens, self.info.windows, self.block_size)
        return min(self.info.max_num_seqs, self.info.capacity_tokens / held)

    def moved_bytes(self, tokens: int) -> float:
        """What it takes to lengthen a prefix by so many tokens. Only the last window or recurrent state is moved."""
        return (held_tokens(tokens, self.info.windows, self.block_size) + self.state_tokens) * self.token_bytes

    def running_tokens(self, chains: HashChains, most: int) -> int:
        """How many of a prompt's first tokens running requests hold already, so that they take no more room."""
        ends = range(self.block_size, most + 1, self.block_size)
        return self.block_size * bisect_left(ends, True, key=lambda end: not self.runs_prefix(chains, end))

    def arriving(self, chains: HashChains, tokens: int, now: float) -> Arriving | None:
        """The prefix that another request is bringing there, if it is longer than `tokens`."""
        block, hints = tokens // self.block_size, self.chain(chains).hints
        if not (self._arriving and (last := hints[block : block + 1])):
            return None
        # One that is overdue is taken to need as long again.
        waits = {
            abs(at - now): other for other, at in self._arriving.values() if other.hints[block : block + 1] == last
        }
        if not waits:
            return None
        return Arriving(self.chain(chains).common_blocks(waits[min(waits)]) * self.block_size, min(waits))

    def newly_accepted(self) -> list[str]:
        """The attempts that a scrape which begins now will be the first to include."""
        return [attempt for attempt, load in self._unscraped.items() if load.accepted]

    def on_scrape(self, load: Load, included: list[str], now: float) -> None:
        self.step_time, self.num_requests = load.step_time, load.waiting + load.running
        self.context_tokens, self.busy_until, self.speedup = load.context_tokens, now + load.backlog_s, load.speedup
        self.free_tokens = (load.blocks["free"] + load.blocks["cached"]) * self.block_size
        self.link_bytes, self.link_bytes_a_second = (
            load.link_backlog_bytes,
            load.link_bytes_a_second or self._most_link_rate(now),
        )
        self.speed = self.speed.corrected(self._first_speed, Speed.of(load.step_time, self.info.max_num_batched_tokens))
        self.load_rates = {"host": self.load_rates["host"]} | load.load_rates
        for attempt in [name for name, at in self._prefilled_at.items() if now - at > _INDEX_LAG_S]:
            del self._arriving[attempt], self._prefilled_at[attempt]
        if self.role == "prefill":  # its figures count the prompts that it computes for others, which do not decode
            seen = [own for name, own in self._in_flight.items() if name in included or name not in self._unscraped]
            self.num_requests = sum([own.num_requests for own in seen])
            self.context_tokens = sum([own.context_tokens for own in seen])
        for attempt in included:
            self._unscraped.pop(attempt, None)
        for unscraped in self._unscraped.values():
            self._add(unscraped, now)

    def on_started(self, attempt: str, load: InFlightLoad, now: float, first_token_s: float = 0.0) -> None:
        self._in_flight[attempt] = self._unscraped[attempt] = load
        if load.prefill_s and not load.num_requests:
            self._prefill_share = self.prefill_share(now) + load.prefill_s / _SHARE_MEMORY_S
            self._prefill_share_at = now
        if load.in_background:
            self._in_background.add(attempt)
        self._arriving[attempt] = load.chain, now + first_token_s
        self._add(load, now)

    def on_accepted(self, attempt: str) -> None:
        self._in_flight[attempt].accepted = True

    def on_prefilled(self, attempt: str, now: float) -> None:
        load, self._prefilled_at[attempt] = self._in_flight[attempt], now
        self.link_bytes = max(self.link_bytes - load.link_bytes, 0.0)
        load.prefill_s = load.link_bytes = 0.0
        self._in_background.discard(attempt)
        if not load.num_requests:  # it only lent or computed the prompt, and holds it no longer
            load.chain = NO_CHAIN

    def on_ended(self, attempt: str) -> None:
        load = self._in_flight.pop(attempt)
        self.busy_until -= load.prefill_s
        self.link_bytes = max(self.link_bytes - load.link_bytes, 0.0)
        self.num_requests = max(self.num_requests - load.num_requests, 0.0)
        self.context_tokens = max(self.context_tokens - load.context_tokens, 0.0)
        self.free_tokens += load.pool_tokens
        self._in_background.discard(attempt)
        for each in (self._unscraped, self._arriving, self._prefilled_at):
            each.pop(attempt, None)

    def _most_link_rate(self, now: float) -> float:
        """A link's rate is published once a transfer has ended. Until then, one that is overdue bounds it."""
        overdue = [(self._in_flight[name].link_bytes, now - at) for name, (_, at) in self._arriving.items()]
        return min([size / late_s for size, late_s in overdue if size and late_s > _INDEX_LAG_S], default=math.inf)

    def _add(self, load: InFlightLoad, now: float) -> None:
        self.num_requests += load.num_requests
        self.context_tokens += load.context_tokens
        self.free_tokens -= load.pool_tokens
        self.link_bytes += load.link_bytes
        self.busy_until = max(self.busy_until, now) + load.prefill_s
