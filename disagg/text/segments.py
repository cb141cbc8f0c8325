"""Reusing the tokens of a conversation's earlier turns.

A tokenizer splits its text at special tokens before it does anything else, and tokenises each part by itself. So a
prompt can be cut in front of such a token, and the tokens of its segments joined, with exactly the same result. All
the segments of a conversation but its newest have been seen a turn earlier.
"""

import math
import re
import threading
from array import array
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import islice, pairwise

from cachetools import LRUCache
from tokenizers import AddedToken

from disagg.text.long_text import TooManyTokens

CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 400  # what the key and the cache's bookkeeping take, besides an entry's tokens
_MOST_SEGMENTS = 8192  # in a prompt. The rest of it is one more

EncodeEach = Callable[[list[str], float], Iterable[list[int]]]  # takes texts, and the most tokens that one may have


def safe_cuts(added: Collection[AddedToken], wanted: Collection[str]) -> list[str]:
    """Those of the wanted tokens at whose every occurrence the tokenizer itself splits the text."""
    raw = [token for token in added if not token.normalized]  # the others are looked for only within the parts
    if any(token.single_word for token in added):  # whether such a token matches depends on its neighbours
        return []

    def may_span_the_start(other: AddedToken, cut: str) -> bool:
        text = other.content
        if other.lstrip and (text.startswith(cut) or cut.startswith(text)):  # it would take the spaces before the cut
            return True
        return cut in text[1:] or any(text.endswith(cut[:n]) for n in range(1, min(len(cut), len(text))))

    cuts = [token.content for token in raw if token.content in wanted and not token.content[0].isspace()]
    return [cut for cut in cuts if not any(may_span_the_start(other, cut) for other in raw)]


class SegmentCache:
    """Threads may share it. Each `cache_salt` has entries of its own, so that timing reveals nothing to another."""

    def __init__(self, cuts: Collection[str], encode: EncodeEach, max_bytes: int = CACHE_BYTES) -> None:
        self._cut, self._encode = re.compile("|".join(map(re.escape, cuts)) or "(?!)"), encode
        self._entries = LRUCache[bytes, "array[int]"](max_bytes, lambda tokens: _ENTRY_BYTES + 4 * len(tokens))
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None, most_tokens: float = math.inf) -> list[int]:
        starts = [match.start() for match in islice(self._cut.finditer(text), _MOST_SEGMENTS)]
        segments = [text[start:end] for start, end in pairwise([0, *starts, len(text)]) if start < end]
        root = sha256((salt or "").encode(errors="surrogatepass")).digest()
        keys = [sha256(root + segment.encode()).digest() for segment in segments]
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
        new = {key: segment for key, segment in zip(keys, segments, strict=True) if key not in found}
        encoded, count = iter(self._encode(list(new.values()), most_tokens)), 0
        for key in keys:
            if key not in found:
                found[key] = array("I", next(encoded))
                with self._lock, suppress(ValueError):  # it is larger than the whole cache
                    self._entries[key] = found[key]
            if (count := count + len(found[key])) > most_tokens:
                raise TooManyTokens(count)
        return array("I", b"".join([found[key] for key in keys])).tolist()
