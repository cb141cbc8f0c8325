"""The KV cache as the scheduler, the hand-off and the tiers see it. Plain Python, with no tensors, I/O or clock."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from itertools import chain, cycle, zip_longest

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.groups.policy import Hit
from disagg.kvcache.groups.registry import make_policies
from disagg.kvcache.hashing import chain_root, extend_chain
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.pools import KeyLog, Pools
from disagg.kvcache.sequence import NO_BLOCK, SequenceKV, TableUpdate
from disagg.kvcache.write_back import WriteBack


class KVCacheManager:
    """It puts each question to the policy of every cache group, and gives the answer that suits them all."""

    def __init__(
        self, layout: CacheLayout, num_blocks: int, num_states: int = 0, fingerprint: str = "", caching: bool = True
    ) -> None:
        self.layout, self.block_size, self._lookahead = layout, layout.block_size, layout.lookahead
        self.capacity_tokens = layout.capacity_tokens(num_blocks)
        self.longest_sequence = layout.longest_sequence(num_blocks)
        self._sizes, self._fingerprint, self._caching = (num_blocks, num_states), fingerprint, caching
        self.reset()

    def reset(self) -> None:
        """Forget every sequence and every cached block."""
        self.policies = make_policies(self.layout, *self._sizes)
        self.pools = Pools(dict.fromkeys(policy.pool for policy in self.policies))
        self.pool = self.pools[0]  # which holds the KV of attention
        self.computed_keys: deque[bytes] = deque(maxlen=self.pool.num_blocks)  # the latest, for the store to take
        self.on_idle: Callable[[SequenceKV], None] = lambda kv: None  # it sees each chain that is left in the cache
        self.in_host: Container[bytes] = ()  # the keys of the host tier, which show where prompts part from each other
        self.write_back = WriteBack(self.pool, self.policies)
        self._logs: list[KeyLog] = []
        self._held_for_loads: dict[SequenceKV, list[tuple[BlockPool, list[int]]]] = {}
        self._checkpointed = [policy for policy in self.policies if not policy.resumes_anywhere]
        self.resumes_anywhere = not self._checkpointed

    @property
    def is_freeing(self) -> bool:
        """Whether blocks of a sequence that has been freed are still on their way back to the pool."""
        return self.write_back.is_due

    def follow(self) -> KeyLog:
        """A log of the keys that come into the pools, and of those that a sequence leaves behind when it ends."""
        self._logs.append(log := KeyLog(self.layout.pool_bytes))
        return log

    def recommend(self, keys: list[bytes]) -> None:
        """Tell the tiers to keep these, and to evict the earlier ones in the list first."""
        for log in self._logs:
            log.wanted += keys

    def most_sequences(self, limit: int) -> int:
        return min(policy.most_sequences(limit) for policy in self.policies)

    def hashes(self, kv: SequenceKV) -> list[bytes]:
        """The hash of each of the sequence's whole blocks, or none if it shares no blocks."""
        is_behind = len(kv.hashes) + self._lookahead < len(kv.tokens) // self.block_size
        if is_behind and (self._caching or kv.choices_id):
            root = chain_root(self._fingerprint, kv.cache_salt if self._caching else kv.choices_id)
            extend_chain(kv.hashes, root, kv.tokens, self.block_size, self._lookahead)
        return kv.hashes

    def reusable_blocks(self, kv: SequenceKV) -> int:
        return min(kv.reusable_tokens // self.block_size, len(self.hashes(kv)))

    def last_checkpoint(self, kv: SequenceKV) -> int:
        """The blocks up to its last checkpoint. It is 0 if there is none, or if the model resumes at any block."""
        return 0 if self.resumes_anywhere else min(max(kv.checkpoints, default=0) // self.block_size, len(kv.hashes))

    def lookup(self, kv: SequenceKV, elsewhere: Container[bytes] = ()) -> Hit:
        """The furthest point at which every group can resume, from the pools and the keys that are `elsewhere`."""
        return self._longest_hit(kv, self.reusable_blocks(kv), elsewhere)

    def blocks_held(self, hashes: list[bytes], elsewhere: Container[bytes] = ()) -> int:
        """As `lookup`, for a chain whose tokens are unknown."""
        return self._longest_hit(_chain(hashes), len(hashes), elsewhere).blocks

    def needed_keys(self, hashes: list[bytes], first: int, hit: int) -> list[bytes]:
        """What a worker that can resume after `first` blocks of a chain needs to resume after `hit`, group by group."""
        kv = _chain(hashes)
        return [key for p in self.policies for key in p.keys(kv, max(p.first_needed(kv, hit), first), hit)]

    def fetched_keys(self, hashes: list[bytes], first: int, hit: int) -> list[tuple[bytes | None, int]]:
        """As `needed_keys`, with one entry for each block that travels, so that workers of all shapes agree on it."""
        kv = _chain(hashes)
        return [own for p in self.policies for own in p.fetched_keys(kv, max(p.first_needed(kv, hit), first), hit)]

    def milestones(self, start: int, end: int) -> list[int]:
        """The hits between these two, in blocks, whose states a conversation takes along when it moves."""
        return [hit for policy in self._checkpointed for hit in policy.milestones(start, end)]

    def left_behind(self, hashes: list[bytes], first: int, hit: int) -> list[bytes]:
        return [key for policy in self.policies for key in policy.left_behind(_chain(hashes), first, hit)]

    def admit(self, kv: SequenceKV) -> bool:
        """Hold the sequence's prefix hit, and blocks for the rest of its tokens: all of that, or nothing."""
        hit = self.lookup(kv)
        reused = {policy: policy.find(kv, hit.blocks) for policy in self.policies}
        counts = {policy: policy.blocks_to_reserve(kv, hit.blocks) for policy in self.policies}
        for pool in self.pools:
            users = [policy for policy in self.policies if policy.pool is pool]
            needed = sum(counts[p] for p in users)
            # Waiting for another sequence to end is quicker than computing a prefix for want of room to load it.
            if pool.num_held and (self._logs or kv.source):
                needed += sum(p.blocks_to_load_into(kv, hit.blocks) for p in users)
            if needed > pool.num_available(block for p in users for block in reused[p]):
                return False
        for policy in self.policies:  # before any is taken, which might evict another group's
            policy.pool.take(0, reused[policy])
        kv.tables, kv.num_hit_tokens, kv.cached_by_tier = [[] for _ in self.policies], 0, {}
        if self.in_host and not self.resumes_anywhere:
            hit = hit._replace(matched=self.policies[0].longest_hit(kv, self.reusable_blocks(kv), self.in_host))
        for policy in self.policies:
            policy.admit(kv, hit, reused[policy], policy.pool.take_up_to(counts[policy]))
        self._resume_after(kv, hit.blocks, "pool")
        self.write_back.on_admit(kv)
        return True

    def grow(self, kv: SequenceKV, end: int) -> int:
        """Make room for the positions before `end` as far as the pools allow, and return how far that is."""
        if end > kv.capacity:
            kv.capacity, kv.has_updates = min([policy.grow(kv, end) for policy in self.policies]), True
        return min(end, kv.capacity)

    def chunk_end(self, kv: SequenceKV, start: int, end: int) -> int:
        return min([policy.chunk_end(kv, start, end) for policy in self.policies])

    def begin_chunk(self, kv: SequenceKV, start: int, drafts: int) -> int:
        """A chunk joins a step. Return how many of so many drafts can follow its token, with nobody preempted."""
        for policy in self._checkpointed:
            policy.begin_chunk(kv, start)
        if not drafts:
            return 0
        end = min(start + 1 + drafts, kv.max_len - 1)
        return self.grow(kv, min([policy.drafts_end(kv, start + 1, end) for policy in self.policies])) - (start + 1)

    def take_updates(self, kv: SequenceKV) -> tuple[TableUpdate, ...]:
        """The entries of its block tables that are new since the last call."""
        news = [(group, kv.num_reported[group], table) for group, table in enumerate(kv.tables)]
        kv.num_reported, kv.has_updates = [len(table) for table in kv.tables], False
        return tuple(TableUpdate(group, start, tuple(table[start:])) for group, start, table in news if table[start:])

    def advance(self, kv: SequenceKV, computed: int, unsettled_from: int, is_local: bool = True) -> None:
        """The KV before `computed` has been written. Whole blocks become findable, and some may be freed."""
        kv.computed, kv.settled = computed, computed if computed < unsettled_from else unsettled_from
        if (whole := kv.settled // self.block_size) <= kv.num_published and self.resumes_anywhere:
            return  # as in most decode steps
        if whole > len(kv.hashes):
            whole = min(whole, len(self.hashes(kv)))
        for policy in self.policies:
            if keys := policy.advance(kv, whole):
                self.recommend(keys)
                self.computed_keys += keys if is_local else ()
        kv.num_published = max(whole, kv.num_published)

    def commit(self, kv: SequenceKV) -> None:
        """A hand-off has brought the KV of all the sequence's tokens."""
        for policy in self.policies:
            policy.on_received(kv)
        self.advance(kv, len(kv.tokens), len(kv.tokens), is_local=False)

    def rewind(self, kv: SequenceKV) -> None:
        """A step has failed. Move `kv.computed` back to where the KV can be trusted."""
        kv.computed = kv.settled = min([policy.rewind(kv, kv.settled) for policy in self.policies])
        kv.num_reported, kv.has_updates = [0] * len(kv.tables), True

    def withdraw(self, kv: SequenceKV) -> list[bytes]:
        """Stop others from finding the sequence's blocks, which may be corrupt, and return their keys."""
        keys = {policy: policy.keys(kv, 0, len(kv.hashes)) for policy in self.policies}
        for policy, own in keys.items():
            policy.pool.forget(own)
        return [key for own in keys.values() for key in own]

    def free(self, kv: SequenceKV) -> None:
        if not kv.tables:
            return
        self.write_back.on_free(kv)
        if kv.num_published:
            self._retain(kv)
            self.on_idle(kv)
        for pool in self.pools:
            # The groups' blocks go back position by position, so that a prefix is evicted from its end in all of them.
            columns = zip_longest(*[p.release(kv) for p in self.policies if p.pool is pool], fillvalue=NO_BLOCK)
            pool.give_back(list(filter(NO_BLOCK.__ne__, chain.from_iterable(columns))))
        kv.tables, kv.computed, kv.settled = [], 0, 0

    def missing_keys(self, kv: SequenceKV) -> list[bytes]:
        """The keys that the pools lack, and that could lengthen an admitted sequence's hit."""
        span = kv.num_published, self.reusable_blocks(kv)
        return [key for policy in self.policies for key in policy.keys(kv, *span) if key not in policy.pool.hashes]

    def begin_load(self, kv: SequenceKV, available: Container[bytes]) -> tuple[int, dict[bytes, int]]:
        """The longest hit that the `available` keys allow, in tokens, and the block to load each needed key into.

        What the hit needs and the pools have already is held meanwhile, since losing one block could void all of it.
        """
        hit, blocks = max(self.lookup(kv, available).blocks, kv.num_published), dict[bytes, int]()
        held = self._held_for_loads[kv] = []
        # Windows take blocks to load into, which may evict. So full attention is the last to see what is cached.
        for policy in reversed(self.policies) if hit > kv.num_published else ():
            cached, first = policy.pool.hashes, max(policy.first_needed(kv, hit), kv.num_published)
            held.append((policy.pool, policy.pool.hold(filter(cached.__contains__, policy.keys(kv, first, hit)))))
            wanted = policy.begin_load(kv, hit).items()
            blocks = {key: block for key, block in wanted if key not in cached and key in available} | blocks
        return hit * self.block_size, blocks

    def end_load(self, kv: SequenceKV, loaded: Iterable[tuple[bytes, int]], tier: str = "host") -> None:
        """Follow every `begin_load` with this. It lengthens the hit as far as the blocks that were loaded allow."""
        keys = []
        for key, block in loaded:
            self.pools.of(key).publish(block, key)
            keys.append(key)
        hit = max(self.lookup(kv).blocks, kv.num_published)
        for policy in self.policies:
            policy.end_load(kv, hit)
        for pool, blocks in self._held_for_loads.pop(kv, ()):
            pool.give_back(blocks)
        self._resume_after(kv, hit, tier if keys else "pool")
        if tier != "host":
            self.recommend(keys)

    def _longest_hit(self, kv: SequenceKV, limit: int, elsewhere: Container[bytes]) -> Hit:
        matched = hit = self.policies[0].longest_hit(kv, limit, elsewhere)
        others, agreed = cycle(self.policies[1:] + self.policies[:1]), 1
        while agreed < len(self.policies):
            own = next(others).longest_hit(kv, hit, elsewhere)
            hit, agreed = own, agreed + 1 if own == hit else 1
        return Hit(hit, matched)

    def _retain(self, kv: SequenceKV) -> None:
        """Have every level of the cache keep what the next turn needs, and evict a conversation from its end."""
        for policy in self.policies if self._logs else self._checkpointed:
            kept, outdated, new = policy.retention(kv)
            # Any of a prefix's blocks is useless without those before it, but the latest state is the most useful one.
            self.recommend(order := kept if policy.pool is not self.pool else kept[::-1])
            if not policy.resumes_anywhere:  # the others still hold all their blocks, and are about to give them back
                self.computed_keys += new
                for key in order:
                    policy.pool.refresh(key)
                for key in outdated:
                    policy.pool.demote(key)
                for log in self._logs:
                    log.outdated += outdated

    def _resume_after(self, kv: SequenceKV, blocks: int, tier: str) -> None:
        if gained := blocks * self.block_size - kv.num_hit_tokens:
            kv.cached_by_tier[tier] = kv.cached_by_tier.get(tier, 0) + gained
        kv.computed = kv.settled = kv.num_hit_tokens = blocks * self.block_size
        kv.num_published, kv.capacity = blocks, 0
        kv.num_reported, kv.has_updates = [0] * len(kv.tables), True


def _chain(hashes: list[bytes]) -> SequenceKV:
    """A stand-in for a sequence, about which policies can be asked as long as they look only at its hashes."""
    return SequenceKV("", [], 0, 0, hashes=hashes)
