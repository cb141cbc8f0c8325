"""A request to the Responses or Messages API means what the chat completion that is written out beside it means."""

import json
from dataclasses import replace

import pytest

from disagg.config.errors import DisaggError, InvalidRequest
from disagg.router.api import chat, messages, responses

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
HI = [{"role": "user", "content": "Hi."}]
BASES = {chat: {"messages": HI}, responses: {"input": "Hi."}, messages: {"messages": HI, "max_tokens": 5}}


def parsed(dialect, **fields):
    request, _ = dialect.parse(json.dumps(BASES[dialect] | fields).encode())
    return replace(request, default_max_tokens=None, answer_grammar_field="")


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def turn(role, *content):
    return {"role": role, "content": list(content)}


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(name, **more):
    return {"type": "function", "function": {"name": name, "parameters": SCHEMA, **more}}


def test_a_history_with_thoughts_parallel_calls_and_results_is_the_same_in_each_dialect():
    calls = [chat_call("a", "f", '{"n": 1}'), chat_call("b", "f", '{"n": "é"}')]
    expected = parsed(
        chat,
        messages=[
            {"role": "system", "content": "Be brief.\nBe kind."},
            *HI,
            {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "one\ntwo"},
            {"role": "tool", "tool_call_id": "b", "content": ""},
            {"role": "user", "content": "And?"},
            {"role": "assistant", "content": "Done."},
            *HI,
        ],
    )
    items = [
        turn("user", text("Hi.", "input_text")),
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "content": None},
        turn("assistant", text("Wait.", "output_text", annotations=[])),
        *({"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls),
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [text("one", "input_text"), text("two", "input_text")],
        },
        {"type": "function_call_output", "call_id": "b", "output": ""},
        {"role": "user", "content": "And?"},
        turn("assistant", {"type": "refusal", "refusal": "Done."}),
        *HI,
    ]
    assert parsed(responses, instructions="Be brief.\nBe kind.", input=items) == expected
    mark = {"cache_control": {"type": "ephemeral"}}
    uses = [
        {"type": "tool_use", "id": call_id, "name": "f", "input": {"n": n}, **mark}
        for call_id, n in (("a", 1), ("b", "é"))
    ]
    turns = [
        turn("user", text("Hi.", **mark)),
        turn("assistant", {"type": "thinking", "thinking": "Hm.", "signature": "Anthropic's"}, text("Wait.")),
        turn("assistant", {"type": "redacted_thinking", "data": "..."}, *uses),
        turn("user", {"type": "tool_result", "tool_use_id": "a", "content": [text("one"), text("two", **mark)]}),
        turn("user", text("And?"), {"type": "tool_result", "tool_use_id": "b"}),
        {"role": "assistant", "content": "Done."},
        *HI,
    ]
    header = "x-anthropic-billing-header: cc_version=1;"
    for system in ([text(header), text("Be brief.", **mark), text("Be kind.")], f"{header}\n\nBe brief.\nBe kind."):
        assert parsed(messages, system=system, messages=turns, **mark) == expected


NAMED = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("as_chat", "as_responses", "as_messages"),
    [
        ({"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        (
            {"tool_choice": NAMED},
            {"tool_choice": {"type": "function", "name": "f"}},
            {"tool_choice": {"type": "tool", "name": "f"}},
        ),
        (
            {"parallel_tool_calls": False},
            {"parallel_tool_calls": False},
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ),
        ({"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}, {"output_config": {"effort": "low"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}},
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA, "strict": True}}},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
        ({"stop": ["x"]}, {"stop": ["x"]}, {"stop_sequences": ["x"]}),
        ({"temperature": 0.5, "top_p": 0.5, "top_k": 3, "seed": 1, "cache_salt": "s", "model": "m", "stream": True},)
        * 3,
    ],
)
def test_options_mean_the_same_in_each_dialect(as_chat, as_responses, as_messages):
    about = {"name": "f", "description": "Eff.", "strict": True}
    expected = parsed(chat, tools=[chat_tool(**about)], **as_chat)
    assert expected != parsed(chat, tools=[chat_tool(**about)])
    assert parsed(responses, tools=[{"type": "function", "parameters": SCHEMA, **about}], **as_responses) == expected
    assert parsed(messages, tools=[{"input_schema": SCHEMA, **about}], **as_messages) == expected


def test_allowed_tools_and_namespaces_become_plain_functions():
    members = [{"type": "function", "name": name, "parameters": SCHEMA, "description": "Eff."} for name in "fg"]
    space = {"type": "namespace", "name": "s", "description": "A space.", "tools": members}
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "namespace": "s", "name": "g"}],
    }
    call = {"type": "function_call", "call_id": "a", "namespace": "s", "name": "f", "arguments": "{}"}
    assert parsed(responses, tools=[space], tool_choice=choice, input=[*HI, call]) == parsed(
        chat,
        messages=[*HI, {"role": "assistant", "tool_calls": [chat_call("a", "s__f", "{}")]}],
        tools=[chat_tool("s__f", description="A space.\nEff."), chat_tool("s__g", description="Eff.")],
        tool_choice={"allowed_tools": {"mode": "required", "tools": [chat_tool("s__g")]}},
    )


