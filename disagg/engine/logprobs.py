"""Log-probabilities, of sampled tokens and of prompts, without waiting for the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disagg.engine.sequence import Chunk
from disagg.kernels.upload import download, upload
from disagg.protocol.sampling import Logprobs


@dataclass(frozen=True, slots=True)
class Scores:
    """On their way to the host. Read them only once the step has completed."""

    tops: list[int]  # how many of the likeliest each row wants
    columns: list[Tensor]

    def read(self) -> list[Logprobs]:
        rows = zip(self.tops, *(column.tolist() for column in self.columns), strict=True)
        return [Logprobs(own, list(zip(ids[:top], values, strict=False)), rank) for top, own, rank, ids, values in rows]


def score(logits: Tensor, tokens: Tensor, tops: list[int]) -> Scores:
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens[:, None].clamp(min=0).long())
    top = logprobs.topk(min(max(tops), logits.shape[1]), dim=-1)
    ranks = logprobs.gt_(own).sum(dim=-1).int() + 1
    return Scores(tops, [download(column) for column in (own[:, 0], ranks, top.indices, top.values)])


class PromptScores:
    """Of one step. Each position of a prompt but its last judges the token after it."""

    def __init__(self) -> None:
        self._chunks: list[tuple[Chunk, int]] = []
        self._tokens: list[int] = []
        self._tops: list[int] = []
        self._scores: list[Scores] = []

    def add(self, chunk: Chunk, top: int) -> int:
        """How many of the chunk's rows are needed."""
        following = chunk.sequence.tokens[chunk.start + 1 : chunk.start + 1 + chunk.count]
        self._chunks.append((chunk, len(following)))
        self._tokens += following
        self._tops += [top] * len(following)
        return len(following)

    def on_logits(self, logits: Tensor) -> None:
        count = len(logits)
        self._scores.append(score(logits, upload(np.array(self._tokens[:count]), logits.device), self._tops[:count]))
        del self._tokens[:count], self._tops[:count]

    def deliver(self) -> None:
        rows = [row for scores in self._scores for row in scores.read()]
        for chunk, count in self._chunks:
            chunk.sequence.prompt_logprobs[chunk.start :], rows = rows[:count], rows[count:]
