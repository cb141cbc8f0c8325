"""What a proposer is, and how one drafts a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.config.speculative import SpeculativeConfig
from disagg.engine.forward import Batch, Limits, ModelPass
from disagg.engine.launch import Span
from disagg.kernels.context_parallel import over_context_ranks
from disagg.kernels.selection import kernels_for
from disagg.models.families import FAMILIES
from disagg.models.interface import Model
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig, ModelFiles
from disagg.models.loader.weights import Weights


class Device(Protocol):
    """What a proposer may have done on the device."""

    def run(self, batch: Batch) -> Tensor | None: ...

    def draw(self, logits: Tensor, rows: list[tuple[Span, int]]) -> Tensor:
        """Sample a draft at the given depth after each span's token, and return them on the device.

        They are valid until the next draw. The next batch can also read them as `unread`.
        """


class Proposer(ABC):
    passes: Sequence[ModelPass] = ()  # its own passes, which a batch numbers from 1
    digest = ""  # covers whatever its KV depends on

    @abstractmethod
    def propose(self, spans: list[Span], device: Device) -> None:
        """Give each span at most `num_speculative_tokens` drafts, by setting them or through `device.draw`."""

    def trim(self) -> None:  # noqa: B027
        """Drop any drafts that are not worth verifying. All that `propose` has launched is complete by now."""

    def follow(self, step: list[Span], batch: Batch, device: Device) -> None:  # noqa: B027
        """Keep up with the target, whose `batch` for this step has been launched and sampled."""


@dataclass(frozen=True)
class Target:
    """The model that a proposer drafts for."""

    model: Model
    config: ModelConfig
    build: Builder
    limits: Limits
    speculation: SpeculativeConfig
    open_weights: Callable[[ModelConfig], Weights]

    def open_drafter(self) -> tuple[ModelConfig, Builder]:
        """Open the drafter's checkpoint, which for `mtp` is the target's own."""
        config, ours, method = self.config, self.build.weights, self.speculation.method
        if method != "mtp":
            files = ModelFiles(str(self.speculation.model), self.speculation.revision, self.config.files.download_dir)
            config = ModelConfig(files, list(FAMILIES), method)
        if (theirs := config.values.vocab_size) != self.limits.vocab_size:
            raise DisaggError(
                f"the drafter {config.files.source} has {theirs} tokens, and {self.config.files.source} has "
                f"{self.limits.vocab_size}: give --speculative-config a model with the same vocabulary"
            )
        weights, kv_format = self.open_weights(config), self.speculation.kv_format(self.build.kv_format)
        kernels = over_context_ranks(kernels_for(ours.device, kv_format), ours.tp_group.context)
        return config, replace(self.build, weights=weights, kernels=kernels, kv_format=kv_format, owner="drafter")

    def finish_drafter(self, config: ModelConfig, build: Builder) -> str:
        return f"{self.speculation.method}-{config.digest}-{build.weights.finish()}"


def draft_in_turn(spans: list[Span], batch: Batch, device: Device) -> None:
    """`batch` gives each span's first draft. Each later draft takes one more pass, on the draft before it."""
    for depth in range(1, 1 + max(span.num_speculative_tokens for span in spans)):
        logits = device.run(batch)
        assert logits is not None
        device.draw(logits, [(span, depth) for span in spans])
        rows = [row for row, span in enumerate(spans) if span.num_speculative_tokens > depth]
        following = [(index, start + count, 1) for index, start, count in (batch.spans[row] for row in rows)]
        spans, own = [spans[row] for row in rows], list(range(len(rows)))
        batch = Batch(
            following, [0] * len(rows), dict(enumerate(rows)), own, model_pass=batch.model_pass, hidden_state_rows=rows
        )
