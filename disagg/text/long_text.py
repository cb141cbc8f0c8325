"""Tokenising in bounded memory, and giving up on a text once it has too many tokens.

The tokenizers library needs about 300 bytes for each token of a text that it is given whole. So a long text is given to
it in pieces that overlap. Tokens near a piece's edges may be wrong, so two pieces are joined only at a seam where
both have the same run of tokens:

    piece        |------------------------|== seam ==|----|
    next piece                       |----|== seam ==|------------------------|
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

PIECE_CHARS = 2**16
MARGIN_CHARS = 1024  # the length of a seam, and its distance from the edge of either piece


class TooManyTokens(Exception):
    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


def encode_each(backend: Any, texts: list[str], most_tokens: float) -> Iterator[list[int]]:
    """The tokens of each text, with no special tokens added. Short texts are tokenised together, in parallel."""
    batch, chars = list[str](), 0
    for text in texts:
        if (chars := chars + len(text)) > PIECE_CHARS:
            yield from _encode_short(backend, batch)
            batch, chars = [], len(text)
        if len(text) > PIECE_CHARS:
            yield _encode_long(backend, text, most_tokens)
        else:
            batch.append(text)
    yield from _encode_short(backend, batch)


def _encode_short(backend: Any, texts: list[str]) -> list[list[int]]:
    # Only the batch calls let other threads run meanwhile, so a single text goes through one too.
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


class _Piece:
    def __init__(self, backend: Any, text: str, start: int, length: int) -> None:
        (self._encoding,) = backend.encode_batch([text[start : start + length]], add_special_tokens=False)
        self.start, self.end, self.ids = start, start + length, self._encoding.ids

    def token_at(self, position: int) -> int:
        """The index of the first token that starts at this character of the whole text, or after it."""
        return bisect_left(range(len(self.ids)), position, key=self.start_of)

    def start_of(self, index: int) -> int:
        return self.start + self._encoding.token_to_chars(index)[0] if index < len(self.ids) else self.end


def _encode_long(backend: Any, text: str, most_tokens: float) -> list[int]:
    tokens: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, which takes a fifth of the memory
    piece, taken = _Piece(backend, text, 0, PIECE_CHARS), 0
    while piece.end < len(text):
        before, seam, after = (piece.token_at(piece.end - margins * MARGIN_CHARS) for margins in (3, 2, 1))
        if (count := len(tokens) + seam - taken) > most_tokens:
            raise TooManyTokens(count)
        # The next piece starts where a token does, so that the two divide a run of one character in the same way.
        following = _Piece(backend, text, piece.start_of(before), PIECE_CHARS)
        its_seam = following.token_at(piece.start_of(seam))
        is_aligned = taken <= before < seam < after and following.start_of(its_seam) == piece.start_of(seam)
        if is_aligned and following.ids[its_seam : its_seam + after - seam] == piece.ids[seam:after]:
            tokens += map(shared.setdefault, new := piece.ids[taken:seam], new)
            piece, taken = following, its_seam
        else:
            piece = _Piece(backend, text, piece.start, 2 * (piece.end - piece.start))
    return tokens + piece.ids[taken:]
