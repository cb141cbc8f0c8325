"""Made-up prompts of a given length, which share their beginnings as a trace's do."""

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
    """Prompts of another `salt` share nothing with these, so one run finds nothing of another's in a cache."""
    picks: list[int] = []
    for block, start in enumerate(range(0, arrival.prompt_tokens, PREFIX_BLOCK)):
        name = arrival.prefix_ids[block] if block < len(arrival.prefix_ids) else f"{index}/{block}"
        picks += random.Random(f"{salt}/{name}").randbytes(PREFIX_BLOCK)[: arrival.prompt_tokens - start]
    if as_ids:
        return [_IDS[pick % len(_IDS)] for pick in picks]
    return "".join([_WORDS[pick % len(_WORDS)] for pick in picks])
