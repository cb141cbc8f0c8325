"""Chat Completions, Responses and Messages on the wire, through real routers, workers and a Redis."""

import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from uuid import uuid4

import pytest

from tests.support.actor import CITY, PATCH, SCRIPTS, save_actor
from tests.support.cluster import wait_for
from tests.support.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, SCHEMA, Said, ask, read_events
from tests.support.fleet import start_fleet
from tests.support.redis import redis_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

CONTEXT = 4096
RULES = "Answer in one sentence, and look the weather up before you speak of it. " * 30


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model, folder = save_actor(tmp_path_factory.mktemp("actor"), CONTEXT), tmp_path_factory.mktemp("fleet")
    with start_fleet(model, folder, ["prefill1", "decode1"], "--num-kv-blocks", 2048) as fleet:
        yield fleet
        assert not [each.log for each in fleet.everyone if "Traceback" in each.log]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def routers(fleet, store):
    """Two that share a store, and one with none. The second sends keep-alives often, and soon gives up on workers."""
    flags = "--served-model-name", "m", "--remote-prefill", "always"
    impatient = "--sse-keep-alive-interval", 0.2, "--no-worker-timeout", 2, "--response-store-ttl", 500
    stored = {"DISAGG_RESPONSE_STORE": store.url}
    with ThreadPoolExecutor() as threads:
        starts = [((), stored), (impatient, stored), ((), None)]
        routers = list(threads.map(lambda start: fleet.router(*flags, *start[0], env=start[1]), starts))
    for router in routers:
        fleet.restore(router)
    yield routers
    routers[0].assert_at_rest()


@pytest.fixture
def router(routers):
    return routers[0]


@pytest.fixture
def other(routers):
    return routers[1]


@pytest.fixture
def storeless(routers):
    return routers[2]


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error.get("param"), error["message"]


@both_ways
def test_a_conversation_is_the_same_in_each_dialect_and_its_second_turn_is_cached(storeless, stream):
    turns = []
    for dialect in DIALECTS:
        body = dialect.body(RULES, "[weather]") | {"cache_salt": uuid4().hex}
        first = ask(storeless, dialect, body, stream)
        second = ask(storeless, dialect, dialect.answered(body, first, "Sunny. [answer]"), stream)
        turns.append((dialect.said(first), dialect.said(second)))
    first, second = turns[0]
    assert turns == [turns[0]] * 3
    assert first == Said("I need a tool.", "Let me look.", [("weather", CITY)], first.prompt_tokens)
    assert second == Said("Now I know.", "It is sunny.", [], second.prompt_tokens)
    shares = [(first.cached_tokens, second.cached_tokens / second.prompt_tokens) for first, second in turns]
    print(shares)
    assert all(before == 0 and share >= 0.9 for before, share in shares)


def test_a_prefix_that_one_dialect_has_cached_serves_the_others(storeless):
    salt, said = {"cache_salt": uuid4().hex}, []
    for dialect in DIALECTS:
        body = dialect.body(RULES, "[both]")
        body = dialect.answered(body, ask(storeless, dialect, body), "[answer]")
        said.append(dialect.said(ask(storeless, dialect, body | salt)))
    assert [each.cached_tokens for each in said] == [0, *[(said[0].prompt_tokens - 1) // 16 * 16] * 2]


@both_ways
def test_claude_codes_request_is_served_and_cached_though_its_billing_header_changes(storeless, stream):
    def request(number):
        mark = {"cache_control": {"type": "ephemeral"}}
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{number}; cc_entrypoint=cli;"}
        body = MESSAGES.body([header, {"type": "text", "text": RULES, **mark}], "[weather]", limit=32000)
        body["messages"].append({"role": "system", "content": [{"type": "text", "text": "It is Monday.", **mark}]})
        body["tools"].append({"name": "Later", "input_schema": SCHEMA, "defer_loading": True})
        body |= {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
        return body | {"metadata": {"user_id": "{}"}, "context_management": {"edits": []}, "cache_salt": str(stream)}

    first = ask(storeless, MESSAGES, request(1), stream, params={"beta": "true"})
    second = MESSAGES.said(ask(storeless, MESSAGES, MESSAGES.answered(request(22), first, "[answer]"), stream))
    assert (first["stop_reason"], second.thought, second.text) == ("tool_use", "", "It is sunny.")
    assert second.cached_tokens >= 0.9 * second.prompt_tokens
    # The omitted thought is back in the prompt, as it would be had it been shown.
    shown = ask(storeless, MESSAGES, request(1) | {"thinking": {"type": "adaptive"}})
    counted = storeless.http.post("/v1/messages/count_tokens", json=MESSAGES.answered(request(1), shown, "[answer]"))
    assert "I need" not in json.dumps(first) and counted.json() == {"input_tokens": second.prompt_tokens}


CODEX = {
    "tools": [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'},
        },
        {
            "type": "namespace",
            "name": "goals",
            "description": "Aims.",
            "tools": [{"type": "function", "name": "create"}],
        },
    ],
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "text": {"verbosity": "low"},
    "prompt_cache_key": "a thread",
    "client_metadata": {"turn_id": "1"},
}


@both_ways
def test_codexs_custom_and_namespaced_tools_are_called_in_their_own_shapes(storeless, stream):
    texts = [("developer", RULES), ("developer", "Stay in the folder."), ("user", "A shell."), ("user", "[patch]")]
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]} for role, text in texts
    ]
    (patch,) = RESPONSES.check(ask(storeless, RESPONSES, CODEX | {"input": items}, stream))["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    items += [patch, {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done. [goal]"}]
    (goal,) = RESPONSES.check(ask(storeless, RESPONSES, CODEX | {"input": items}, stream))["output"]
    assert (goal["namespace"], goal["name"], json.loads(goal["arguments"])) == ("goals", "create", {"aim": "win"})


