"""The facts about running routers and workers, seen from outside. The recorder and the tests share this."""

import json
import re
import time
from contextlib import ExitStack, contextmanager

import httpx
import msgspec
import zmq
from prometheus_client.parser import text_string_to_metric_families

from tests.released.facts import leaves, shape
from tests.released.models import PROMPT
from tests.released.observe import ENGINE_FLAGS
from tests.support.cluster import SMALL, Endpoint, Process, serve, wait_for

# The name of a recording: its family, and its flags.
STORES = {
    "llama": ("llama",),
    "llama-fp8": ("llama", "--kv-cache-dtype", "fp8"),
    "qwen2": ("qwen2",),
    "ministral": ("ministral",),
}

_KEY = {"Authorization": "Bearer key"}
_ORIGIN = {"Origin": "https://page.example"}
_USER = [{"role": "user", "content": "Hello"}]
_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}

# Each entry is one request's worth of fields.
_SAMPLING = [
    {"model": "m", "n": 2, "best_of": 2, "echo": False, "prompt_logprobs": 1, "max_tokens": 2, "min_tokens": 1},
    {"max_completion_tokens": 2, "temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1},
    {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": {"5": 1.0}},
    {"stop": "x", "stop_token_ids": [5], "ignore_eos": True, "include_stop_str_in_output": True},
    {"stop": ["x"], "skip_special_tokens": False, "add_special_tokens": False, "cache_salt": "s"},
    {"return_token_ids": True, "return_tokens_as_token_ids": True},
    {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"response_format": {"type": "text"}},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA}}},
    {"structured_outputs": {"json": _SCHEMA, "whitespace_pattern": " ?", "disable_additional_properties": False}},
    {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
    {"structured_outputs": {"regex": "a+"}},
    {"structured_outputs": {"choice": ["a", "b"]}},
    {"structured_outputs": {"grammar": 'root ::= "a"'}},
]
_CONVERSATION = [
    {"messages": [{"role": role, "content": [{"type": "text", "text": "a"}]} for role in ("system", "developer")]},
    {"messages": [*_USER, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "1"}]},
    {"tools": [_TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}},
    *({"tools": [_TOOL], "tool_choice": mode} for mode in ("none", "auto", "required")),
    {"add_generation_prompt": False, "continue_final_message": True, "add_special_tokens": True},
    {"chat_template_kwargs": {"a": 1}, "documents": [{"text": "a"}], "reasoning_effort": "low"},
]
_CHAT = {"logprobs": True, "top_logprobs": 1, "parallel_tool_calls": False, "include_reasoning": False}
# A route, the least body that it takes, and the fields to try on top of that.
_REQUESTS = [
    (
        "/v1/completions",
        {"prompt": "Hello", "max_tokens": 2},
        [*_SAMPLING, {"logprobs": 1}, *({"prompt": prompt} for prompt in ("a", [1], ["a", "b"], [[1], [2]]))],
    ),
    ("/v1/chat/completions", {"messages": _USER, "max_tokens": 2}, [*_SAMPLING, *_CONVERSATION, _CHAT]),
    ("/tokenize", {}, [{"model": "m", "prompt": "a", "add_special_tokens": False, "return_token_strs": True}]),
    ("/tokenize", {"messages": _USER}, [*_CONVERSATION, {"return_token_strs": True}]),
    ("/detokenize", {}, [{"model": "m", "tokens": [1]}]),
]
_FREE_FORM = {"schema", "json", "parameters", "chat_template_kwargs", "documents", "logit_bias"}
_WRONG = [[[0.5]]]  # for any field

