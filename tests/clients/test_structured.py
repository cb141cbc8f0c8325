"""A model with random weights says anything that a grammar lets it."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import jsonschema
import pytest

from tests.support.checkpoints import byte_tokenizer
from tests.support.cluster import read_metrics, serve, wait_for


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": -5, "maximum": 130}, alive={"type": "boolean"}),
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "minItems": 2, "maxItems": 5},
    record(colour={"enum": ["red", "grün", '"', None, 3]}, code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    {"anyOf": [record(kind={"const": "cat"}, lives={"type": "integer"}), record(kind={"const": "dog"}, name=WORD)]},
    {"$ref": "#/$defs/node", "$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}},
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    {"type": "array", "prefixItems": [WORD, {"type": "integer", "multipleOf": 7}], "items": False, "minItems": 2},
    {"type": "object", "properties": {"a": WORD, "b": {"type": ["null", "boolean"]}}, "additionalProperties": False},
    record(rows={"type": "array", "items": record(x=WORD, y={"type": "boolean"}), "minItems": 3, "maxItems": 4}),
    {"type": "object"},
]
CLOSING = {str(token): 3 for token in byte_tokenizer().encode('"}],')}


@pytest.fixture(scope="module")
def cluster(checkpoints):
    flags = "--decode", 2, "--remote-prefill", "always", "--num-kv-blocks", 512, "--no-enable-prefix-caching"
    template = "{{ greeting }}{% for m in messages %}[{{ m.content }}]{% endfor %}{{ reasoning_effort }}"
    with serve(checkpoints("llama"), "--chat-template", template, *flags) as cluster:
        yield cluster
        cluster.assert_at_rest()


def chat(cluster, **fields):
    body = {"messages": [{"role": "user", "content": "Tell me something."}], "max_tokens": 250, "logit_bias": CLOSING}
    return cluster.http.post("/v1/chat/completions", json=body | fields)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-f]é"}, r"\d{3}/[a-f]é"),
        ({"choice": ["yes", "yesterday", "😀"]}, "yes|yesterday|😀"),
        ({"grammar": 'root ::= "(" item ("," item){0,3} ")"\nitem ::= [a-c]'}, r"\([a-c](,[a-c]){0,3}\)"),
        ({"grammar": 'start: "a" DIGIT | "b"\nDIGIT: /[0-9]/'}, "a[0-9]|b"),
        ({"json": '{"const": [1, 2]}', "whitespace_pattern": "\t"}, r"\[\t*1\t*,\t*2\t*\]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_constraint_binds_from_the_first_token_which_the_prefill_worker_draws(cluster, constraint, pattern):
    response = chat(cluster, structured_outputs=constraint, n=8, seed=0, temperature=4)
    texts = [choice["message"]["content"] for choice in response.json()["choices"]]
    assert "x-disagg-prefill" in response.headers and len(set(texts)) > 1
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_the_template_is_the_one_given_at_start_and_takes_a_requests_variables(cluster):
    reply = chat(cluster, chat_template_kwargs={"greeting": "Hi"}, reasoning_effort="low", return_token_ids=True)
    assert byte_tokenizer().decode(reply.json()["prompt_token_ids"]) == "Hi[Tell me something.]low"


def test_choices_share_their_prompt_even_with_no_prefix_cache(cluster):
    def computed():
        name = "disagg_prompt_tokens_total{computed}"
        return sum(read_metrics(worker["metrics_url"])[name] for worker in cluster.workers())

    before = computed()
    usages = [chat(cluster, n=4, max_tokens=2).json()["usage"] for _ in range(2)]
    assert computed() - before == 2 * usages[0]["prompt_tokens"]
    assert usages[1]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("schema", [{"type": "strange"}, {"$ref": "#/nowhere"}, {"type": "string", "pattern": "("}])
def test_a_bad_schema_is_a_400_that_names_its_field(cluster, schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": record(a=schema)}}]
    for name, fields in {
        "response_format": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "structured_outputs": {"structured_outputs": {"json": schema}},
        "tools": {"tools": tools, "tool_choice": "required"},
    }.items():
        response = chat(cluster, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_200_replies_keep_to_their_schemas_though_a_worker_dies_among_them(cluster):
    def replies(seed, schema):
        form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        form = {"type": "json_object"} if schema == {"type": "object"} else form
        choices = chat(cluster, response_format=form, seed=seed, n=2).json()["choices"]
        return [(schema, choice["message"]["content"], choice["finish_reason"]) for choice in choices]

    def run(kill):
        victim = cluster.workers("decode")[0]
        with ThreadPoolExecutor(40) as threads:
            results = threads.map(replies, range(100), cycle(SCHEMAS))
            if kill:
                wait_for(lambda: read_metrics(victim["metrics_url"])["disagg_requests_running"] > 8, pause=0.01)
                os.kill(victim["pid"], signal.SIGKILL)
            return [reply for pair in results for reply in pair]

    undisturbed, disturbed = run(kill=False), run(kill=True)
    assert disturbed == undisturbed and len(disturbed) == 200
    assert len(re.findall(r"resuming after [1-9]\d* tokens", cluster.process.log)) >= 3
    finished = [(schema, text) for schema, text, reason in disturbed if reason != "length"]
    assert len(finished) > 150
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
