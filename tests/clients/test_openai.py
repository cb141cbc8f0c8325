"""The official SDK, against a real model whose template knows nothing of tools."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.cluster import serve
from tests.support.openapi import validator


class Weather(pydantic.BaseModel):
    """Today's weather in a city."""

    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=7)


NO_TAGS = {"44": -100}  # "<", after which a grammar would have this model think, or make a call


def ask(text, **fields):
    return {
        "model": SMOL,
        "messages": [{"role": "user", "content": text}],
        "temperature": 0,
        "max_tokens": 80,
        **fields,
    }


def scripted(text):
    """Where it may choose between a call and this text, it takes the text."""
    return {"extra_body": {"structured_outputs": {"choice": [text]}}, "logit_bias": NO_TAGS}


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": "now"}}]
NAMED = {"type": "function", "function": {"name": "Weather"}}
TWO_CALLS = (
    'Let me see.\n<tool_call>\n{"name": "Weather", "arguments": {"city": "Lima", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def cluster():
    flags = "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"
    with serve(SMOL, "--remote-prefill", "always", "--max-model-len", 1024, "--num-kv-blocks", 256, *flags) as cluster:
        yield cluster
        cluster.assert_at_rest()


@pytest.fixture(scope="module")
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_parse_and_stream_give_the_same_objects(client):
    request = ask("The weather in Oslo, for three days, as JSON.", response_format=Weather, n=3, temperature=1, seed=1)
    plain = client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    objects = [choice.message.parsed for choice in plain.choices]
    assert [type(each) for each in objects] == [Weather] * 3
    assert [choice.message.parsed for choice in streamed.choices] == objects


def test_a_tool_round_trip(client):
    request = ask("What is the weather in Oslo?", tools=TOOLS[:1])
    choice = client.chat.completions.parse(**request, tool_choice="required", parallel_tool_calls=False).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments.city == "Oslo"
    request["messages"] += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Oslo."},
    ]
    answer = client.chat.completions.create(**request | {"max_tokens": 40}, tool_choice="none").choices[0].message
    assert "snow" in answer.content and not answer.tool_calls


def test_parallel_calls_are_streamed_with_id_type_and_index(client):
    request = ask("Weather and time?", tools=TOOLS, **scripted(TWO_CALLS))
    plain = client.chat.completions.create(**request).choices[0]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    deltas = [delta for chunk in chunks for delta in chunk.delta.tool_calls or ()]
    assert plain.message.content == "".join(chunk.delta.content or "" for chunk in chunks) == "Let me see."
    assert plain.finish_reason == chunks[-1].finish_reason == "tool_calls"
    expected = [("Weather", '{"city": "Lima", "days": 2}'), ("now", "{}")]
    assert [(call.function.name, call.function.arguments) for call in plain.message.tool_calls] == expected
    for index, (name, arguments) in enumerate(expected):
        first, *rest = own = [delta for delta in deltas if delta.index == index]
        assert (first.type, first.function.name) == ("function", name) and not any(delta.id for delta in rest)
        assert "".join(delta.function.arguments for delta in own) == arguments
    assert len({delta.id for delta in deltas if delta.id}) == 2 and len(deltas) > 6
    unparsed = client.chat.completions.create(**request, tool_choice="none").choices[0]
    assert (unparsed.message.content, unparsed.message.tool_calls) == (TWO_CALLS, None)


def test_reasoning_is_apart_from_the_answer_and_free_of_its_grammar(client):
    request = ask("Is ice cold?", logit_bias={"2": -100})
    request["messages"].append({"role": "assistant", "content": "<think>Ice is cold.</think>"[:-8]})
    more = {"continue_final_message": True, "structured_outputs": {"choice": ["yes", "no"]}}
    unfinished = client.chat.completions.create(**request | {"max_tokens": 5}, extra_body=more).choices[0]
    assert unfinished.message.reasoning and (unfinished.message.content, unfinished.finish_reason) == (None, "length")
    request = ask("Think.", **scripted("\n<think>\nhm\n</think>\n\nSo."))
    message = client.chat.completions.create(**request).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("hm", "hm", "So.")


def test_the_async_client(cluster):
    async def main():
        async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
            parts = [{"type": "text", "text": "What is the capital of France?"}]
            messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
            chat, parsed, completion, model = await asyncio.gather(
                client.chat.completions.create(**ask("", messages=messages), max_completion_tokens=9),
                client.chat.completions.parse(**ask("Lima, two days.", response_format=Weather, logit_bias=NO_TAGS)),
                client.completions.create(model=SMOL, prompt=["1, 2, 3,", "a, b, c,"], max_tokens=2, temperature=0),
                client.models.retrieve(SMOL),
            )
            assert "Paris" in chat.choices[0].message.content and chat.usage.completion_tokens <= 9
            assert parsed.choices[0].message.parsed.city == "Lima" and model.id == SMOL
            assert [choice.text for choice in completion.choices] == [" 4", " d,"]
            async with client.chat.completions.stream(**ask("Oslo?", tools=TOOLS[:1], tool_choice=NAMED)) as stream:
                (done,) = [each async for each in stream if each.type == "tool_calls.function.arguments.done"]
            assert isinstance(done.parsed_arguments, Weather)
            with pytest.raises(openai.BadRequestError) as refusal:
                await client.chat.completions.create(**ask("x"), web_search_options={})
            assert refusal.value.param == "web_search_options"

    asyncio.run(main())


def test_a_reply_cut_inside_a_character_sends_no_half_of_it(client):
    request = {"model": SMOL, "prompt": "x", **scripted("\U0001d11e\U0001d122"), "logprobs": 0}
    tokens = client.completions.create(**request).usage.completion_tokens
    streams = (client.completions.create(**request, max_tokens=most, stream=True) for most in range(1, tokens))
    texts = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
    assert tokens > 4 and set(texts) == {"", "\U0001d11e", "\U0001d11e\U0001d122"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": ["a", "b"], "n": 2, "logprobs": 2, "max_tokens": 3}),
        ("completions", {"prompt": "a", "echo": True, "max_tokens": 3}),
        ("chat/completions", ask("Hi", n=2, logprobs=True, top_logprobs=2, max_tokens=3)),
        ("chat/completions", ask("Oslo?", tools=TOOLS, tool_choice=NAMED)),
    ],
)
def test_replies_chunks_and_errors_keep_to_openais_schema(cluster, path, body):
    names = "CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"
    whole, chunk = map(validator, names if "chat" in path else ("CreateCompletionResponse", "CompletionChunk"))
    whole.validate(cluster.http.post(f"/v1/{path}", json=body).json())
    streamed = cluster.http.post(f"/v1/{path}", json=body | {"stream": True, "stream_options": {"include_usage": True}})
    *events, done = [line.removeprefix("data: ") for line in streamed.text.split("\n\n")[:-1]]
    assert done == "[DONE]" and len(events) > 3
    for event in events:
        chunk.validate(json.loads(event))
    for wrong in ({"n": 0}, {"model": "other"}, {"structured_outputs": {"regex": "("}, "tool_choice": "none"}):
        validator("ErrorResponse").validate(cluster.http.post(f"/v1/{path}", json=body | wrong).json())
    validator("ListModelsResponse").validate(cluster.http.get("/v1/models").json())
