"""A reply's text, split as it comes into reasoning, content and tool calls."""

import secrets
from collections.abc import Callable
from typing import Literal

from disagg.text.calls import Calls, Part, Toolset
from disagg.text.quoting import Quoting
from disagg.text.reader import Reader, Reading
from disagg.text.thoughts import THINK, Thinking, ThoughtTags


class Parser:
    """Splits one choice's text into parts as it arrives."""

    def __init__(self, thinking: Thinking, tools: Toolset | None, tags: ThoughtTags = THINK) -> None:
        self._reader, self._parts, self._tools = Reader(), list[Part](), tools
        self._passage: _Passage | None = None
        self._calls, self._earlier_ids = 0, set(tools.earlier_ids if tools else ())
        self._next_index = len(tools.earlier_ids) if tools else 0
        self._is_thinking = self.was_thinking = False  # the latter is about the text that was last pushed
        self._reading = self._read(thinking, tags)

    @property
    def is_in_call(self) -> bool:
        """Whether the text so far ends inside the arguments of a call."""
        return self._passage is not None and self._passage.is_in_call and not self.surplus_calls

    @property
    def surplus_calls(self) -> int:
        """How many calls were left out because the request allows only one."""
        return max(self._calls - 1, 0) if self._tools and not self._tools.parallel else 0

    def push(self, text: str, last: bool, is_cut: bool = False) -> list[Part]:
        """Return the parts that are now certain. With `is_cut`, a limit or a stop string has ended the reply."""
        self.was_thinking = self._is_thinking
        self._reader.feed(text, last, is_cut)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def new_call_id(self, name: str) -> str:
        """An id for the next call, in the form that the template demands, and unlike any in the conversation."""
        assert self._tools is not None
        while True:
            call_id = self._tools.format.call_id(name, self._next_index, f"call_{secrets.token_hex(12)}")
            self._next_index += 1
            if call_id not in self._earlier_ids:
                return call_id

    def _emit(self, part: Part) -> None:
        self._calls += part.kind == "name"
        if part.text and not (self.surplus_calls and part.kind in ("name", "arguments")):
            self._parts.append(part)

    def _read(self, thinking: Thinking, tags: ThoughtTags) -> Reading[None]:
        reader = self._reader
        self._is_thinking = self.was_thinking = thinking == "has_begun"
        if thinking != "never" and ((yield from reader.attempt(reader.word(tags.start))) or thinking == "has_begun"):
            self._is_thinking = self.was_thinking = True
            yield from reader.space()
            self._passage = thought = _Passage("reasoning", self._tools, tags, self._emit)
            is_closed = yield from reader.until((tags.end,), thought.push)
            # To a thought that is closed, its end is not the end of the reply, so no call is recovered from it.
            thought.finish(is_cut=is_closed or reader.is_cut, trim=is_closed)
            if not is_closed:
                return
            yield from reader.accept(tags.end)
            self._is_thinking = False
            yield from reader.space()
        if self._tools is None:
            yield from reader.until((), lambda text: self._emit(Part("content", text)))
        else:
            self._passage = answer = _Passage("content", self._tools, tags, self._emit)
            yield from reader.until((), answer.push)
            answer.finish(reader.is_cut, trim=False)


class _Passage:
    """Finds the calls in a thought or in an answer.

    A call that keeps to its format is passed on as it comes. Any other is in doubt, as is every call in a thought. It
    is held back, and counts only if it is complete, names an offered tool and ends the reply. Otherwise it is text.
    """

    def __init__(
        self,
        kind: Literal["reasoning", "content"],
        tools: Toolset | None,
        tags: ThoughtTags,
        emit: Callable[[Part], None],
    ) -> None:
        self._kind, self._emit = kind, emit
        self._reader, self._quoting = Reader(), Quoting()
        self._spaces: list[str] = []  # held back, because white space before a call is not content
        self._has_text = False
        self._calls: Calls | None = None
        self._reading = self._read(tools, tags) if tools else self._reader.until((), self._say)

    @property
    def is_in_call(self) -> bool:
        return self._calls is not None and self._calls.is_open

    def push(self, text: str) -> None:
        self._reader.feed(text, last=False)
        next(self._reading, None)

    def finish(self, is_cut: bool, trim: bool) -> None:
        self._reader.feed("", last=True, is_cut=is_cut)
        next(self._reading, None)
        if not trim:
            self._emit(Part(self._kind, "".join(self._spaces)))

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._emit(Part(self._kind, "".join(self._spaces) + words))
            self._spaces, self._has_text = [], True
        self._spaces.append(text[len(words) :])

    def _read(self, tools: Toolset, tags: ThoughtTags) -> Reading[bool]:
        reader, quoting, trigger = self._reader, self._quoting, tools.format.trigger
        starts = tuple(filter(None, (trigger, *tools.format.sloppy_starts)))

        def say(text: str) -> None:
            quoting.feed(text)
            self._say(text)

        is_musing = False  # within a thought that was not split out, such as one in the middle of an answer
        while (yield from reader.until((*starts, *tags), say)):
            quoting.end_run()
            if tag := (yield from reader.accept(*tags)):
                is_musing = tag == tags.start and not quoting.is_possible
                say(tag)
                continue
            is_regular = bool((yield from reader.sees(trigger))) if trigger else not self._has_text
            is_quoted = quoting.is_certain if is_regular else quoting.is_possible
            is_sloppy = not is_regular or self._kind == "reasoning"
            self._calls = Calls(tools, self._emit, is_sloppy, in_doubt=quoting.is_possible or is_musing)
            if not is_quoted and reader.may_look_far and (yield from reader.attempt(self._read_calls(tools, starts))):
                self._spaces = []
            else:
                self._calls = None
                say(reader.take(1))
        return False

    def _read_calls(self, tools: Toolset, starts: tuple[str, ...]) -> Reading[bool]:
        reader, calls = self._reader, self._calls
        assert calls is not None
        while (yield from tools.format.read(reader, calls)):
            yield from reader.space()
            if not calls.in_doubt:
                return True
            if not (yield from reader.peek()):
                return not reader.is_cut and calls.release()
            if calls.is_open or not (yield from reader.sees(*starts)):
                break
        return False