def test_a_custom_tools_regex_is_enforced(storeless):
    tool = {
        "type": "custom",
        "name": "code",
        "format": {"type": "grammar", "syntax": "regex", "definition": 'a"[0-3]|b'},
    }
    body = {
        "input": "Hi.",
        "tools": [tool],
        "tool_choice": {"type": "custom", "name": "code"},
        "reasoning": {"effort": "none"},
    }
    bias = {"64": 20, "71": -100}  # for "a", and against the "h" that would begin a thought
    reply = ask(storeless, RESPONSES, body | {"logit_bias": bias, "temperature": 0}, stream=True)
    assert reply["output"][-1]["input"] in {f'a"{digit}' for digit in range(4)}


def test_a_thought_comes_back_from_its_encrypted_content_alone(storeless):
    body = RESPONSES.body("Be brief.", "[weather]") | {"include": ["reasoning.encrypted_content"]}
    reply = ask(storeless, RESPONSES, body)

    def prompt_tokens():
        return ask(storeless, RESPONSES, RESPONSES.answered(body, reply, "Sunny."))["usage"]["input_tokens"]

    with_both = prompt_tokens()
    del reply["output"][0]["content"]
    assert prompt_tokens() == with_both and reply["usage"]["output_tokens_details"]["reasoning_tokens"] == 2
    reply["output"][0]["encrypted_content"] = "from another server"
    assert prompt_tokens() == with_both - len("<think>I need a tool.</think>")


@both_ways
def test_a_call_that_is_cut_short_is_not_offered_as_one_to_run(storeless, stream):
    for cut, reason in (({"max_tokens": 2}, "max_tokens"), ({"stop_sequences": ["rich"]}, "stop_sequence")):
        message = MESSAGES.check(ask(storeless, MESSAGES, MESSAGES.body("", "[weather]") | cut, stream))
        assert [block["type"] for block in message["content"]] == ["thinking", "text", "text"]
        assert (message["stop_reason"], message["content"][-1]["text"]) == (
            reason,
            '[Unfinished call to weather] {"city": "Zü',
        )
    for cut, details in (({"max_output_tokens": 2}, {"reason": "max_output_tokens"}), ({"stop": "rich"}, None)):
        response = RESPONSES.check(ask(storeless, RESPONSES, RESPONSES.body("", "[weather]") | cut, stream))
        assert (response["status"], response["incomplete_details"]) == ("incomplete", details)
        assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
        assert response["output"][-1]["arguments"] == '{"city": "Zü'
    (patch,) = ask(storeless, RESPONSES, CODEX | {"input": "[patch]", "max_output_tokens": 1}, stream)["output"]
    assert (patch["status"], patch["input"]) == ("incomplete", "")


