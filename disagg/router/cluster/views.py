"""What a router knows of one worker. This is plain Python, with no I/O or clock."""

import math
from dataclasses import dataclass

from disagg.kvcache.layout import CacheLayout
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.layout import blocks_for
from disagg.protocol.load import Load
from disagg.protocol.step_time import Speed
from disagg.router.cluster.prefixes import HashChains, PrefixIndex


@dataclass(slots=True)
class InFlightLoad:
    """What one attempt adds to a worker's load."""

    num_requests: int = 0
    context_tokens: int = 0
    pool_tokens: int = 0
    prefill_s: float = 0.0
    link_bytes: float = 0.0
    accepted: bool = False  # once the worker has accepted the attempt, any scrape that begins later includes it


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
        self.extra_tokens = cache.storages[0].extra_blocks * size  # each request's sink and residual blocks
        # A recurrent state has as many bytes as this many tokens.
        self.state_tokens = blocks_for(cache.state_bytes, cache.block_bytes) * size
        self.handoff_key = info.identity.handoff_key  # equal for two workers that can exchange KV
        self.prefixes = PrefixIndex(ends_only=cache.state_bytes > 0 or info.evicts_from_start)
        self.step_time, self.speedup = info.step_time, 1.0
        self.speed = self._first_speed = Speed.of(info.step_time, info.max_num_batched_tokens)  # at its best
        self.num_requests = self.context_tokens = self.link_bytes = 0.0
        self.free_tokens: float = info.capacity_tokens  # cached blocks count as free, since they can be evicted
        self.link_bytes_a_second = math.inf
        self.busy_until = -math.inf  # when it will have computed the prompts that it has
        self.full = False  # it refused a request, and nothing has changed since
        self.draining = False
        self.last_picked = 0
        self._in_flight: dict[str, InFlightLoad] = {}  # by attempt
        self._unscraped: dict[str, InFlightLoad] = {}  # the attempts that no scrape has included yet

    @property
    def has_in_flight_load(self) -> bool:
        return bool(self._in_flight)

    def queue_s(self, now: float, passes: float = 0.0) -> float:
        """How long a new prompt waits for the worker's others, if it goes ahead of the share `passes` of them."""
        return max(self.busy_until - now, 0.0) * (1 - passes)

    def behind_s(self, now: float, passes: float = 0.0) -> float:
        """By how long the worker's prompts outlast one full step. While this is negative, the worker is *free*."""
        return self.queue_s(now, passes) - self.step_time.seconds(self.info.max_num_batched_tokens)

    def held_tokens(self, chains: HashChains, known_tokens: int) -> int:
        """How many tokens of a prompt the worker has cached and could reuse."""
        size = self.block_size
        held = self.prefixes.blocks_held(chains.get((self.fingerprint, size), [])) * size
        held = held - self.unusable_hit_tokens if held else 0
        return held if held < known_tokens else held - size  # the last token is always computed

    def holds_over(self, chains: HashChains, known_tokens: int, tokens: int) -> bool:
        """Whether the worker holds more than `tokens` of a prompt. This is quicker than `held_tokens`."""
        if self.prefixes.ends_only:
            return self.held_tokens(chains, known_tokens) > tokens
        chain, blocks = chains.get((self.fingerprint, self.block_size), []), tokens // self.block_size
        return blocks < len(chain) and chain[-1 - blocks] in self.prefixes

    def offloaded_tokens(self, chains: HashChains) -> int:
        """How many of a prompt's cached tokens the worker would have to load from its host tier."""
        return self.prefixes.blocks_offloaded(chains.get((self.fingerprint, self.block_size), [])) * self.block_size

    def newly_accepted(self) -> list[str]:
        """The attempts that a scrape which begins now will be the first to include."""
        return [attempt for attempt, load in self._unscraped.items() if load.accepted]

    def on_scrape(self, load: Load, included: list[str], now: float) -> None:
        self.step_time, self.num_requests = load.step_time, load.waiting + load.running
        self.context_tokens, self.busy_until, self.speedup = load.context_tokens, now + load.backlog_s, load.speedup
        self.free_tokens = (load.blocks["free"] + load.blocks["cached"]) * self.block_size
        self.link_bytes, self.link_bytes_a_second = load.link_backlog_bytes, load.link_bytes_a_second or math.inf
        self.speed = self.speed.corrected(self._first_speed, Speed.of(load.step_time, self.info.max_num_batched_tokens))
        for attempt in included:
            self._unscraped.pop(attempt, None)
        for unscraped in self._unscraped.values():
            self._add(unscraped, now)

    def on_started(self, attempt: str, load: InFlightLoad, now: float) -> None:
        self._in_flight[attempt] = self._unscraped[attempt] = load
        self._add(load, now)

    def on_accepted(self, attempt: str) -> None:
        self._in_flight[attempt].accepted = True

    def on_prefilled(self, attempt: str) -> None:
        load = self._in_flight[attempt]
        self.link_bytes = max(self.link_bytes - load.link_bytes, 0.0)
        load.prefill_s = load.link_bytes = 0.0

    def on_ended(self, attempt: str) -> None:
        load = self._in_flight[attempt]
        self.busy_until -= load.prefill_s
        self.on_prefilled(attempt)
        self.num_requests = max(self.num_requests - load.num_requests, 0.0)
        self.context_tokens = max(self.context_tokens - load.context_tokens, 0.0)
        self.free_tokens += load.pool_tokens
        del self._in_flight[attempt]
        self._unscraped.pop(attempt, None)

    def _add(self, load: InFlightLoad, now: float) -> None:
        self.num_requests += load.num_requests
        self.context_tokens += load.context_tokens
        self.free_tokens -= load.pool_tokens
        self.link_bytes += load.link_bytes
        self.busy_until = max(self.busy_until, now) + load.prefill_s
