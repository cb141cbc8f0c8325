"""Made-up prompts of a given length, which share their prefixes as a trace's do."""

import random
from hashlib import shake_128
from itertools import cycle, islice

from disagg.bench.load.conversations import Agent
from disagg.bench.load.segments import Path, cut
from disagg.bench.load.workload import PREFIX_BLOCK, Arrival

# After a space, each is one token in the common tokenizers.
_WORDS = [
    f" {word}"
    for word in """
    time year people way day man thing life child world school state family group country problem hand part place case
    week company system program question work number night point home water room mother area money story fact month lot
    right study book eye job word business issue side kind head house service friend father power hour game line end
    """.split()  # noqa: SIM905
]
_IDS = range(32, 127)  # in any vocabulary, and seldom special
_ID_OF_BYTE, _WORD_OF_BYTE = bytes(islice(cycle(_IDS), 256)), list(islice(cycle(_WORDS), 256))


def make_prompt(arrival: Arrival, index: int, salt: str, as_ids: bool) -> str | list[int]:
    """Make a request's prompt. Prompts with different salts share no prefix, so one run cannot hit another's cache."""
    draws: list[int] = []
    for block, start in enumerate(range(0, arrival.prompt_tokens, PREFIX_BLOCK)):
        name = arrival.prefix_ids[block] if block < len(arrival.prefix_ids) else f"{index}/{block}"
        draws += random.Random(f"{salt}/{name}").randbytes(PREFIX_BLOCK)[: arrival.prompt_tokens - start]
    return _spell(bytes(draws), as_ids)


def make_turn_prompt(path: Path, salt: str, as_ids: bool) -> str | list[int]:
    return _spell(_draw(path, salt), as_ids)


def make_messages(agent: Agent, salt: str) -> list[dict[str, str]]:
    """A turn as a chat. The shared prefix is its system prompt, and each earlier turn that it keeps ends a message."""
    path, draws = agent.turn.path, _draw(agent.path, salt)
    start = path[0][1] if path[0][0] < 0 and len(path) > 1 else 0
    messages = [{"role": "system", "content": _words(draws[:start])}] if start else []
    kept = [turn for turn in agent.turns[: agent.index + 1] if cut(path, turn.prompt_tokens) == turn.path]
    for end in sorted({turn.prompt_tokens for turn in kept if turn.prompt_tokens > start}):
        messages += [{"role": "user", "content": _words(draws[start:end])}, {"role": "assistant", "content": "Yes."}]
        start = end
    return messages[:-1]


def _draw(path: Path, salt: str) -> bytes:
    """A byte for each token. A longer stretch of a segment begins with the bytes of a shorter one."""
    spans = zip(path, ((0, 0), *path), strict=False)
    return b"".join(shake_128(f"{salt}/{segment}".encode()).digest(end - start) for (segment, end), (_, start) in spans)


def _spell(draws: bytes, as_ids: bool) -> str | list[int]:
    return list(draws.translate(_ID_OF_BYTE)) if as_ids else _words(draws)


def _words(draws: bytes) -> str:
    return "".join(map(_WORD_OF_BYTE.__getitem__, draws))
