"""The shared store as a tier. Blocks are written as they are computed, so that they outlive a worker that dies."""

import asyncio
from collections.abc import Container

from disagg.kvcache.pools import by_pool
from disagg.kvcache.sequence import SequenceKV
from disagg.offload.staged_tier import PATIENCE_S, StagedTier
from disagg.offload.worker import Find, Forget, Get, Put
from disagg.transfer.interface import TransferError


class StoreTier(StagedTier):
    name = "store"

    @property
    def has_work(self) -> bool:
        return bool(self._cache.computed_keys) and not self.is_paused("save")

    async def save_next(self) -> None:
        computed = self._cache.computed_keys
        keys = [computed.popleft() for _ in range(min(len(computed), self._lane_blocks[0]))]
        try:
            for pool, own in self._in_lanes(list(dict.fromkeys(keys))):
                if places := await self._stage(pool, own):
                    await self._ranks.command(Put(list(places.values()), list(places)), type(None), pool)
                    self._on_saved(len(places))
        except TransferError as error:
            self._on_failure("save", str(error))

    def may_lengthen(self, kv: SequenceKV) -> bool:
        return not self.is_paused("load") and bool(self._cache.missing_keys(kv))

    async def find(self, kv: SequenceKV) -> Container[bytes]:
        keys, found = self._cache.missing_keys(kv), set[bytes]()
        if self._cache.resumes_anywhere:  # any part is of use, so loading until a block is missing beats asking first
            return set(keys)
        try:
            async with asyncio.timeout(PATIENCE_S):
                for pool, own in by_pool(keys):
                    answers = await self._ranks.command(Find(own), list[bool], pool)
                    found |= {key for key, *on_ranks in zip(own, *answers, strict=True) if all(on_ranks)}
        except (TransferError, TimeoutError) as error:
            self._on_failure("load", str(error) or "it does not answer")
            return ()
        return found

    def forget(self, keys: list[bytes]) -> None:
        for pool, own in by_pool(keys):
            self._ranks.command(Forget(own), type(None), pool).add_done_callback(asyncio.Task.exception)

    async def _get(self, pool: int, places: list[int], keys: list[bytes]) -> int:
        answers = await self._ranks.command(Get(places, keys), tuple[int, bool], pool)
        if any(damaged for _, damaged in answers):
            self._metrics.failures["store"].labels("damaged").inc()
        return min(count for count, _ in answers)
