"""The shared store as a tier. Blocks are written as they are computed, so that they outlive a worker that dies."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Container

from disagg.kvcache.blocks import BlockPool
from disagg.offload.tier import OffloadRanks, TierMetrics
from disagg.offload.worker import STORE_LANES, Copy, Find, Forget, Get, Put
from disagg.transfer.interface import TransferError

logger = logging.getLogger(__name__)

LANE_BYTES = 16 * 2**20
_MOST_IN_LANE = 256
_PATIENCE_S = 1.0  # how much longer than recomputing a request waits for the store
_WORTH_S = 0.1  # a load may be this much slower than recomputing, since it leaves the device free
_PAUSE_S = 5.0  # after a failure


def lane_blocks(block_bytes: int) -> int:
    return min(max(LANE_BYTES // block_bytes, 1), _MOST_IN_LANE)


class StoreTier:
    def __init__(
        self, pool: BlockPool, computed: deque[bytes], block_bytes: int, ranks: OffloadRanks, metrics: TierMetrics
    ) -> None:
        self._pool, self._computed, self._ranks, self._metrics = pool, computed, ranks, metrics
        self._size = size = lane_blocks(block_bytes)
        self._outbox, *inboxes = (list(range(lane * size, (lane + 1) * size)) for lane in range(STORE_LANES))
        self._inboxes: asyncio.Queue[list[int]] = asyncio.Queue()
        for inbox in inboxes:
            self._inboxes.put_nowait(inbox)
        self._paused_until = {"save": -math.inf, "load": -math.inf}  # separately, since a full store can be read
        self._is_failing = {"save": False, "load": False}
        self._block_s = 0.0  # the time that recent loads took for each block

    def next_batch(self) -> list[bytes]:
        if time.monotonic() < self._paused_until["save"]:
            return []
        return [self._computed.popleft() for _ in range(min(len(self._computed), self._size))]

    async def save(self, keys: list[bytes]) -> None:
        if not (stamps := self._pool.stamps(keys)):
            return
        try:
            slots = self._outbox[: len(stamps)]
            await self._ranks.command(Copy("store", slots, [stamp.block for stamp in stamps], False), type(None))
            whole = {
                slot: stamp.hash for slot, stamp in zip(slots, stamps, strict=True) if self._pool.is_current(stamp)
            }
            await self._ranks.command(Put(list(whole), list(whole.values())), type(None))
        except TransferError as error:
            self._on_failure("save", str(error))
        else:
            self._is_failing["save"] = False
            self._metrics.blocks.labels("store", "saved").inc(len(whole))

    def may_hold(self, key: bytes) -> bool:
        return time.monotonic() >= self._paused_until["load"]

    async def find(self, keys: list[bytes]) -> Container[bytes]:
        try:
            answers = await asyncio.wait_for(self._ranks.command(Find(keys), list[bool]), _PATIENCE_S)
        except (TransferError, TimeoutError) as error:
            self._on_failure("load", str(error) or "it does not answer")
            return ()
        return {key for key, *on_ranks in zip(keys, *answers, strict=True) if all(on_ranks)}

    async def load(self, keys: list[bytes], blocks: list[int], recompute_s: float) -> int:
        loss_s = self._block_s - recompute_s / len(keys)  # for each block
        most = min(len(keys), max(int(_WORTH_S / loss_s), 1)) if loss_s > 0 else len(keys)
        count, deadline = 0, time.monotonic() + _PATIENCE_S + recompute_s
        try:
            while count < most:
                end = min(count + self._size, most)
                if (count := count + await self._load_batch(keys[count:end], blocks[count:end], deadline)) < end:
                    break
            self._is_failing["load"] = False
        except (TransferError, TimeoutError) as error:
            self._on_failure("load", str(error) or "it is slower than recomputing")
        self._metrics.blocks.labels("store", "loaded").inc(count)
        return count

    def forget(self, keys: list[bytes]) -> None:
        self._ranks.command(Forget(keys), type(None)).add_done_callback(asyncio.Task.exception)

    async def _load_batch(self, keys: list[bytes], blocks: list[int], deadline: float) -> int:
        slots = await asyncio.wait_for(self._inboxes.get(), deadline - time.monotonic())
        began, getting = time.monotonic(), self._ranks.command(Get(slots[: len(keys)], keys), tuple[int, bool])
        try:
            answers = await asyncio.wait_for(asyncio.shield(getting), deadline - began)
            if any(damaged for _, damaged in answers):
                self._metrics.store_failures.labels("damaged").inc()
            if count := min(count for count, _ in answers):
                await self._ranks.command(Copy("store", slots[:count], blocks[:count], True), type(None))
                # A batch counts in proportion to its size, since a small one's time is mostly latency.
                self._block_s += ((time.monotonic() - began) / count - self._block_s) * count / self._size / 4
            return count
        finally:  # a read that was abandoned may still write to its slots
            getting.add_done_callback(asyncio.Task.exception)
            getting.add_done_callback(lambda _: self._inboxes.put_nowait(slots))

    def _on_failure(self, action: str, reason: str) -> None:
        if not self._is_failing[action]:
            logger.warning("cannot %s blocks with the store, and will go on trying: %s", action, reason)
        self._is_failing[action], self._paused_until[action] = True, time.monotonic() + _PAUSE_S
        self._metrics.store_failures.labels(action).inc()
