"""What a router knows of a worker. Plain Python, with no I/O or clock."""

import math
from dataclasses import dataclass

from disagg.protocol.identity import WorkerInfo
from disagg.protocol.load import Load
from disagg.router.prefixes import Prefixes


@dataclass(slots=True)
class Claim:
    """What one attempt adds to a worker's load."""

    streams: int = 0
    context_tokens: int = 0
    pool_tokens: int = 0
    prefill_s: float = 0.0
    link_bytes: float = 0.0
    accepted: bool = False  # and so it shows in any scrape that begins later


class WorkerView:
    """Its last scrape, and what this router has started and seen end there since.

    So a burst does not herd, and while scrapes fail the figures still follow this router's own requests.
    """

    def __init__(self, info: WorkerInfo, host: str) -> None:
        self.info, self.host = info, host
        self.id, self.role, self.fingerprint = info.id, info.role, info.identity.fingerprint
        self.target, paging = info.identity.target, info.identity.cache.paging
        self.block_size, self.token_bytes = paging.size, info.identity.token_bytes
        self.given_up_tokens = paging.behind * paging.size  # of a prefix hit
        self.extra_tokens = (paging.lead + paging.tail) * paging.size  # of the pool, that each request takes
        self.state_tokens = paging.state * paging.size  # that a hand-off's recurrent state weighs
        self.kind = info.identity.kind
        self.prefixes = Prefixes(ends_only=bool(paging.state))
        self.step_time, self.speedup = info.step_time, 1.0
        self.streams = self.context_tokens = self.link_bytes = 0.0
        self.room_tokens: float = info.capacity_tokens
        self.link_bytes_a_second = math.inf
        self.busy_until = -math.inf  # with prompts
        self.full = False  # it refused a request, and nothing has changed since
        self.draining = False
        self.last_picked = 0
        self._claims: dict[str, Claim] = {}  # by attempt
        self._unseen: dict[str, Claim] = {}  # those of them that no scrape has shown

    @property
    def has_claims(self) -> bool:
        return bool(self._claims)

    def behind_s(self, now: float) -> float:
        """By how much its prompts in hand outlast one full step. While they do not, it counts as *free*."""
        return self.busy_until - now - self.step_time.seconds(self.info.max_num_batched_tokens)

    def showing(self) -> list[str]:
        """The attempts that a scrape which begins now will be the first to show."""
        return [attempt for attempt, claim in self._unseen.items() if claim.accepted]

    def on_scrape(self, load: Load, shown: list[str], now: float) -> None:
        self.step_time, self.streams = load.step_time, load.waiting + load.running
        self.context_tokens, self.busy_until, self.speedup = load.context_tokens, now + load.backlog_s, load.speedup
        self.room_tokens = (load.blocks["free"] + load.blocks["cached"]) * self.block_size
        self.link_bytes, self.link_bytes_a_second = load.link_backlog_bytes, load.link_bytes_a_second or math.inf
        for attempt in shown:
            self._unseen.pop(attempt, None)
        for claim in self._unseen.values():
            self._add(claim, now)

    def claim(self, attempt: str, claim: Claim, now: float) -> None:
        self._claims[attempt] = self._unseen[attempt] = claim
        self._add(claim, now)

    def on_accepted(self, attempt: str) -> None:
        self._claims[attempt].accepted = True

    def on_prefilled(self, attempt: str) -> None:
        claim = self._claims[attempt]
        self.link_bytes = max(self.link_bytes - claim.link_bytes, 0.0)
        claim.prefill_s = claim.link_bytes = 0.0

    def on_ended(self, attempt: str) -> None:
        claim = self._claims[attempt]
        self.busy_until -= claim.prefill_s
        self.on_prefilled(attempt)
        self.streams = max(self.streams - claim.streams, 0.0)
        self.context_tokens = max(self.context_tokens - claim.context_tokens, 0.0)
        self.room_tokens += claim.pool_tokens
        del self._claims[attempt]
        self._unseen.pop(attempt, None)

    def _add(self, claim: Claim, now: float) -> None:
        self.streams += claim.streams
        self.context_tokens += claim.context_tokens
        self.room_tokens -= claim.pool_tokens
        self.link_bytes += claim.link_bytes
        self.busy_until = max(self.busy_until, now) + claim.prefill_s
