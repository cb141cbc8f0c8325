"""A sequence whose mask is late at any point gives the reply that it would have given, on every kind of engine."""

import asyncio
import threading
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from disagg.config.settings import EngineSettings
from disagg.decode.attempts import Attempts
from disagg.engine.startup.build import load_model
from disagg.protocol.messages import Start, Tokens
from disagg.protocol.sampling import Grammar, SamplingParams
from disagg.text.constraint import Compiler, Constraint
from disagg.text.grammar import compose, from_regex
from disagg.text.tokenizer import Tokenizer
from disagg.worker.grammars import GrammarWork
from tests.support.checkpoints import EOS, VOCAB, random_prompt

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


async def replies(loaded, tokenizer, jobs, stuck=None):
    """Each job's tokens. `stuck` is let go only when the last job, which is a bystander, has ended."""
    sent, grammars = [], GrammarWork(Compiler(tokenizer, VOCAB, [EOS]), lambda: None)
    loaded.cache.reset()
    scheduler = loaded.scheduler(on_admit=grammars.on_admit)
    attempts = Attempts(scheduler, 256, Mock(to_router=lambda _, message: sent.append(message)))
    for index, job in enumerate(jobs):
        attempts.on_message(b"router", Start(str(index), job, None), 0.0)
    while not all(sequence.constraint for sequence in scheduler.admitted):
        await asyncio.sleep(0.001)
    while not scheduler.idle:
        result = loaded.executor.execute(scheduler.schedule())
        outputs = scheduler.complete(result) if result else []
        grammars.on_step(outputs)
        attempts.on_step((), outputs, 0.0)
        if stuck and str(len(jobs) - 1) not in attempts.table.entries:
            stuck.set()
        await asyncio.sleep(0.001)
    assert not any(pool.num_held for pool in loaded.cache.pools)
    tokens = [token for message in sent if isinstance(message, Tokens) for token in message.tokens]
    return [[(t.position, t.sample.token) for t in tokens if t.attempt == str(index)] for index in range(len(jobs))]


@pytest.mark.parametrize(
    ("family", "settings", "overlap"),
    [("llama", {}, False), ("llama", {}, True), ("llama", NGRAM, True), ("qwen3_5_moe", {}, True)],
    ids=["plain", "overlapped", "drafting", "hybrid"],
)
def test_a_stuck_mask_holds_up_only_its_own_sequence_and_changes_no_reply(
    checkpoints, monkeypatch, family, settings, overlap
):
    sizes = {"num_kv_blocks": 64, "max_model_len": 256, "max_num_seqs": 4}
    loaded = load_model(checkpoints(family), EngineSettings(dtype="float32", **sizes, **settings))
    loaded.executor.overlap, tokenizer = overlap, Tokenizer(checkpoints(family))
    jobs = [
        replace(
            loaded.executor.card.job(random_prompt(40), SamplingParams(seed=1, max_tokens=60, frequency_penalty=0.3)),
            grammar=Grammar(compose(tokenizer, from_regex(pattern), None, "never"), tokenizer.digest),
        )
        for pattern in ("x(ab[c-f]){12}", "y(ab[c-f]){14}")
    ]
    expected, stuck, masks, waits = (
        asyncio.run(replies(loaded, tokenizer, jobs)),
        threading.Event(),
        Constraint.masks,
        [],
    )

    def stick(constraint, output, drafts=()):
        if len(output) >= 10 and tokenizer.decode(output[:1]) == "x":
            waits.append(stuck.wait(60))
        return masks(constraint, output, drafts)

    monkeypatch.setattr(Constraint, "masks", stick)
    assert asyncio.run(replies(loaded, tokenizer, jobs, stuck)) == expected
    assert list(map(len, expected)) == [38, 44] and waits and all(waits)
