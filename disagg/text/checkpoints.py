"""Where later prompts are likely to part from this one. A model with recurrent states or windows resumes only there."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from disagg.config.errors import InvalidRequest
from disagg.text.calls import Json

_PROBE: Json = {"role": "user", "content": "\u2063"}  # no real message begins with this invisible character


def find_checkpoints(
    tokens: list[int], messages: list[Json], encode: Callable[[list[Json], bool, bool], list[int]], opens_reply: bool
) -> tuple[int, ...]:
    """The lengths of the system prompt with the tools, and of all the messages without the opening of the reply.

    `encode` gives the tokens of other messages, with or without that opening, and with or without the tools. The
    conversation itself is not rendered again, as it may be long.
    """
    ends = {len(tokens) - 1}
    with suppress(InvalidRequest):  # the template may refuse the probe
        if opens_reply:
            closed, opened = encode([_PROBE], False, False), encode([_PROBE], True, False)
            ends = {len(tokens) - max(len(opened) - _common_length(closed, opened), 1)}
        # Once there has been a reply, the system prompt has been computed and saved already.
        if not any(message["role"] == "assistant" for message in messages):
            system = takewhile(lambda message: message["role"] in ("system", "developer"), messages)
            ends.add(min(_common_length(tokens, encode([*system, _PROBE], opens_reply, True)), *ends))
    return tuple(sorted(end for end in ends if end > 0))


def _common_length(one: list[int], other: list[int]) -> int:
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda end: one[:end] != other[:end])