def test_a_tool_that_asks_for_eager_input_gets_it_as_it_is_written(storeless):
    def pieces(eager):
        body = MESSAGES.body("", "[weather]") | {"stream": True}
        body["tools"][0]["eager_input_streaming"] = eager
        events = list(read_events(storeless.http.post(MESSAGES.path, json=body).iter_lines()))
        assert MESSAGES.said(MESSAGES.joined(events)).calls == [("weather", CITY)]
        return [event["delta"]["partial_json"] for event in events if "partial_json" in event.get("delta", {})]

    assert len(pieces(eager=False)) == 1 < len(pieces(eager=True))


@both_ways
def test_arguments_that_are_not_json_reach_the_client_as_they_were_written(storeless, stream):
    (call,) = ask(storeless, RESPONSES, RESPONSES.body("", "[garbled]"), stream)["output"]
    (block,) = ask(storeless, MESSAGES, MESSAGES.body("", "[garbled]"), stream)["content"]
    assert (call["arguments"], block["input"]) == ('{"city": Bern}', {"INVALID_JSON": '{"city": Bern}'})


@both_ways
def test_a_message_says_why_it_stopped(storeless, stream):
    def stop(question, limit, **fields):
        message = ask(storeless, MESSAGES, MESSAGES.body("", question, limit) | fields, stream)
        return message["stop_reason"], message["stop_sequence"], MESSAGES.said(message).text

    assert stop("[hello]", 9) == ("end_turn", None, "Hello there, friend.")
    assert stop("[count]", 2) == ("max_tokens", None, " one two")
    assert stop("[count]", 9, stop_sequences=["six", "o th"]) == ("stop_sequence", "o th", " one tw")
    used = storeless.http.post("/v1/messages/count_tokens", json=MESSAGES.body("", "[count]")).json()["input_tokens"]
    assert stop("[count]" + "." * (CONTEXT - used - 3), 32000) == (
        "model_context_window_exceeded",
        None,
        " one two three",
    )


@both_ways
def test_thinking_that_is_disabled_is_not_shown_though_the_model_thinks(storeless, stream):
    message = ask(storeless, MESSAGES, MESSAGES.body("", "[answer]") | {"thinking": {"type": "disabled"}}, stream)
    assert message["content"] == [{"type": "text", "text": "It is sunny."}]


@both_ways
def test_a_responses_logprobs_are_those_of_the_chat_completion(storeless, stream):
    body = {"include": ["message.output_text.logprobs"], "top_logprobs": 2} | RESPONSES.body("", "[hello]")
    (message,) = RESPONSES.check(ask(storeless, RESPONSES, body, stream))["output"]
    chat = ask(storeless, CHAT, CHAT.body("", "[hello]") | {"logprobs": True, "top_logprobs": 2})
    *expected, _ = chat["choices"][0]["logprobs"]["content"]  # the last is of the end token
    assert message["content"][0]["logprobs"] == expected and [each["token"] for each in expected] == SCRIPTS["[hello]"]


@pytest.mark.parametrize("length", [CONTEXT, 10**6], ids=["tokenised", "refused for its length"])
def test_an_overflow_has_the_code_and_the_wording_that_agents_look_for(storeless, length):
    responses = [
        storeless.http.post(each.path, json=each.body("", "x" * length) | {"stream": True}) for each in DIALECTS
    ]
    responses.append(storeless.http.post("/v1/completions", json={"prompt": "x" * length}))
    assert {(each.status_code, each.json()["error"]["code"]) for each in responses} == {
        (400, "context_length_exceeded")
    }
    assert refusal(responses[1])[1] == "input"
    counted = storeless.http.post("/v1/messages/count_tokens", json=MESSAGES.body("", "x" * length)).json()
    words, _, numbers = refusal(responses[2])[2].partition(": ")
    assert words == "prompt is too long" and numbers.endswith(f" tokens > {CONTEXT} maximum")
    assert CONTEXT < int(numbers.split()[0]) <= counted["input_tokens"]


def test_an_image_is_a_400_that_says_so_in_each_dialects_shape(storeless):
    from anthropic.types import ErrorResponse

    parts = (
        {"type": "image_url", "image_url": {"url": "data:,"}},
        {"type": "input_image"},
        {"type": "image", "source": {}},
    )
    responses = [storeless.http.post(d.path, json=d.body("", [part])) for d, part in zip(DIALECTS, parts, strict=True)]
    assert all(each.status_code == 400 and "image" in refusal(each)[2] for each in responses)
    assert ErrorResponse.model_validate(responses[2].json()).error.type == "invalid_request_error"
    unknown = storeless.http.post(MESSAGES.path, json=MESSAGES.body("", "Hi.") | {"model": "another"})
    assert (unknown.status_code, ErrorResponse.model_validate(unknown.json()).error.type) == (404, "not_found_error")


