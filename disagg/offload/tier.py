"""What a tier is, and what it works with."""

import asyncio
from collections.abc import Container
from itertools import product
from typing import Protocol, TypeVar

from prometheus_client import CollectorRegistry, Counter

from disagg.offload.worker import OffloadCommand

Answer = TypeVar("Answer")


class Tier(Protocol):
    """It keeps the pool's blocks under their keys, and knows nothing of cache groups."""

    def next_batch(self) -> list[bytes]:
        """The keys that it would save now."""

    async def save(self, keys: list[bytes]) -> None:
        """Copy these blocks from the pool. They are not held meanwhile, and one that is evicted is not saved."""

    def may_hold(self, key: bytes) -> bool: ...

    async def find(self, keys: list[bytes]) -> Container[bytes]:
        """Which of the keys it holds."""

    async def load(self, keys: list[bytes], blocks: list[int], recompute_s: float) -> int:
        """Fill in as many of the leading blocks as pays, and return their number. It writes nothing after that."""

    def forget(self, keys: list[bytes]) -> None: ...


class OffloadRanks(Protocol):
    def command(self, command: OffloadCommand, kind: type[Answer]) -> asyncio.Task[list[Answer]]:
        """Each rank's answer for each storage. It raises `TransferError` if any of them fails."""


class TierMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        description = "Blocks that went below the pool, or came back."
        self.blocks = Counter("disagg_kv_tier_blocks", description, ["tier", "way"], registry=registry)
        for labels in product(("host", "store"), ("saved", "loaded")):
            self.blocks.labels(*labels)
        self.store_failures = Counter("disagg_kv_store_failures", "Of the shared store.", ["reason"], registry=registry)
        for reason in ("save", "load", "damaged"):
            self.store_failures.labels(reason)
