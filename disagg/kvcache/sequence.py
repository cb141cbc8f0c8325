"""What the cache knows of one sequence."""

from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.protocol.messages import Peer

NO_BLOCK = -1  # in a block table, at a position whose KV is not kept


class TableUpdate(NamedTuple):
    """Entries of a sequence's block table in one cache group, from the index `start` on."""

    group: int
    start: int
    blocks: tuple[int, ...]


@dataclass(slots=True, eq=False)
class SequenceKV:
    request_id: str
    tokens: list[int]  # the sequence's own list, which grows
    prompt_len: int
    max_len: int
    cache_salt: str | None = None
    choices_id: str | None = None  # the choices of one request share its prompt's blocks even with no prefix cache
    needs_prompt_logits: bool = False  # if so, its prompt is computed whatever is cached
    checkpoints: tuple[int, ...] = ()  # the lengths of prefixes that later prompts are likely to share
    source: Peer | None = None  # a worker that may have its prefix, until that has been asked
    hashes: list[bytes] = field(default_factory=list)
    keep_from: dict[int, int] = field(default_factory=dict)  # by group: the first block that a lease has promised

    # The rest is valid from its admission until it is freed.
    tables: list[list[int]] = field(default_factory=list)  # by group
    num_reported: list[int] = field(default_factory=list)  # by group: the leading entries that the runner has
    has_updates: bool = False  # some table has entries that the runner lacks
    capacity: int = 0  # every group has room for the positions before this one
    computed: int = 0
    settled: int = 0  # every group has the KV before this position. A drafter's may lag behind the target's
    num_published: int = 0  # blocks
    num_hit_tokens: int = 0
    cached_by_tier: dict[str, int] = field(default_factory=dict)  # the parts of its hit, in order

    @property
    def is_leased(self) -> bool:
        """Whether it is computed here for another worker."""
        return bool(self.keep_from)

    @property
    def reusable_tokens(self) -> int:
        """The most that a prefix hit may cover. The last token is always computed, as its logits give the next one."""
        return 0 if self.needs_prompt_logits and len(self.tokens) == self.prompt_len else len(self.tokens) - 1
