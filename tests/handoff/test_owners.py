"""One scheduler under both ends of the hand-off: it leases blocks to other workers while it decodes."""

import random
from collections import defaultdict
from unittest.mock import Mock

import pytest

from disagg.decode.attempts import Attempts
from disagg.prefill.leases import Leases
from disagg.protocol.messages import Accepted, Confirm, Confirmed, Prefill, Start, Tokens
from disagg.protocol.sampling import SamplingParams
from tests.support.workers import CARD
from tests.support.world import MODELS, FakeEngine, expected_output


@pytest.mark.parametrize("model", MODELS)
def test_only_decodes_are_preempted_and_each_owner_gets_its_own_tokens(model):
    rng, engine, sent, jobs = random.Random(0), FakeEngine(14, MODELS[model]), [], {}
    scheduler, preempted, preempt = engine.scheduler, [], engine.scheduler._preempt
    scheduler._preempt = lambda sequence: (preempted.append(sequence), preempt(sequence))
    attempts = Attempts(scheduler, 56, Mock(to_router=lambda _, message: sent.append(message)))
    leases = Leases(scheduler, 56, Mock(), lambda _, message: sent.append(message))

    def run(events):
        for _ in range(events):
            engine.launch(leases.on_launch)
            engine.compute_layer(attempts, leases)

    for index in range(150):
        prompt = rng.choices(range(3), k=rng.randint(1, 30 if index % 2 else 8))
        job = jobs[name := str(index)] = CARD.job(prompt, SamplingParams(max_tokens=26))
        if index % 2:
            leases.on_message(b"peer", Prefill(name, job, 0), 0.0)
            leases.on_message(b"peer", Confirm(name), 0.0)
        else:
            attempts.on_message(b"router", Start(name, job, None), 0.0)
        run(rng.randrange(30))
    run(2000)

    replies = defaultdict(list)
    for token in [token for message in sent if isinstance(message, Tokens) for token in message.tokens]:
        replies[token.attempt].append(token.sample.token)
    accepted = [message.attempt for message in sent if isinstance(message, Accepted)]
    assert len(accepted) > 10 and replies == {name: expected_output(jobs[name], engine.layout) for name in accepted}
    firsts = {message.attempt: message.sample.token for message in sent if isinstance(message, Confirmed)}
    assert firsts == {name: expected_output(jobs[name], engine.layout)[0] for name in list(jobs)[1::2]}
    assert all(sequence.owner is attempts for sequence in preempted) and (preempted or model == "windowed")
    assert scheduler.idle and not any(pool.num_held for pool in scheduler.cache.pools)
