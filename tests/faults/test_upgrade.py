"""Old and new side by side: real workers with two sets of weights, and the messages of two releases."""

import json
import signal
import sys
from contextlib import ExitStack
from itertools import islice

import msgspec
import pytest
from msgspec.inspect import StructType, Type, type_info

from disagg.protocol.identity import PROTOCOL_VERSION
from disagg.protocol.messages import Message, Release, decode
from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, wait_for
from tests.support.fleet import Fleet, Switch, Undisturbed

PROMPT = random_prompt(70)
SEEDS = {"prefill0": 0, "decode0": 0, "decode1": 0, "prefill2": 1, "decode2": 1}  # of each worker's weights

# What a peer of protocol 1 always sends, and must always be sent. A change to a line needs a new version.
REQUIRED = {
    "Introduce": "",
    "Introduction": "info",
    "WorkerInfo": (
        "id role pid control_port identity card max_num_batched_tokens max_num_seqs capacity_tokens step_time"
    ),
    "Identity": "model weights layouts",
    "KVLayout": "kind layers heads width dtype block_size",
    "ModelCard": "source revision vocab_size max_model_len eos_token_ids sampling_defaults",
    "StepTime": "base_s early_token_s token_s context_s pair_s knee_tokens",
    "Draining": "",
    "Subscribe": "",
    "BlockEvents": "number added removed",
    "Start": "attempt job prefill",
    "Job": "prompt params",
    "SamplingParams": "",
    "Peer": "id host control_port",
    "Accepted": "attempt",
    "Refused": "attempt",
    "Tokens": "tokens",
    "Token": "attempt position sample finish_reason",
    "Sample": "token",
    "Logprobs": "chosen top",
    "Origin": "prefill_worker cached_tokens",
    "Release": "attempt",
    "Heartbeat": "attempts",
    "Missing": "attempts",
    "Hello": "identity",
    "Welcome": "worker identity exports",
    "Export": "layout addresses probe_row probe_digest",
    "Prefill": "attempt job first_block",
    "Offer": "attempt blocks complete layers",
    "Confirm": "attempt",
    "Confirmed": "attempt sample cached_tokens held_s",
}


@pytest.fixture
def fleet(checkpoints, tmp_path):
    """A router is told of every address, and finds a worker there once the test has joined it."""
    with ExitStack() as stack:
        fleets = [Fleet(stack, checkpoints("llama", seed), tmp_path, SMALL) for seed in (0, 1)]
        fleet = fleets[0]
        for name, seed in SEEDS.items():
            fleets[seed].start(name)
            fleet.workers[name], fleet.switches[name] = fleets[seed].workers[name], Switch()
            stack.callback(fleet.switches[name].close)
        for worker in fleet.workers.values():
            worker.wait_until_ready()
        yield fleet


@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
def test_new_weights_serve_beside_the_old_and_neither_kv_nor_a_stream_crosses_over(fleet, checkpoints):
    def join(*names):
        for name in names:
            fleet.join(name)
        wanted = {fleet.workers[name].info.id for name in names}
        wait_for(lambda: wanted <= {each["id"] for each in router.http.get("/cluster").json()["workers"]})

    def assert_served(weights, prefill, decode):
        for _ in range(4):
            prompt = random_prompt(40, next(seeds))
            response = router.post(prompt, max_tokens=8).raise_for_status()
            ids = [response.headers.get(f"x-disagg-{role}") for role in ("prefill", "decode")]
            assert [each and fleet.named(each) for each in ids] == [prefill, decode]
            assert response.json()["choices"][0]["token_ids"] == weights(prompt, max_tokens=8)

    old, new, seeds = *(Undisturbed(checkpoints("llama", seed)) for seed in (0, 1)), iter(range(100))
    assert old(PROMPT, max_tokens=8) != new(PROMPT, max_tokens=8)
    router = fleet.router("--remote-prefill", "always", "--no-worker-timeout", 2)
    join("decode0", "prefill2")
    wait_for(lambda: router.http.get("/ready").is_success, 60)
    assert_served(old, None, "decode0")
    join("prefill0")
    assert_served(old, "prefill0", "decode0")

    for name in ("decode0", "decode1"):  # which also makes the new worker the better place to resume
        fleet.order(name, "sluggish")
    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
    with router.http.stream("POST", "/v1/completions", json=body | {"max_tokens": 900}) as endless:
        join("decode1")
        with router.stream(PROMPT, max_tokens=24) as (response, tokens):
            head = list(islice(tokens, 2))
            join("decode2")
            first = fleet.named(response.headers["x-disagg-decode"])
            fleet.signal(first, signal.SIGKILL)
            assert head + list(tokens) == old(PROMPT, max_tokens=24)
        assert router.metrics()["disagg_resumes_total{worker_lost}"] >= 1

        (last,) = {"decode0", "decode1"} - {first}
        fleet.signal(last, signal.SIGKILL)
        *chunks, error = (json.loads(line[6:]) for line in endless.iter_lines() if line.startswith("data: {"))
    cut_short = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert "no decode worker" in error["error"]["message"] and cut_short == old(PROMPT, max_tokens=len(cut_short))
    assert not any(count for name, count in fleet.workers["decode2"].metrics().items() if "prompt_tokens_total" in name)

    assert_served(new, "prefill2", "decode2")
    fleet.signal("prefill2", signal.SIGKILL)
    wait_for(lambda: not router.workers("prefill"))
    assert "other weights" in router.http.get("/cluster").json()["workers"][0]["problem"]
    assert_served(new, None, "decode2")
    assert not any(count for name, count in router.metrics("decode").items() if "handoff_failures_total" in name)


def structs_in(info):
    """Those that a type holds, at any depth."""
    if isinstance(info, StructType):
        yield info
        parts = [field.type for field in info.fields]
    else:
        parts = msgspec.structs.astuple(info) if isinstance(info, Type) else info if isinstance(info, tuple) else ()
    for part in parts:
        yield from structs_in(part)


def test_within_a_protocol_version_messages_only_gain_optional_fields():
    required = {
        struct.cls.__name__: " ".join(field.encode_name for field in struct.fields if field.required)
        for struct in structs_in(type_info(Message))
    }
    assert PROTOCOL_VERSION == 1 and {name: required.get(name) for name in REQUIRED} == REQUIRED
    newer = {"type": "Release", "attempt": "a/1", "a_later_field": 1}
    assert decode(msgspec.msgpack.encode(newer)) == Release("a/1")
