"""What a router has started at each rank, from which it tells how a new request will stand on the workers."""

from disagg.protocol.sampling import Rank

_RECENT_S = 30.0


class Ranks:
    """Workers compute prompts in order of rank. Other routers are assumed to have the same mix of ranks as this one."""

    def __init__(self) -> None:
        self._prefilling: dict[str, tuple[Rank, float]] = {}  # by attempt: its rank, and the seconds of its prefill
        self._by_rank: dict[Rank, tuple[int, float]] = {}  # how many of those there are, and the sum of their seconds
        self._best, self._best_at = Rank(), float("-inf")  # the best rank that was started recently
        self._worst, self._worst_at = Rank(), float("-inf")

    def on_started(self, attempt: str, rank: Rank, prefill_s: float, now: float) -> None:
        self._prefilling[attempt] = rank, prefill_s
        count, seconds = self._by_rank.get(rank, (0, 0.0))
        self._by_rank[rank] = count + 1, seconds + prefill_s
        if not self.is_outranked(rank, now):
            self._best, self._best_at = rank, now
        if not self.outranks(rank, now):
            self._worst, self._worst_at = rank, now

    def on_prefilled(self, attempt: str) -> None:
        """The attempt has its first token or has ended. This may be called for both."""
        if attempt in self._prefilling:
            rank, prefill_s = self._prefilling.pop(attempt)
            count, seconds = self._by_rank.pop(rank)
            if count > 1:
                self._by_rank[rank] = count - 1, seconds - prefill_s

    def share_behind(self, rank: Rank) -> float:
        """The share of the workers' queued prompts that a prompt of this rank will go ahead of."""
        behind_s = sum([seconds for other, (_, seconds) in self._by_rank.items() if other > rank])
        return behind_s / sum([seconds for _, seconds in self._by_rank.values()]) if behind_s > 0 else 0.0

    def is_outranked(self, rank: Rank, now: float) -> bool:
        return rank > self._best and now - self._best_at < _RECENT_S

    def outranks(self, rank: Rank, now: float) -> bool:
        """Whether a request of a less urgent priority, or of a tenant with less of a claim, was started recently."""
        return rank[:2] < self._worst[:2] and now - self._worst_at < _RECENT_S
