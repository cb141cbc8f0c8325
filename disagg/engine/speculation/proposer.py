"""What a proposer is, and how one drafts a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.config.speculative import SpeculativeConfig
from disagg.engine.forward import Batch, Limits, Stage
from disagg.engine.sequence import Chunk, Step
from disagg.kernels.interface import kernels_for
from disagg.models.families import FAMILIES
from disagg.models.interface import Model
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig, ModelFiles
from disagg.models.loader.weights import Weights


class Ranks(Protocol):
    """What a proposer may have done on the device."""

    def run(self, batch: Batch) -> Tensor | None: ...

    def draw(self, logits: Tensor, rows: list[tuple[Chunk, int]]) -> None:
        """Draft so many places after each chunk's token. The next batch can read these as `unread`."""


class Proposer(ABC):
    stages: Sequence[Stage] = ()  # of its own. A batch names the first as 1
    digest = ""  # of whatever its KV depends on

    @abstractmethod
    def propose(self, chunks: list[Chunk], ranks: Ranks) -> None:
        """Give each at most its `room` of drafts, by setting them or by `ranks.draw`."""

    def follow(self, step: Step, batch: Batch, ranks: Ranks) -> None:  # noqa: B027
        """Keep up with the target, whose `batch` for this step has been launched and sampled."""


@dataclass(frozen=True)
class Target:
    """What a proposer is made for."""

    model: Model
    config: ModelConfig
    build: Builder
    limits: Limits
    speculation: SpeculativeConfig
    open_weights: Callable[[ModelConfig], Weights]

    def open_drafter(self) -> tuple[ModelConfig, Builder]:
        """The checkpoint that is named, or else the target's own."""
        config, ours, method = self.config, self.build.weights, self.speculation.method
        if method != "mtp":
            files = ModelFiles(str(self.speculation.model), self.speculation.revision)
            config = ModelConfig(files, list(FAMILIES), method)
        if (theirs := config.values.vocab_size) != self.limits.vocab_size:
            raise DisaggError(
                f"the drafter {config.files.source} has {theirs} tokens, and {self.config.files.source} has "
                f"{self.limits.vocab_size}: give --speculative-config a model with the same vocabulary"
            )
        weights, kv_format = self.open_weights(config), self.speculation.kv_format(self.build.kv_format)
        kernels = kernels_for(ours.device, kv_format)
        return config, replace(self.build, weights=weights, kernels=kernels, kv_format=kv_format, owner="drafter")

    def finish_drafter(self, config: ModelConfig, build: Builder) -> str:
        return f"{self.speculation.method}-{config.digest}-{build.weights.finish()}"


def draft_in_turn(chunks: list[Chunk], batch: Batch, ranks: Ranks) -> None:
    """`batch` gives each chunk's first draft. Every later one takes a pass that is fed with the one before."""
    for depth in range(1, 1 + max(chunk.room for chunk in chunks)):
        logits = ranks.run(batch)
        assert logits is not None
        ranks.draw(logits, [(chunk, depth) for chunk in chunks])
        rows = [row for row, chunk in enumerate(chunks) if chunk.room > depth]
        spans = [(seat, start + count, 1) for seat, start, count in (batch.spans[row] for row in rows)]
        chunks, own = [chunks[row] for row in rows], list(range(len(rows)))
        batch = Batch(spans, [0] * len(rows), dict(enumerate(rows)), own, stage=batch.stage, carried=rows)