_GREEDY = {"temperature": 0, "max_tokens": 4, "return_token_ids": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_COMPLETION = _GREEDY | {"prompt": "Hello", "logprobs": 2}
_CHATTING = _GREEDY | {"messages": _USER, "logprobs": True, "top_logprobs": 2}
_CALLING = {"messages": _USER, "tools": [_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
_CALLING |= {"temperature": 0, "max_tokens": 100, "logit_bias": {"71": -100}}  # with no "h", it cannot open <think>
_THINKING = _GREEDY | {"messages": _USER, "chat_template_kwargs": {"think": True}}
_REPLIES = {
    "completion": ("/v1/completions", _COMPLETION | {"prompt_logprobs": 1}),
    "completion stream": ("/v1/completions", _COMPLETION | _STREAM),
    "chat": ("/v1/chat/completions", _CHATTING | {"prompt_logprobs": 1}),
    "chat stream": ("/v1/chat/completions", _CHATTING | _STREAM),
    "tool call": ("/v1/chat/completions", _CALLING),
    "tool call stream": ("/v1/chat/completions", _CALLING | _STREAM),
    "reasoning": ("/v1/chat/completions", _THINKING),
    "reasoning stream": ("/v1/chat/completions", _THINKING | _STREAM),
    "tokenize": ("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
    "detokenize": ("/detokenize", {"tokens": [1, 2]}),
    "bad field": ("/v1/completions", {"prompt": "Hello", "top_p": 2}),
    "unknown model": ("/v1/completions", {"prompt": "Hello", "model": "other"}),
}
_HEADERS_OF_AIOHTTP = {"date", "server", "content-length", "transfer-encoding", "connection"}


@contextmanager
def cluster_of(model):
    """A router and a worker of each role, with no cluster secret. `urls` has the address of each."""
    with ExitStack() as stack:
        flags = model, "--port", 0, "--kv-host-cache-bytes", 2**20, *ENGINE_FLAGS
        workers = {role: stack.enter_context(Process(role, *flags)) for role in ("prefill", "decode")}
        ports = {role: worker.wait_for_log(r"ready on port (\d+)")[1] for role, worker in workers.items()}
        flags = [f"--worker=127.0.0.1:{port}" for port in ports.values()]
        flags += ["--remote-prefill=always", "--served-model-name=m", "--reasoning-parser=qwen3", "--api-key=key"]
        router = stack.enter_context(Process("router", model, "--port=0", "--allowed-origins=*", *flags))
        ports["router"] = router.wait_for_log(r"listening on port (\d+)")[1]
        urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        cluster = Endpoint(urls["router"], router)
        cluster.urls = urls
        stack.enter_context(cluster.http).headers.update(_KEY)
        wait_for(lambda: cluster.http.get("/ready").is_success and len(cluster.workers()) == 2, timeout=120)
        cluster.tokens(PROMPT, max_tokens=2)  # some series begin with the first request
        wait_for(lambda: all(worker["load"] for worker in cluster.workers()))
        yield cluster


def _response(name, response):
    yield f"{name}: status {response.status_code}"
    yield f"{name}: content type {(kind := response.headers.get('content-type', '').partition(';')[0])}"
    yield from (f"{name}: header {header}" for header in response.headers.keys() - _HEADERS_OF_AIOHTTP)
    for header in ("server-timing", "access-control-expose-headers", "access-control-allow-methods"):
        for part in filter(None, response.headers.get(header, "").split(",")):
            yield f"{name}: header {header} has {part.partition(';')[0].strip()}"
    if kind == "application/json":
        yield from shape(f"{name}: body", response.json())
    elif kind == "text/event-stream":
        *events, last = re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
        yield f"{name}: ends with {last}"
        for event in events:
            yield from shape(f"{name}: event", json.loads(event))


def routes(cluster):
    for path in ("/", "/health", "/ready", "/metrics", "/cluster", "/v1/models", "/v1/models/m"):
        yield from _response(f"router {path}", cluster.http.get(path))
        yield f"router {path} with no key: status {httpx.get(cluster.url + path).status_code}"
    yield from _response("router, wrong key", cluster.http.get("/cluster", headers={"Authorization": "Bearer no"}))
    asking = _ORIGIN | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    yield from _response("router, preflight", cluster.http.options("/v1/completions", headers=asking))
    for role in ("prefill", "decode"):
        for path in ("/health", "/ready", "/info", "/metrics", "/metrics/load"):
            yield from _response(f"{role} {path}", cluster.http.get(cluster.urls[role] + path))
        info = cluster.http.get(f"{cluster.urls[role]}/info").json()
        yield from leaves(f"{role} /info: body.identity", info["identity"])


def _spoiled(path, value):
    """Copies of a value, each with one field made wrong, and that field's path."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}", value | {key: _WRONG}
            if key not in _FREE_FORM:
                yield from ((where, value | {key: copy}) for where, copy in _spoiled(f"{path}.{key}", child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            for where, copy in _spoiled(f"{path}[]", child):
                yield where, [*value[:index], copy, *value[index + 1 :]]


def request_fields(cluster):
    """Unknown fields are ignored, so a field shows that it is read by the refusal of a wrong value."""
    for route, least, trials in _REQUESTS:
        for fields in trials:
            response = cluster.http.post(route, json=least | fields)
            assert response.is_success, f"{route} refuses {fields}: {response.text}"
            for path, spoiled in _spoiled("body", fields):
                if cluster.http.post(route, json=least | spoiled).status_code == 400:
                    yield f"{route} reads {path}"


def replies(cluster):
    for name, (route, body) in _REPLIES.items():
        # With a salt of its own, each has a prompt to hand off.
        yield from _response(name, cluster.http.post(route, json=body | {"cache_salt": name}, headers=_ORIGIN))


def metrics(cluster):
    pages = [(name, "/metrics") for name in cluster.urls] + [(role, "/metrics/load") for role in ("prefill", "decode")]
    for name, path in pages:
        for family in text_string_to_metric_families(cluster.http.get(cluster.urls[name] + path).text):
            if family.name.startswith("disagg_") and not family.name.endswith("_created"):
                for sample in family.samples:
                    labels = ",".join(f"{key}={value}" for key, value in sorted(sample.labels.items()) if key != "le")
                    yield f"{name} {path}: {family.type} {sample.name}{{{labels}}}"


def tokens_for(cluster, start):
    """Send a serialised `Start` to the decode worker as a router does, and give the tokens as they are serialised."""
    infos = {role: cluster.http.get(f"{cluster.urls[role]}/info").json() for role in ("prefill", "decode")}
    start = msgspec.msgpack.decode(start)
    start["prefill"] |= {"id": infos["prefill"]["id"], "control_port": infos["prefill"]["control_port"]}
    heartbeat = msgspec.msgpack.encode({"type": "Heartbeat", "attempts": [start["attempt"]]})
    tokens, deadline = [], time.monotonic() + 60
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(f"tcp://127.0.0.1:{infos['decode']['control_port']}")
        socket.send(msgspec.msgpack.encode(start))
        while len(tokens) < start["job"]["params"]["max_tokens"]:
            assert time.monotonic() < deadline
            if not socket.poll(500):
                socket.send(heartbeat)
            elif (message := msgspec.msgpack.decode(socket.recv()))["type"] == "Tokens":
                tokens += message["tokens"]
    return tokens


def serve_with_store(name, model, url):
    flags = "--prefill", 0, "--device", "cpu", "--kv-host-cache-bytes", 0, *SMALL, *STORES[name][1:]
    return serve(model, *flags, env={"DISAGG_KV_STORE": url})


def ask(cluster, salt):
    """The reply to the prompt: its cached tokens, its tokens and their logprobs."""
    reply = cluster.post(PROMPT, max_tokens=6, logprobs=0, cache_salt=salt).raise_for_status().json()
    (choice,) = reply["choices"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached, choice["token_ids"], choice["logprobs"]["token_logprobs"]
