"""Who a worker is, and whether another may take its KV."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from disagg.config.settings import DEFAULT_VARIANT
from disagg.protocol.card import ModelCard
from disagg.protocol.layout import KVLayout
from disagg.protocol.step_time import StepTime

PROTOCOL_VERSION = 1

Role = Literal["prefill", "decode"]

_LAYOUT_FLAGS = {"dtype": "--dtype", "format": "--kv-cache-dtype", "block_size": "--block-size"}


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """Two workers compute the same KV bytes from the same tokens if and only if this is equal, shards aside."""

    protocol: int = PROTOCOL_VERSION
    model: str  # a digest of the config
    weights: str  # a digest of every tensor
    layouts: tuple[KVLayout, ...]  # one for each cache group
    drafter: str = ""  # a digest of the drafter, if it has KV

    @property
    def weights_id(self) -> str:
        """A value that is equal for two workers that give the same tokens."""
        return f"{self.model}-{self.weights}"

    @property
    def fingerprint(self) -> str:
        """A value that is equal for two workers whose blocks hold the same KV."""
        return f"{self.weights_id}-{self.drafter}" if self.drafter else self.weights_id

    @property
    def handoff_key(self) -> bytes:
        """A value that is equal for two workers that can exchange KV."""
        return msgspec.msgpack.encode((self.protocol, self.fingerprint, [own.unsharded for own in self.layouts]))

    @property
    def token_bytes(self) -> int:
        """The size of one token's KV, on all shards together."""
        return sum(own.unsharded_block_bytes // own.block_size for own in self.layouts if own.kind != "state")

    @property
    def state_bytes(self) -> int:
        """The size of one recurrent state, on all shards together."""
        return sum(own.unsharded_block_bytes for own in self.layouts if own.kind == "state")

    def mismatch(self, theirs: "Identity") -> str:
        """A phrase that says how a peer differs and what to do. It is empty if the two can exchange KV."""
        return "" if theirs == self else "; ".join(self._differences(theirs))

    def _differences(self, theirs: "Identity") -> Iterator[str]:
        if theirs.protocol != self.protocol:
            yield f"speaks protocol {theirs.protocol}, not {self.protocol}: run the same release on both"
        elif theirs.model != self.model:
            yield f"serves another model (config {theirs.model}, not {self.model}): give both the same model"
        elif theirs.drafter != self.drafter:
            yield (
                f"has another drafter ({theirs.drafter or 'none'}, not {self.drafter or 'none'}): "
                "give both the same --speculative-config"
            )
        elif len(theirs.layouts) != len(self.layouts):
            yield f"has {len(theirs.layouts)} groups of layers in its KV layout, not {len(self.layouts)}"
        else:
            if theirs.weights != self.weights:
                yield (
                    f"holds other weights ({theirs.weights}, not {self.weights}): "
                    "give both the same checkpoint, --revision and --load-format"
                )
            for ours, other in zip(self.layouts, theirs.layouts, strict=True):
                yield from _layout_differences(ours.unsharded, other.unsharded)


def _layout_differences(ours: KVLayout, theirs: KVLayout) -> Iterator[str]:
    for field, name in zip(KVLayout.__struct_fields__, KVLayout.__struct_encode_fields__, strict=True):
        if getattr(theirs, field) != getattr(ours, field):
            flag = "--speculative-config" if (ours.owner, field) == ("drafter", "format") else _LAYOUT_FLAGS.get(field)
            advice = f": give both the same {flag}" if flag else ""
            yield f"has a KV layout with {name} {getattr(theirs, field)}, not {getattr(ours, field)}{advice}"


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's answer at `/info`. It never changes: a restarted worker has a new id."""

    id: str
    role: Role
    pid: int
    control_port: int
    identity: Identity
    card: ModelCard
    max_num_batched_tokens: int
    max_num_seqs: int
    capacity_tokens: int
    step_time: StepTime  # as it was at warm-up
    vocabulary: str | None = None  # the digest of the tokenizer with which it follows grammars
    host_bytes_a_second: float = 0.0  # from its host tier, on all ranks together; 0 if it has none
    evicts_from_start: bool = False  # it may hold a prefix's last blocks without the earlier ones
    fetches: bool = False  # it fetches and lends prefixes, and it both prefills and decodes whatever its role
    host_capacity_tokens: int = 0
    disk_capacity_tokens: int = 0
    served_names: tuple[str, ...] = ()  # its model's name in the API and then any aliases, if it was given them
    variant: str = DEFAULT_VARIANT
    windows: tuple[int, ...] = ()  # of its pool's cache groups, with 0 for full attention