def test_with_no_store_a_response_is_served_but_cannot_be_named_later(storeless):
    reply = ask(storeless, RESPONSES, {"input": "Hi.", "store": True})
    assert (reply["status"], reply["store"]) == ("completed", False)
    for name, value in (("previous_response_id", reply["id"]), ("input", [{"id": reply["output"][0]["id"]}])):
        status, param, message = refusal(storeless.http.post(RESPONSES.path, json={"input": "And?", name: value}))
        assert (status, param) == (400, name) and "--response-store" in message
    assert storeless.http.get(f"/v1/responses/{reply['id']}").status_code == 404


@both_ways
def test_a_conversation_goes_on_from_a_stored_response_on_another_router(router, other, stream):
    body = RESPONSES.body("Be brief.", f"{RULES} [weather]")
    first = ask(router, RESPONSES, body, stream)
    in_full = RESPONSES.answered(body, first, "[answer]")
    question, *_, result = in_full["input"]
    second = ask(other, RESPONSES, body | {"previous_response_id": first["id"], "input": [result]}, stream)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    referring = ask(other, RESPONSES, body | {"input": [question, *references, result]}, stream)
    expected = RESPONSES.said(ask(router, RESPONSES, in_full))
    assert RESPONSES.said(second) == RESPONSES.said(referring) == expected and expected.text == "It is sunny."
    assert other.http.get(f"/v1/responses/{first['id']}").json() == first and first["store"]
    # The third turn outlives the first, and does not inherit its instructions.
    assert router.http.delete(f"/v1/responses/{first['id']}").json()["deleted"]
    third = ask(router, RESPONSES, {"previous_response_id": second["id"], "input": "[hello]"}, stream)
    whole = [*in_full["input"], *second["output"], {"role": "user", "content": "[hello]"}]
    assert RESPONSES.said(third) == RESPONSES.said(ask(router, RESPONSES, {"input": whole}))


def uses_of(router, reply, **options):
    """The statuses of each way to use a stored response, of which the last deletes it."""
    bodies = {"previous_response_id": reply["id"], "input": "And?"}, {"input": [{"id": reply["output"][0]["id"]}]}
    responses = [router.http.post(RESPONSES.path, json=body | {"store": False}, **options) for body in bodies]
    responses += [router.http.request(verb, f"/v1/responses/{reply['id']}", **options) for verb in ("GET", "DELETE")]
    return [response.status_code for response in responses]


def test_a_stored_response_is_a_404_for_any_other_key_and_once_deleted(router):
    mine, theirs = ({"headers": {"Authorization": f"Bearer {key}"}} for key in ("mine", "theirs"))
    reply = ask(router, RESPONSES, {"input": "Hi."}, **mine)
    assert uses_of(router, reply, **theirs) == uses_of(router, reply) == [404] * 4
    assert (uses_of(router, reply, **mine), uses_of(router, reply, **mine)) == ([200] * 4, [404] * 4)


@both_ways
def test_nothing_is_stored_if_the_request_says_so(router, store, stream):
    store.client.flushall()
    reply = ask(router, RESPONSES, {"input": "Hi.", "store": False}, stream)
    assert (reply["store"], store.client.dbsize(), uses_of(router, reply)) == (False, 0, [404] * 4)


def test_an_entry_expires_and_one_of_another_version_or_damaged_is_not_read(other, store):
    store.client.flushall()
    reply = ask(other, RESPONSES, {"input": "Hi."})
    (key,) = store.client.keys()
    assert 400 < store.client.ttl(key) <= 500 and store.client.hget(key, "version") == b"1"
    for changes, words in (({"version": 2}, "another release"), ({"version": 1, "input": "[{"}, "damaged")):
        store.client.hset(key, mapping=changes)
        status, _, message = refusal(other.http.post(RESPONSES.path, json={"previous_response_id": reply["id"]}))
        assert status == 409 and words in message
    store.client.pexpire(key, 1)
    wait_for(lambda: not store.client.exists(key))
    assert uses_of(other, reply) == [404] * 4


