"""The log-probabilities of a prompt's own tokens. Each position but the last scores the token after it."""

import numpy as np
from torch import Tensor

from disagg.engine.launch import Extension, Launch, Span
from disagg.engine.logprobs import Scores, score
from disagg.kernels.upload import upload
from disagg.protocol.sampling import Logprobs, Sample


class _StepScorer:
    """Scores one step's prompt tokens, as their logits arrive some rows at a time."""

    def __init__(self) -> None:
        self.spans: list[tuple[Span, int]] = []  # each with the number of its positions that are scored
        self.scores: list[Scores] = []
        self._tokens: list[int] = []
        self._tops: list[int] = []

    def add(self, span: Span, top: int) -> int:
        following = span.request.tokens[span.start + 1 : span.start + 1 + span.count]
        self.spans.append((span, len(following)))
        self._tokens += following
        self._tops += [top] * len(following)
        return len(following)

    def __call__(self, logits: Tensor) -> None:
        count = len(logits)
        self.scores.append(score(logits, upload(np.array(self._tokens[:count]), logits.device), self._tops[:count]))
        del self._tokens[:count], self._tops[:count]


class PromptLogprobs(Extension):
    """They are collected chunk by chunk, and leave with the request's first sample."""

    def __init__(self) -> None:
        self._collected: dict[int, list[Logprobs]] = {}  # by request index. A new request starts at position 0

    def before_forward(self, launch: Launch) -> None:
        scorer, first = _StepScorer(), 0
        for span in launch.spans:
            request, top = span.request, span.request.job.prompt_logprobs
            if top is not None and span.start < len(request.tokens) == request.prompt_len:
                launch.batch.scored += range(first, first + scorer.add(span, top))
                launch.on_scores = scorer
            first += span.count + len(span.drafts)

    def on_completed(self, launch: Launch) -> None:
        if not isinstance(scorer := launch.on_scores, _StepScorer):
            return
        rows = [row for scores in scorer.scores for row in scores.read()]
        for span, count in scorer.spans:
            index = span.request.index
            self._collected.setdefault(index, [])[span.start :], rows = rows[:count], rows[count:]
            for sample in span.sampled:
                span.sampled = (Sample(sample.token, sample.logprobs, self._collected.pop(index)),)
