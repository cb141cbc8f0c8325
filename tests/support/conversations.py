"""Made-up conversations, in the format of kv-cache-tester's traces."""

import json
import random
from itertools import count


def conversation(seed, turns=6, first=600, growth=200, shared=256, think_s=1.0, output=8, block=64):
    """Each turn adds to the last. One in ten replaces the last one's final block."""
    rng, ids, numbers, requests, tokens = random.Random(seed), [], count(1), [], first
    for turn in range(turns):
        if ids and rng.random() < 0.1:
            ids.pop()
        ids += [next(numbers) for _ in range(tokens // block - len(ids))]
        reply, think = rng.randint(output // 2, 2 * output), rng.expovariate(1 / think_s) if turn else 0.0
        requests.append({"type": "n", "in": tokens, "out": reply, "hash_ids": list(ids), "think_time": think})
        tokens += rng.randint(growth // 2, 2 * growth)
    return {"block_size": block, "tool_tokens": shared - 10, "system_tokens": 10, "requests": requests}


def save_conversations(folder, number, **shape):
    folder.mkdir()
    for seed in range(number):
        (folder / f"trace_{seed:04}.json").write_text(json.dumps(conversation(seed, **shape)))
    return folder
