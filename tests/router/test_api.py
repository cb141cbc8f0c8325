"""One real cluster, through the official client and through plain HTTP."""

import codecs
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from disagg import LLM, SamplingParams
from tests.support.checkpoints import EOS, byte_tokenizer, random_prompt, reference_logprobs
from tests.support.cluster import serve, wait_for

KEY = "a key"
TOKENIZER = byte_tokenizer()
BYTE_OF = {piece: byte for byte, piece in bytes_to_unicode().items()}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]
LETTERS = {"logit_bias": {str(token): 50 for token in TOKENIZER.encode("abcdef")}, "seed": 1, "max_tokens": 30}
FLAGS = ("--served-model-name", "tiny", "--remote-prefill", "always", "--max-num-batched-tokens", 512)
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def cluster(checkpoints):
    with serve(
        checkpoints("llama"),
        *FLAGS,
        "--num-kv-blocks",
        64,
        env={"DISAGG_API_KEY": KEY, "DISAGG_ALLOWED_ORIGINS": json.dumps([ORIGIN])},
    ) as cluster:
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


def without_a_cut_character(tokens):
    raw = bytes(BYTE_OF[piece] for piece in TOKENIZER.convert_ids_to_tokens([t for t in tokens if t < EOS]))
    return codecs.getincrementaldecoder("utf-8")("replace").decode(raw)


def test_probes_need_no_api_key_and_other_routes_do(cluster, client):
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


def test_a_streamed_completion_equals_the_unstreamed_one(client):
    request = {"model": "tiny", "prompt": "héllo", "seed": 3, "max_tokens": 60, "logprobs": 2}
    plain = client.completions.create(**request, extra_body={"return_token_ids": True, "ignore_eos": True})
    choice = plain.choices[0]
    *chunks, last = client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
    )
    assert choice.text == without_a_cut_character(choice.token_ids)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 59 + ["length"]
    streamed = [chunk.choices[0].logprobs.token_logprobs[0] for chunk in chunks]
    assert streamed == pytest.approx(choice.logprobs.token_logprobs, abs=1e-4)
    assert (last.choices, last.usage) == ([], plain.usage)
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens, plain.usage.total_tokens) == (6, 60, 66)


def test_a_streamed_chat_equals_the_unstreamed_one(client):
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


