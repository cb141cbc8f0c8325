"""What a tier is, and what it works with."""

import asyncio
from collections.abc import Container
from itertools import product
from typing import Protocol, TypeVar

from prometheus_client import CollectorRegistry, Counter

from disagg.kvcache.sequence import SequenceKV
from disagg.offload.worker import OffloadCommand

Answer = TypeVar("Answer")


class Tier(Protocol):
    """It keeps the pools' blocks under their keys, and knows nothing of cache groups."""

    @property
    def has_work(self) -> bool: ...

    async def save_next(self) -> None:
        """Save a batch of what is due. A block that the pool evicts meanwhile is not saved."""

    def may_lengthen(self, kv: SequenceKV) -> bool:
        """Whether it may have more of an admitted sequence's prefix."""

    async def find(self, kv: SequenceKV) -> Container[bytes]:
        """Which of the sequence's keys it holds."""

    async def load(self, keys: list[bytes], blocks: list[int], recompute_s: float) -> int:
        """Fill in as many of the leading blocks as pays, and return their number. It writes nothing after that."""

    def forget(self, keys: list[bytes]) -> None: ...


class OffloadRanks(Protocol):
    def command(self, command: OffloadCommand, kind: type[Answer], pool: int) -> asyncio.Task[list[Answer]]:
        """Each rank's answer for each of a pool's storages. It raises `TransferError` if any of them fails."""


class TierMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        description = "Blocks that went below the pool or to a peer, or came from there."
        self.blocks = Counter("disagg_kv_tier_blocks", description, ["tier", "way"], registry=registry)
        for labels in product(("host", "disk", "store", "peer"), ("saved", "loaded")):
            self.blocks.labels(*labels)
        self.failures = {
            tier: Counter(f"disagg_kv_{tier}_failures", f"Of the {noun}.", ["reason"], registry=registry)
            for tier, noun in (("store", "shared store"), ("disk", "disk tier"))
        }
        for failures, reason in product(self.failures.values(), ("save", "load", "damaged")):
            failures.labels(reason)
