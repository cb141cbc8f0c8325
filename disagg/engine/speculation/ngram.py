"""`ngram`: what followed the last time that the sequence ended as it does now."""

from array import array
from itertools import cycle, islice

from disagg.engine.launch import RequestState, Span
from disagg.engine.speculation.proposer import Device, Proposer, Target


class Ngram(Proposer):
    def __init__(self, target: Target) -> None:
        self._lengths = range(target.speculation.prompt_lookup_max, target.speculation.prompt_lookup_min - 1, -1)
        # By request index, as a character for each token, since nothing searches as quickly as a string does.
        self._texts: dict[int, tuple[RequestState, str]] = {}

    def propose(self, spans: list[Span], device: Device) -> None:
        for span in spans:
            text, after = self._text(span.request), 0
            for length in reversed(self._lengths):  # shortest first, since most often even that is not found
                if length >= len(text) or (found := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                    break
                after = found + length
            if after:  # what runs into the end is taken to repeat
                span.drafts = list(
                    islice(
                        cycle(span.request.tokens[after : after + span.num_speculative_tokens]),
                        span.num_speculative_tokens,
                    )
                )

    def _text(self, request: RequestState) -> str:
        owner, text = self._texts.get(request.index, (None, ""))
        text = text if owner is request else ""
        text += array("I", request.tokens[len(text) :]).tobytes().decode("utf-32-le", "surrogatepass")
        self._texts[request.index] = request, text
        return text
