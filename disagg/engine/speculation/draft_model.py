"""`draft_model`: a small model with the same vocabulary."""

from disagg.config.errors import DisaggError
from disagg.engine.forward import Batch, ModelPass
from disagg.engine.launch import RequestState, Span
from disagg.engine.speculation.proposer import Device, Proposer, Target, draft_in_turn
from disagg.models.families import build_model

_MOST_LAG = 16  # tokens


class DraftModel(Proposer):
    """While no drafts are asked for, it falls behind and then catches up in one pass, which costs far less."""

    def __init__(self, target: Target) -> None:
        config, build = target.open_drafter()
        if config.context_limit < target.limits.max_len:
            raise DisaggError(
                f"the drafter {config.files.source} has {config.context_limit} positions, fewer than the "
                f"{target.limits.max_len} of a request: pass --max-model-len {config.context_limit}"
            )
        self.passes = [ModelPass(build_model(config, build), build.kernels, target.limits, max_verify_tokens=2)]
        self.digest = target.finish_drafter(config, build)
        self._budget, self._written = target.limits.max_tokens, [0] * target.limits.max_seqs  # by request index

    def propose(self, spans: list[Span], device: Device) -> None:
        for span in spans:
            self._forget_rejected(span)
        # After drafts that were all accepted, two tokens are new.
        self._catch_up([(span.request, span.start - 1) for span in spans], device)
        batch = Batch(model_pass=1)
        for span in spans:
            self._add(batch, span.request, span.start + 1)
            batch.sampled.append(len(batch.tokens) - 1)
            self._written[span.request.index] = span.start + span.num_speculative_tokens
        draft_in_turn(spans, batch, device)

    def follow(self, step: list[Span], batch: Batch, device: Device) -> None:
        others = [span for span in step if not span.num_speculative_tokens]
        for span in others:
            self._forget_rejected(span)
        all_due = any(span.start - self._written[span.request.index] >= _MOST_LAG for span in others)
        due = [span for span in others if all_due or not span.is_decode]
        self._catch_up([(c.request, min(c.start + c.count, len(c.request.tokens))) for c in due], device)
        for span in step:
            span.unsettled_from = self._written[span.request.index]

    def _forget_rejected(self, span: Span) -> None:
        index = span.request.index
        self._written[index] = span.start if span.is_new else min(self._written[index], span.start)

    def _catch_up(self, ends: list[tuple[RequestState, int]], device: Device) -> None:
        batch = Batch(model_pass=1)
        for request, end in ends:
            while (start := self._written[request.index]) < end:
                self._add(batch, request, min(end, start + self._budget - len(batch.tokens)))
                if len(batch.tokens) == self._budget:
                    device.run(batch)
                    batch = Batch(model_pass=1)
        if batch.tokens:
            device.run(batch)

    def _add(self, batch: Batch, request: RequestState, end: int) -> None:
        start, self._written[request.index] = self._written[request.index], end
        batch.spans.append((request.index, start, end - start))
        batch.tokens += request.tokens[start:end]
