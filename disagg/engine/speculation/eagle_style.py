"""What the drafters share that are fed with the target's hidden states.

Their KV at a position follows from those states with no attention, so keeping it costs a step only a few products.
"""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.engine.forward import Batch, Stage
from disagg.engine.sequence import Chunk, Sequence, Step
from disagg.engine.speculation.proposer import Proposer, Ranks, Target, draft_in_turn
from disagg.kernels.interface import AttentionMetadata, Kernels
from disagg.models.interface import Model
from disagg.models.layers.decoder import Decoder

ABSORBING, DRAFTING = 1, 2  # stages


class FedModel(Model):
    """Its `forward` drafts."""

    @abstractmethod
    def absorb(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        """Write the KV of the target's last step. `tokens` are those that follow its positions."""


class _Absorbing(Model):
    def __init__(self, model: FedModel) -> None:
        self._model, self.attention, self.head = model, model.attention, model.head

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        return self._model.absorb(tokens, metadata, caches)


def absorbing_stage(model: FedModel, kernels: Kernels, target: Target) -> Stage:
    return Stage(_Absorbing(model), kernels, target.limits, attends=False)


def as_decoder(target: Target) -> Decoder:
    if not isinstance(target.model, Decoder):
        method, family = target.speculation.method, target.config.family
        raise DisaggError(f"the method {method} does not work with the family {family}: give ngram or draft_model")
    return target.model


def tap(target: Target, layers: list[int]) -> Tensor:
    """Where each of the target's steps will leave the hidden states that enter these layers, side by side."""
    model, weights = as_decoder(target), target.build.weights
    if not layers or not all(isinstance(layer, int) and 0 <= layer <= len(model.layers) for layer in layers):
        raise DisaggError(
            f"the drafter reads the hidden states {layers}, but {target.config.files.source} has "
            f"{len(model.layers)} layers: give --speculative-config a drafter that was trained for it"
        )
    size = target.limits.max_tokens, len(layers), model.config.hidden_size
    features = torch.zeros(size, dtype=weights.dtype, device=weights.device)
    for layer, part in zip(layers, features.unbind(1), strict=True):
        model.taps.setdefault(layer, []).append(part)
    return features.flatten(1)


class Autoregressive(Proposer):
    """At each position it reads the target's hidden state and the *next* token, and guesses the one after that.

    A sequence's first step after its prompt is not drafted for. It leaves the hidden state to start from, so none has
    to cross a hand-off.
    """

    def __init__(self, model: FedModel, kernels: Kernels, target: Target, digest: str) -> None:
        layout = msgspec.structs.replace(model.attention.layout, reads_next_token=True)
        model.attention, self.digest = replace(model.attention, layout=layout), digest
        drafting = Stage(model, kernels, replace(target.limits, max_tokens=target.limits.max_seqs), prompts=False)
        self.stages = [absorbing_stage(model, kernels, target), drafting]
        self._rows: dict[Sequence, int] = {}  # in the last step: a position's row, less the position

    def propose(self, chunks: list[Chunk], ranks: Ranks) -> None:
        chunks = [c for c in chunks if c.sequence in self._rows and not c.fresh and c.start > c.sequence.prompt_len]
        if chunks:
            batch = Batch(
                spans=[(chunk.sequence.seat, chunk.start - 1, 1) for chunk in chunks],
                tokens=[chunk.sequence.tokens[chunk.start] for chunk in chunks],
                sampled=list(range(len(chunks))),
                stage=DRAFTING,
                carried=[self._rows[chunk.sequence] + chunk.start - 1 for chunk in chunks],
            )
            draft_in_turn(chunks, batch, ranks)

    def follow(self, step: Step, batch: Batch, ranks: Ranks) -> None:
        following, row, self._rows = [*batch.tokens[1:], 0], 0, {}
        for chunk, (_, start, count) in zip(step, batch.spans, strict=True):
            self._rows[chunk.sequence], row = row - start, row + count
            if not chunk.samples:
                following[row - 1] = chunk.sequence.tokens[start + count]
        # Where a token was sampled, that is the next one: it is the draft if that holds, and nothing matters if not.
        for row in batch.sampled:
            following[row] = 0
        unread = {row: index for index, row in enumerate(batch.sampled)}
        ranks.run(Batch(batch.spans, following, unread, stage=ABSORBING))
