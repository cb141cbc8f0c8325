"""Made-up prompts of a given length, which share their prefixes as a trace's do."""

import random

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


def make_prompt(arrival: Arrival, index: int, salt: str, as_ids: bool) -> str | list[int]:
    """Make a request's prompt. Prompts with different salts share no prefix, so one run cannot hit another's cache."""
    draws: list[int] = []
    for block, start in enumerate(range(0, arrival.prompt_tokens, PREFIX_BLOCK)):
        name = arrival.prefix_ids[block] if block < len(arrival.prefix_ids) else f"{index}/{block}"
        draws += random.Random(f"{salt}/{name}").randbytes(PREFIX_BLOCK)[: arrival.prompt_tokens - start]
    if as_ids:
        return [_IDS[draw % len(_IDS)] for draw in draws]
    return "".join([_WORDS[draw % len(_WORDS)] for draw in draws])
