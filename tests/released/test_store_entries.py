"""KV that the release's worker wrote to the store, in a real redis-server."""

import msgspec
import pytest

from tests.released import live
from tests.released.facts import FIXTURES
from tests.released.models import PROMPT
from tests.support.checkpoints import assert_greedy_matches
from tests.support.redis import redis_server


@pytest.mark.parametrize("name", live.STORES)
def test_a_prompt_is_served_from_released_store_entries(name, fixed_checkpoints, tmp_path):
    family, *quantised = live.STORES[name]
    model = fixed_checkpoints(family)
    with redis_server(tmp_path) as server:
        server.client.mset(msgspec.msgpack.decode((FIXTURES / f"store-{name}.msgpack").read_bytes()))
        with live.serve_with_store(name, model, server.url) as cluster:
            cached, tokens, logprobs = live.ask(cluster, "released")
            cold_cached, cold_tokens, cold_logprobs = live.ask(cluster, "another salt")
    assert (cached, cold_cached) == (64, 0)
    assert tokens == cold_tokens
    if quantised:  # another CPU may round a few values to the neighbouring fp8 code
        assert logprobs == pytest.approx(cold_logprobs, abs=0.02)
    else:
        assert_greedy_matches(model, PROMPT, tokens, logprobs)
