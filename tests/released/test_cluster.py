"""The release's HTTP interfaces and control messages."""

import json

import msgspec
import pytest

from tests.released import live
from tests.released.facts import FIXTURES, assert_kept, leaves
from tests.released.models import PROMPT
from tests.released.private import decode, encode
from tests.support.checkpoints import assert_greedy_matches

MESSAGES = {name: bytes.fromhex(text) for name, text in json.loads((FIXTURES / "messages.json").read_text()).items()}


@pytest.fixture(scope="module")
def cluster(fixed_checkpoints):
    with live.cluster_of(fixed_checkpoints("llama")) as cluster:
        yield cluster


def test_metrics_keep_their_names_types_and_labels(cluster):
    assert_kept("metrics", live.metrics(cluster))


def test_routes_keep_their_statuses_headers_and_fields(cluster):
    assert_kept("routes", live.routes(cluster))


def test_replies_keep_their_headers_and_fields(cluster):
    assert_kept("replies", live.replies(cluster))


def test_released_request_fields_are_still_accepted_and_read(cluster):
    assert_kept("request_fields", live.request_fields(cluster))


@pytest.mark.parametrize("name", MESSAGES)
def test_a_released_message_is_decoded_and_encoded_again_with_the_same_names_and_values(name):
    released, today = MESSAGES[name], encode(decode(MESSAGES[name]))
    lost = set(leaves(name, msgspec.msgpack.decode(released))) - set(leaves(name, msgspec.msgpack.decode(today)))
    assert not lost


def test_workers_serve_a_released_routers_start_with_a_handoff(cluster, fixed_checkpoints):
    tokens = live.tokens_for(cluster, MESSAGES["greedy Start"])
    attempts, positions, samples, finish_reasons, origins, *_ = zip(*tokens, strict=True)
    assert (set(attempts), positions, finish_reasons) == ({"a"}, tuple(range(6)), (*[None] * 5, "length"))
    assert (origins[0]["prefill_worker"], origins[0]["cached_tokens"]) == (cluster.workers("prefill")[0]["id"], 0)
    ids, logprobs = [sample[0] for sample in samples], [sample[1][0] for sample in samples]
    assert_greedy_matches(fixed_checkpoints("llama"), PROMPT, ids, logprobs)