def test_a_reply_can_end_at_its_first_token(cluster):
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
        ("completions", {"prompt": ["a", 1]}, 400, "prompt: give a string"),
        ("completions", {"prompt": ["a", ""]}, 400, "empty"),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, 400, "at most 1024"),
        ("completions", {"prompt": "x" * 1024}, 400, "maximum context length is 1024"),
        ("completions", {"prompt": "x" * 1000, "max_tokens": 25}, 400, "at most 24"),
        ("completions", {"prompt": "x", "max_tokens": "9"}, 400, "max_tokens"),
        ("completions", {"prompt": "x", "seed": 2**70}, 400, "seed"),
        ("completions", {"prompt": "x", "top_p": 2}, 400, "top_p"),
        ("completions", {"prompt": "x", "stop": 4}, 400, "stop"),
        ("completions", {"prompt": "x", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "x", "n": 0}, 400, "n: "),
        ("completions", {"prompt": "x", "best_of": 2}, 400, "best_of is not supported"),
        ("completions", {"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": "x", "guided_regex": "a"}, 400, "use structured_outputs"),
        ("completions", {"prompt": "x", "prompt_logprobs": 1, "stream": True}, 400, "cannot be streamed"),
        ("completions", {"prompt": "x" * 999, "prompt_logprobs": 20, "n": 99}, 400, "1000000 logprobs"),
        ("completions", {"prompt": "x", "structured_outputs": {}}, 400, "exactly one"),
        ("completions", {"prompt": "x", "structured_outputs": {"regex": "a"}, "min_tokens": 2}, 400, "min_tokens"),
        ("completions", {"prompt": "x", "model": "other"}, 404, "'other' does not exist"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "messages.0: content is required"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only parts"),
        ("chat/completions", {"messages": MESSAGES, "tools": [{}]}, 400, "tools.0.function: Field required"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": "required"}, 400, "there are no tools"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": {"function": {"name": "f"}}}, 400, "names 'f'"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": "any"}, 400, "tool_choice: give"),
        ("chat/completions", {"messages": MESSAGES, "response_format": {"type": "json_schema"}}, 400, "is required"),
        ("chat/completions", {"messages": MESSAGES, "chat_template_kwargs": {"chat_template": ""}}, 400, "may not set"),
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


def growth(cluster, action):
    before = {role: cluster.metrics(role) for role in ("prefill", "decode", None)}
    result = action()
    return result, {
        role: {name: value - old.get(name, 0) for name, value in cluster.metrics(role).items()}
        for role, old in before.items()
    }


def test_choices_share_one_prefill_and_stop_independently(cluster, cold):
    prompt, params = random_prompt(300, seed=8), {"temperature": 1.0, "seed": 5, "stop_token_ids": list(range(20))}
    reply, grown = growth(cluster, lambda: cluster.post(prompt, n=6, max_tokens=60, **params).json())
    outputs = [choice["token_ids"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert outputs[0] == cold(prompt, max_tokens=60, **params)
    assert len(set(map(tuple, outputs))) == 6 and len(set(map(len, outputs))) > 2
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (300, sum(map(len, outputs)))
    assert [grown[role]["disagg_prompt_tokens_total{computed}"] for role in ("prefill", "decode")] == [300, 0]
    assert (
        grown[None]["disagg_requests_total{finished}"] == grown[None]["disagg_time_to_first_token_seconds_count"] == 1
    )
    greedy = cluster.post(prompt, n=70).json()["choices"]  # more than one batch holds
    assert [choice["token_ids"] for choice in greedy] == [cold(prompt)] * 70
    cluster.assert_at_rest()


def test_a_streamed_batch_of_prompts_equals_the_unstreamed_one(client, cold):
    prompts = [random_prompt(length) for length in (40, 1, 17)]
    request = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 2, "stop": "a", "max_tokens": 90}
    plain = client.completions.create(**request, extra_body={"return_token_ids": True})
    assert [choice.prompt_token_ids for choice in plain.choices] == [prompt for prompt in prompts for _ in range(2)]
    for choice in plain.choices[::2]:
        expected = cold(choice.prompt_token_ids, temperature=1.0, seed=2, max_tokens=len(choice.token_ids))
        assert choice.token_ids == expected
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = client.completions.create(**request, stream=True, stream_options=options)
    for choice in plain.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(range(1, plain.usage.completion_tokens + 1))
    assert last.usage.prompt_tokens == 58


def test_a_prompts_logprobs_match_transformers_even_when_it_is_cached(cluster, checkpoints):
    prompt = random_prompt(600, seed=3)
    expected = reference_logprobs(checkpoints("llama"), prompt[:1], prompt[1:])
    chosen = [row[token].item() for row, token in zip(expected, prompt[1:], strict=True)]
    cluster.tokens(prompt)
    response = cluster.post(prompt, echo=True, logprobs=1, prompt_logprobs=3, n=2, max_tokens=2)
    assert "x-disagg-prefill" in response.headers
    for choice in response.json()["choices"]:
        echoed, scored = choice["logprobs"], choice["prompt_logprobs"]
        assert echoed["token_logprobs"][0] is echoed["top_logprobs"][0] is scored[0] is None
        assert echoed["token_logprobs"][1:600] == pytest.approx(chosen, abs=1e-3) and len(echoed["tokens"]) == 602
        assert [max(top.values()) for top in echoed["top_logprobs"][1:600]] == pytest.approx(
            expected.amax(-1), abs=1e-3
        )
        for row, token, entries in zip(expected[:50], prompt[1:], scored[1:], strict=False):
            assert set(map(int, entries)) == {token, *row.topk(3).indices.tolist()}
            assert entries[str(token)]["rank"] == 1 + (row > row[token]).sum()


def test_an_echo_comes_first_with_offsets_and_may_come_alone(client):
    request = {"model": "tiny", "prompt": "né<|endoftext|>x", "echo": True, "logprobs": 0, **LETTERS}
    plain, chunks = (client.completions.create(**request, stream=stream) for stream in (False, True))
    text, logprobs = plain.choices[0].text, plain.choices[0].logprobs
    assert text.startswith(request["prompt"]) and "".join(chunk.choices[0].text for chunk in chunks) == text
    assert logprobs.tokens[:5] == ["n", r"bytes:\xc3", r"bytes:\xa9", "<|endoftext|>", "x"]
    assert logprobs.text_offset == [0, 1, 1, 2, *range(15, 46)]
    alone = client.completions.create(**request | {"max_tokens": 0})
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (request["prompt"], 0)
    assert alone.choices[0].logprobs.token_logprobs[1:] == pytest.approx(logprobs.token_logprobs[1:5], abs=1e-4)


def test_tokenize_and_detokenize_agree_with_transformers(cluster):
    def post(path, **fields):
        return cluster.http.post(path, json=fields).json()

    tokens = TOKENIZER.encode("Grüß<|endoftext|>")
    pieces = TOKENIZER.convert_ids_to_tokens(tokens)
    expected = {"count": 7, "max_model_len": 1024, "tokens": tokens, "token_strs": pieces}
    assert post("/tokenize", prompt="Grüß<|endoftext|>", return_token_strs=True) == expected
    assert post("/detokenize", tokens=tokens) == {"prompt": "Grüß<|endoftext|>"}
    assert post("/tokenize", prompt="x" * 20000)["count"] == 20000
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ):
        theirs = TOKENIZER.apply_chat_template(MESSAGES, **options)["input_ids"]
        assert post("/tokenize", messages=MESSAGES, **options)["tokens"] == theirs
    errors = post("/detokenize", tokens=[2**40]), post("/detokenize", tokens=[-1]), post("/tokenize", model="other")
    assert [each["error"]["param"] for each in errors] == ["tokens", "tokens", "prompt"]


def test_only_an_allowed_origin_is_let_in(cluster):
    url, asking = f"{cluster.url}/v1/completions", {"Access-Control-Request-Headers": "authorization"}
    preflight = httpx.options(url, headers={"Origin": ORIGIN} | asking)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    streamed = cluster.http.post(url, json={"prompt": "x", "stream": True}, headers={"Origin": ORIGIN})
    for response in (preflight, streamed, httpx.post(url, headers={"Origin": ORIGIN})):
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert "Access-Control-Allow-Origin" not in httpx.options(url, headers={"Origin": ORIGIN + ".org"}).headers
