"""`ngram`: what followed the last time that the sequence ended as it does now."""

from array import array
from itertools import cycle, islice

from disagg.engine.sequence import Chunk, Sequence
from disagg.engine.speculation.proposer import Proposer, Ranks, Target


class Ngram(Proposer):
    def __init__(self, target: Target) -> None:
        self._lengths = range(target.speculation.prompt_lookup_max, target.speculation.prompt_lookup_min - 1, -1)
        # By seat, as a character for each token, since nothing searches as quickly as a string does.
        self._texts: dict[int, tuple[Sequence, str]] = {}

    def propose(self, chunks: list[Chunk], ranks: Ranks) -> None:
        for chunk in chunks:
            text, after = self._text(chunk.sequence), 0
            for length in reversed(self._lengths):  # shortest first, since most often even that is not found
                if length >= len(text) or (found := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                    break
                after = found + length
            if after:  # what runs into the end is taken to repeat
                chunk.drafts = list(islice(cycle(chunk.sequence.tokens[after : after + chunk.room]), chunk.room))

    def _text(self, sequence: Sequence) -> str:
        owner, text = self._texts.get(sequence.seat, (None, ""))
        text = text if owner is sequence else ""
        text += array("I", sequence.tokens[len(text) :]).tobytes().decode("utf-32-le", "surrogatepass")
        self._texts[sequence.seat] = sequence, text
        return text
