"""Reading text that arrives a little at a time, with generators that yield when they need more.

No method decides anything until the text can no longer change its answer, so how it was cut makes no difference.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_IN_STRING, _OUTSIDE, _AFTER_SCALAR = re.compile(r'["\\]'), re.compile(r'["{}\[\]<`]'), re.compile(r"[\s,}\]<`]")


def possible_start(text: str, marker: str) -> int:
    """The position from which the end of the text could be the start of the marker, or else the text's length."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class Reader:
    def __init__(self) -> None:
        self._text, self._ended = "", False
        self._since_mark: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._ended = self._text + text, last

    def mark(self) -> None:
        self._since_mark.clear()

    def rewind(self) -> None:
        self._text = "".join(self._since_mark) + self._text
        self.mark()

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end of the text."""
        while not (self._text or self._ended):
            yield
        return self._text[:1]

    def space(self) -> Reading[str]:
        skipped = ""
        while (yield from self.peek()).isspace():
            skipped += self._take(len(self._text) - len(self._text.lstrip()))
        return skipped

    def accept(self, literal: str) -> Reading[bool]:
        while len(self._text) < len(literal) and literal.startswith(self._text) and not self._ended:
            yield
        return self._text.startswith(literal) and bool(self._take(len(literal)))

    def word(self, literal: str) -> Reading[bool]:
        yield from self.space()
        return (yield from self.accept(literal))

    def until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Reading[bool]:
        """Pass text to `sink` up to the first marker, and return whether there was one.

        The marker is left unread, and with `trim` so is the white space before it.
        """
        while True:
            text = self._text
            found = min([start for marker in markers if (start := text.find(marker)) >= 0], default=len(text))
            end = min([found, *(possible_start(text, marker) for marker in markers if not self._ended)])
            reached = end == found < len(text)
            sink(self._take(len(text[:end].rstrip()) if trim and (reached or not self._ended) else end))
            if reached or self._ended:
                return reached
            yield

    def json_value(self, sink: Sink) -> Reading[None]:
        """Pass one JSON value to `sink`, unchecked. A value that is not closed ends where a tag or a fence begins."""
        first = yield from self.peek()
        pattern, depth = _OUTSIDE if first in ("{", "[", '"') else _AFTER_SCALAR, 0
        while (yield from self.peek()):
            found = pattern.search(self._text)
            sink(self._take(found.start() if found else len(self._text)))
            if found is None:
                continue
            if pattern is _AFTER_SCALAR or found[0] in "<`":
                return
            sink(self._take(1))
            if found[0] == "\\":
                yield from self.peek()
                sink(self._take(1))
            elif found[0] == '"':
                pattern = _IN_STRING if pattern is _OUTSIDE else _OUTSIDE
            else:
                depth += 1 if found[0] in "{[" else -1
            if not depth and pattern is _OUTSIDE:
                return

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self._since_mark.append(taken)
        return taken
