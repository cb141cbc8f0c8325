"""Reading text that arrives a little at a time, with generators that yield when they need more.

No method decides anything until the text can no longer change its answer, so how it was cut makes no difference.
"""

import io
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
# Text may be read again this many times over, plus this many characters.
_REREADS, _FREE_CHARACTERS = 8, 2**16


def possible_start(text: str, marker: str) -> int:
    """The position from which the end of the text could be the start of the marker, or else the text's length."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


@cache
def _any_of(markers: tuple[str, ...], or_a_start: bool) -> re.Pattern[str]:
    """A pattern for any of the markers, as group 1, and optionally for the start of one at the end of the text."""
    starts = {re.escape(marker[:end]) + r"\Z" for marker in markers for end in range(1, len(marker)) if or_a_start}
    return re.compile("|".join([f"({'|'.join(map(re.escape, markers))})", *starts]))


class Reader:
    def __init__(self) -> None:
        self._all = io.StringIO(newline="")
        self._text, self._offset, self._at = "", 0, 0  # the latest text, where it lies in all of it, and a cursor in it
        self._furthest = self._reread = 0
        self._ended = False
        self.is_cut = False  # the text has ended, and not because its writer was done

    def feed(self, text: str, last: bool, is_cut: bool = False) -> None:
        self._all.write(text)
        self._text, self._offset, self._at = self._text[self._at :] + text, self.position, 0
        self._ended, self.is_cut = last, is_cut

    @property
    def position(self) -> int:
        return self._offset + self._at

    @property
    def may_look_far(self) -> bool:
        """Whether to begin a long read that may be undone. Asking first keeps the work linear in the text."""
        return self._reread <= _REREADS * max(self._furthest, self.position) + _FREE_CHARACTERS

    def rewind(self, position: int) -> None:
        self._furthest, self._reread = max(self._furthest, self.position), self._reread + self.position - position
        if position < self._offset:
            self._all.seek(position)
            self._text, self._offset = self._all.read(), position
        self._at = position - self._offset

    def attempt(self, reading: Reading[T]) -> Reading[T]:
        """Run a reading, and leave its text unread if its result is false."""
        start = self.position
        if not (result := (yield from reading)):
            self.rewind(start)
        return result

    def look_ahead(self, reading: Reading[T]) -> Reading[T]:
        """Run a reading for its result alone, and leave its text unread."""
        start = self.position
        result = yield from reading
        self.rewind(start)
        return result

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, count: int) -> str:
        """Read characters that are known to have arrived."""
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        return taken

    def sees(self, *literals: str) -> Reading[str]:
        """The first of the literals that comes next, or an empty string. It is left unread."""
        for literal in literals:
            while not self._ended and self._has_only_the_start_of(literal):
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """Read the first of the literals that comes next, and return it or else an empty string."""
        return self.take(len((yield from self.sees(*literals))))

    def word(self, *literals: str) -> Reading[str]:
        """Skip white space, and then `accept`."""
        yield from self.space()
        return (yield from self.accept(*literals))

    def skip(self, *closers: str) -> Reading[None]:
        """Skip each of these closing tags that comes in its turn, even if the text ends in the middle of it."""
        for closer in closers:
            if not (yield from self.word(closer)) and self._has_only_the_start_of(closer):
                self.take(len(closer))

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on a run of characters, for a pattern of the form `[...]*`."""
        while (yield from self.peek()) and (run := characters.match(self._text, self._at)) and run[0]:
            sink(self.take(len(run[0])))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        fragments: list[str] = []
        yield from self.stream(characters, fragments.append)
        return "".join(fragments)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[bool]:
        """Pass text to `sink` up to the first marker, which is left unread, and return whether there was one."""
        while True:
            found = _any_of(markers, not self._ended).search(self._text, self._at) if markers else None
            sink(self.take((found.start() if found else len(self._text)) - self._at))
            if (reached := bool(found and found[1])) or self._ended:
                return reached
            yield

    def _has_only_the_start_of(self, literal: str) -> bool:
        return len(self._text) - self._at < len(literal) and literal.startswith(self._text[self._at :])
