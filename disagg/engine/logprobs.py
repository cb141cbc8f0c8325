"""Computing log-probabilities without waiting for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from disagg.kernels.upload import download
from disagg.protocol.sampling import Logprobs


@dataclass(frozen=True, slots=True)
class Scores:
    """Log-probabilities on their way to the host. Read them only once the step has completed."""

    tops: list[int]  # how many of the likeliest tokens each row wants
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