def test_while_the_store_hangs_replies_are_served_and_say_that_they_were_not_stored(router, store):
    earlier = ask(router, RESPONSES, {"input": "Hi."})
    going_on = {"previous_response_id": earlier["id"], "input": "Some private words."}
    store.popen.send_signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as threads:
            replies = threads.map(lambda stream: ask(router, RESPONSES, {"input": "Hi."}, stream), [False, True])
            assert router.http.post(RESPONSES.path, json=going_on).status_code == 503
            assert [(reply["status"], reply["store"]) for reply in replies] == [("completed", False)] * 2
    finally:
        store.popen.send_signal(signal.SIGCONT)
    assert ask(router, RESPONSES, going_on)["store"]
    store.client.client_kill_filter(_type="normal", skipme=True)  # as a restart would
    assert ask(router, RESPONSES, going_on)["store"]
    log = router.process.log
    assert "the response store failed" in log and "private words" not in log and "open-sesame" not in log


class Listener(threading.Thread):
    """Reads a stream's lines as they come."""

    def __init__(self, router, dialect, question, limit):
        super().__init__(daemon=True)
        self.dialect, self.lines, self.response = dialect, [], None
        self._open = router.http.stream("POST", dialect.path, json=dialect.body("", question, limit) | {"stream": True})
        self.start()

    def run(self):
        began = time.monotonic()
        with self._open as response:
            self.waited_s, self.response = time.monotonic() - began, response
            for line in response.iter_lines():
                self.lines.append(line)

    @property
    def keep_alives(self):
        return self.lines.count("event: ping" if self.dialect is MESSAGES else ": keep-alive")

    def events(self):
        self.join(120)
        return [event for event in read_events(self.lines) if event.get("type") != "ping"]


def test_streams_outlive_their_worker_and_are_kept_alive_until_the_next_one_comes(fleet, routers):
    router, impatient, _ = routers

    def listen(router, question, limit):
        return [Listener(router, dialect, question, limit) for dialect in DIALECTS]

    fleet.order("decode1", "sluggish")  # so that no stream ends before the worker does
    survivors, doomed = listen(router, "[count]", 60), listen(impatient, "[count]", 60)
    wait_for(lambda: all(any(" three" in line for line in each.lines) for each in survivors + doomed))
    fleet.signal("decode1", signal.SIGKILL)
    fleet.workers["decode1"].popen.wait()
    waiting, refused = listen(router, "[hello]", 9), listen(impatient, "[hello]", 9)

    # With the flag, every route sends keep-alives, and so a later failure is the stream's last event.
    for chat, responses, messages in (doomed, refused):
        assert chat.events()[-1]["error"]["type"] == "server_error"
        assert messages.events()[-1]["error"]["type"] == "overloaded_error"
        failed = RESPONSES.joined(responses.events())
        assert (failed["status"], failed["store"]) == ("failed", False) and "no decode worker" in failed["error"][
            "message"
        ]
        assert all(each.response.status_code == 200 and each.keep_alives >= 2 for each in (chat, responses, messages))
    (cut,) = doomed[1].events()[-1]["response"]["output"]
    assert cut["status"] == "incomplete" and cut["content"][0]["text"].startswith(" one two three")

    # Without it, the new routes do so after 10 s, and chat still holds its headers back.
    wait_for(lambda: all(each.keep_alives for each in survivors[1:] + waiting[1:]))
    assert waiting[0].response is None and all(each.waited_s >= 10 for each in waiting[1:])
    for each in routers:
        fleet.restore(each)
    counted = "".join(islice(cycle(SCRIPTS["[count]"]), 60))
    for listeners, text in ((survivors, counted), (waiting, "Hello there, friend.")):
        replies = [each.dialect.joined(each.events()) for each in listeners]
        assert [dialect.said(reply).text for dialect, reply in zip(DIALECTS, replies, strict=True)] == [text] * 3
        assert [each.response.headers["x-request-id"] for each in listeners] == [reply["id"] for reply in replies]
        assert listeners[0].keep_alives == 0
    assert ["x-disagg-decode" in each.response.headers for each in waiting] == [True, False, False]
    assert all("x-disagg-prefill" in each.response.headers for each in survivors)
    assert router.metrics()["disagg_resumes_total{worker_lost}"] >= 3
