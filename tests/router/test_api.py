"""One real cluster, through the official client and through plain HTTP."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from disagg import LLM, SamplingParams
from tests.support.checkpoints import EOS, byte_tokenizer, random_prompt
from tests.support.cluster import serve, wait_for

KEY = "a key"
TOKENIZER = byte_tokenizer()
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]
LETTERS = {"logit_bias": {str(token): 50 for token in TOKENIZER.encode("abcdef")}, "seed": 1, "max_tokens": 30}
FLAGS = ("--served-model-name", "tiny", "--remote-prefill", "always", "--max-num-batched-tokens", 512)


@pytest.fixture(scope="module")
def cluster(checkpoints):
    with serve(checkpoints("llama"), *FLAGS, "--num-kv-blocks", 64, env={"DISAGG_API_KEY": KEY}) as cluster:
        cluster.http.headers["Authorization"] = f"Bearer {KEY}"
        yield cluster
        cluster.assert_at_rest()


@pytest.fixture(scope="module")
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def cold(checkpoints):
    llm = LLM(
        checkpoints("llama"),
        dtype="float32",
        num_kv_blocks=64,
        max_num_batched_tokens=1024,
        enable_prefix_caching=False,
    )

    def generate(prompt, **params):
        params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | params)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids

    return generate


def test_probes_models_and_the_key(cluster, client):
    assert [httpx.get(cluster.url + path).status_code for path in ("/health", "/ready", "/metrics")] == [200] * 3
    assert [httpx.get(cluster.url + path).status_code for path in ("/v1/models", "/cluster")] == [401] * 2
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()
    for worker in cluster.workers():
        for path in ("/health", "/ready"):
            assert httpx.get(worker["metrics_url"].replace("/metrics", path)).status_code == 200
        metrics = cluster.metrics(worker["role"])
        assert sum(metrics[f"disagg_kv_blocks{{{state}}}"] for state in ("free", "cached", "active", "leased")) == 64
        assert metrics["disagg_kv_capacity_tokens"] == 1024


def test_a_completion_streamed_is_the_plain_one(client):
    request = {"model": "tiny", "prompt": "héllo", "seed": 3, "max_tokens": 60, "logprobs": 2}
    plain = client.completions.create(**request, extra_body={"return_token_ids": True, "ignore_eos": True})
    choice = plain.choices[0]
    *chunks, last = client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
    )
    assert choice.text == TOKENIZER.decode(choice.token_ids, skip_special_tokens=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 59 + ["length"]
    streamed = [chunk.choices[0].logprobs.token_logprobs[0] for chunk in chunks]
    assert streamed == pytest.approx(choice.logprobs.token_logprobs, abs=1e-4)
    assert (last.choices, last.usage) == ([], plain.usage)
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens, plain.usage.total_tokens) == (6, 60, 66)


def test_a_chat_streamed_is_the_plain_one(client):
    request = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "top_logprobs": 3, **LETTERS}
    plain = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    choice = plain.choices[0]
    assert plain.prompt_token_ids == TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == choice.message.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_stop_strings_span_tokens_and_free_the_worker(cluster, client):
    request = {"model": "tiny", "prompt": "x", **LETTERS}
    text = client.completions.create(**request).choices[0].text
    stop, request = text[11:15], request | {"max_tokens": 1000}
    stopped = client.completions.create(**request, stop=["never", stop])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert stopped.usage.completion_tokens == text.index(stop) + 4
    chunks = client.completions.create(**request, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == stopped.choices[0].text
    cluster.assert_at_rest()


def test_a_first_token_that_ends_the_reply(cluster):
    assert len(cluster.tokens("x", max_tokens=1)) == 1
    assert cluster.tokens("x", ignore_eos=False, logit_bias={EOS: 100}) == [EOS]
    assert cluster.tokens("x", ignore_eos=False, logit_bias={EOS: 100}, min_tokens=2).index(EOS) == 2


def test_only_what_the_decode_worker_lacks_is_sent(cluster, cold):
    prompt, block_bytes = random_prompt(570), 2 * 2 * 2 * 16 * 16 * 4
    for salt, blocks, cached in [(None, 36, 0), (None, 1, 560), ("tenant", 36, 0)]:
        before = cluster.metrics("decode")
        reply = cluster.post(prompt, cache_salt=salt).json()
        grown = {name: value - before.get(name, 0) for name, value in cluster.metrics("decode").items()}
        assert reply["choices"][0]["token_ids"] == cold(prompt)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert sum(size for name, size in grown.items() if "received_bytes_total" in name) == blocks * block_bytes
        sources = [grown[f"disagg_prompt_tokens_total{{{source}}}"] for source in ("computed", "cached", "transferred")]
        assert sources == [0, cached, 570 - cached]


def test_more_work_than_the_pools_hold_is_all_answered_right(cluster, cold):
    base = random_prompt(600, seed=5)
    prompts = [base[:shared] + random_prompt(own) for shared in (0, 16, 100, 512, 600) for own in (0, 1, 16, 70)][1:]
    params = {"temperature": 0.8, "seed": 9, "max_tokens": 150, "frequency_penalty": 0.5}
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(lambda prompt: cluster.tokens(prompt, **params), prompts))
    assert replies == [cold(prompt, **params) for prompt in prompts]
    assert cluster.metrics("decode")["disagg_preemptions_total"] > 0
    assert len(cluster.tokens(random_prompt(1023), max_tokens=1)) == 1
    cluster.assert_at_rest()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_everything(cluster, stream):
    before = cluster.metrics()["disagg_requests_total{cancelled}"]
    body = json.dumps({"prompt": "x", "max_tokens": 1000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(cluster.url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: cluster.metrics("decode")["disagg_requests_running"], pause=0)
    wait_for(lambda: cluster.metrics()["disagg_requests_total{cancelled}"] == before + 1)
    cluster.assert_at_rest()


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", b"{not json", 400, "not valid JSON"),
        ("completions", b"", 400, "not valid JSON"),
        ("completions", b'{"prompt": "\xff"}', 400, "not valid JSON"),
        ("completions", rb'{"prompt": "\ud800"}', 400, "not valid JSON"),
        ("completions", b"[" * 100000, 400, "not valid JSON"),
        ("completions", b"[]", 400, "JSON object"),
        ("completions", b" " * (33 * 2**20), 413, "larger than"),
        ("completions", {}, 400, "prompt: Field required"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": 5}, 400, "prompt: give a string"),
        ("completions", {"prompt": [1, 320]}, 400, "holds 320"),
        ("completions", {"prompt": ["a", "b"]}, 400, "several prompts"),
        ("completions", {"prompt": "x" * 1024}, 400, "maximum context length is 1024"),
        ("completions", {"prompt": "x" * 1000, "max_tokens": 25}, 400, "at most 24"),
        ("completions", {"prompt": "x", "max_tokens": "9"}, 400, "max_tokens"),
        ("completions", {"prompt": "x", "seed": 2**70}, 400, "seed"),
        ("completions", {"prompt": "x", "top_p": 2}, 400, "top_p"),
        ("completions", {"prompt": "x", "stop": 4}, 400, "stop"),
        ("completions", {"prompt": "x", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "x", "n": 2}, 400, "n is not supported"),
        ("completions", {"prompt": "x", "model": "other"}, 404, "'other' does not exist"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "messages.0: content is required"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only parts"),
        ("chat/completions", {"messages": MESSAGES, "tools": [{}]}, 400, "tools is not supported"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_one_clear_error(cluster, path, body, status, message):
    response = cluster.http.post(f"/v1/{path}", content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]


def test_each_request_counts_once_and_null_means_unset(cluster):
    before = cluster.metrics()
    assert len(cluster.tokens("x", max_tokens=None, stop=None, n=None, stream=None, user="someone")) == 16
    cluster.post("")
    grown = {name: value - before.get(name, 0) for name, value in cluster.metrics().items()}
    outcomes = [grown[f"disagg_requests_total{{{name}}}"] for name in ("finished", "rejected", "cancelled", "failed")]
    assert outcomes == [1, 1, 0, 0]
    assert grown["disagg_time_to_first_token_seconds_count"] == grown["disagg_placements_total{remote}{always}"] == 1
    assert grown["disagg_inter_token_seconds_count"] == 15