def test_a_last_message_from_the_assistant_is_continued_unless_it_is_empty():
    begun = [*HI, {"role": "assistant", "content": "Well,"}]
    assert parsed(messages, messages=begun) == parsed(chat, messages=begun, continue_final_message=True)
    assert parsed(messages, messages=[*HI, turn("assistant")]) == parsed(chat)


def test_thinking_is_turned_on_and_off_in_the_template():
    def variables(**fields):
        return parsed(messages, **fields).prompts.template_variables

    assert variables() == {}
    assert variables(thinking={"type": "enabled", "budget_tokens": 1024}) == {"enable_thinking": True}
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    assert variables(**off) == {"enable_thinking": False, "reasoning_effort": "none"}


def test_a_deferred_tool_is_offered_once_a_message_loads_it():
    tools = [{"name": name, "input_schema": SCHEMA, "defer_loading": name != "search"} for name in ("search", "a", "b")]
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "a"}]}

    def offered(*more):
        return [tool["name"] for tool in parsed(messages, tools=tools, messages=[*HI, *more]).prompts.tools]

    def change(kind, name):
        return turn("system", {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}})

    assert (offered(), offered(turn("user", found))) == (["search"], ["search", "a"])
    assert offered(change("addition", "b"), change("removal", "search")) == ["b"]


def test_a_tools_failure_and_its_examples_reach_the_model():
    failure = turn("user", {"type": "tool_result", "tool_use_id": "a", "content": "No file.", "is_error": True})
    tool = {"name": "f", "input_schema": SCHEMA, "input_examples": [{"n": 1}]}
    conversation = parsed(messages, messages=[failure], tools=[tool]).prompts
    assert (conversation.messages[0]["content"], conversation.tools[0]["description"]) == (
        "Error: No file.",
        'Example: {"n": 1}',
    )


IMAGE_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}


@pytest.mark.parametrize(
    ("dialect", "fields", "words"),
    [
        *(
            (responses, {"tools": [{"type": kind}]}, kind)
            for kind in ("web_search", "file_search", "code_interpreter", "mcp")
        ),
        (responses, {"tool_choice": {"type": "web_search_preview"}}, "tool_choice: the type 'web_search_preview'"),
        (responses, {"tool_choice": "any"}, "tool_choice: Input should be 'none', 'auto' or 'required'"),
        (responses, {"tools": [{"type": "function", "name": "a b"}]}, "tools.0.function.name"),
        (responses, {"tools": [{"type": "function", "name": "f", "parameters": {"type": "array"}}]}, '"object"'),
        (responses, {"input": [{"type": "web_search_call"}]}, "input.0: the type 'web_search_call'"),
        (responses, {"input": [turn("user", {"type": "input_file"})]}, "reads only text"),
        (responses, {"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "call_id: Field required"),
        (responses, {"input": [{"type": "reasoning", "encrypted_content": "disagg1:!"}]}, "altered"),
        (responses, {"input": [1]}, "input.0: give an object"),
        (responses, {"input": [{"type": []}]}, "input.0"),
        (responses, {"input": []}, "input is required"),
        (responses, {"input": HI * 8193}, "at most 8192"),
        (responses, {"metadata": {"a": []}}, "metadata.a: Input should be a valid string"),
        (responses, {"background": True}, "background is not supported"),
        (responses, {"conversation": "c"}, "previous_response_id"),
        (responses, {"truncation": "auto"}, "truncation is not supported"),
        (responses, {"max_output_tokens": 0}, "greater than or equal to 1"),
        (responses, {"temperature": "hot"}, "valid number"),
        (responses, {"text": {"format": {"type": "json_schema"}}}, "schema: Field required"),
        (messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (messages, {"messages": [turn("user", IMAGE_RESULT)]}, "'image' is not supported: this server reads only text"),
        (messages, {"messages": [turn("user", {"type": "tool_use"})]}, "give one of text, tool_result"),
        (messages, {"messages": [{"role": "tool", "content": "x"}]}, "'tool'"),
        (messages, {"messages": [turn("assistant")]}, "some text"),
        (messages, {"max_tokens": None}, "max_tokens: Field required"),
        (messages, {"tool_choice": {"type": "tool"}}, "name is required"),
        (messages, {"mcp_servers": [{}]}, "runs no tools"),
        (messages, {"stop_sequences": [""]}, "stop_sequences.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(dialect, fields, words):
    with pytest.raises(InvalidRequest) as refused:
        parsed(dialect, **fields)
    assert words in str(refused.value) and [refused.value.param] == list(fields)


def test_a_bad_store_url_is_refused_without_being_repeated():
    with pytest.raises(DisaggError, match="--response-store must be like") as refused:
        responses.dialect("http://:secret@127.0.0.1", 1)
    assert "secret" not in str(refused.value)
