"""Agents' SDKs, with only their base URL changed, through the hand-off. Every request must have been handed off."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pydantic
import pytest

from tests.support.actor import CITY, save_actor
from tests.support.cluster import serve
from tests.support.redis import redis_server

KEY = "a-key"
NODE_MODULES = Path(os.environ.get("NODE_CLIENTS", Path(__file__).parents[2] / ".venv/node")) / "node_modules"


class Report(pydantic.BaseModel):
    city: str
    degrees: int


REPORT = Report(city="Zürich", degrees=21)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    flags = "--served-model-name", "m", "--remote-prefill", "always", "--num-kv-blocks", 12288, "--api-key", KEY
    with (
        redis_server(tmp_path_factory.mktemp("redis")) as store,
        serve(save_actor(tmp_path_factory.mktemp("actor"), 131072), *flags, "--response-store", store.url) as cluster,
    ):
        cluster.http.headers["Authorization"] = f"Bearer {KEY}"
        yield cluster
        cluster.assert_at_rest()
        placements = {name: count for name, count in cluster.metrics().items() if "placements_total" in name}
        assert placements and all("{remote}" in name for name in placements)


@pytest.fixture(autouse=True)
def settings(cluster, monkeypatch):
    """What docs/clients.md has a user set, and what turns telemetry off."""
    variables = {"OPENAI_BASE_URL": f"{cluster.url}/v1", "ANTHROPIC_BASE_URL": cluster.url}
    variables |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture(scope="module")
def loop():
    """One event loop for every test, since the SDKs keep their connections between runs."""
    with asyncio.Runner() as runner:
        yield runner


def weather_tool(then):
    """A tool whose result cues the model's next reply, and the list of the cities that it has been asked about."""
    asked = []

    def weather(city: str) -> str:
        """Today's weather in a city."""
        asked.append(city)
        return f"Sunny. {then}"

    return weather, asked


@pytest.mark.parametrize("how", ["whole", "streamed", "stored"])
@pytest.mark.parametrize(("cue", "kind", "expected"), [("[answer]", str, "It is sunny."), ("[report]", Report, REPORT)])
def test_openai_agents_completes_a_tool_loop(loop, how, cue, kind, expected):
    import agents

    weather, asked = weather_tool(cue)
    agent = agents.Agent(
        "forecaster", instructions="Be brief.", model="m", tools=[agents.function_tool(weather)], output_type=kind
    )
    # With an output type, the grammar has no place for text before a call.
    question, cities = ("[weather]", ["Zürich"]) if kind is str else ("[both]", ["Oslo", "Lima"])

    async def run():
        if how != "streamed":
            return await agents.Runner.run(agent, question, auto_previous_response_id=how == "stored")
        result = agents.Runner.run_streamed(agent, question)
        assert [event async for event in result.stream_events()]
        return result

    result = loop.run(run())
    assert (result.final_output, sorted(asked)) == (expected, sorted(cities))
    assert result.context_wrapper.usage.requests == 2


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("output", ["text", "tool", "native"])
def test_pydantic_ai_completes_a_tool_loop(loop, model, streamed, output):
    import pydantic_ai
    from pydantic_ai.models import infer_model

    cue, kind, expected = {
        "text": ("[answer]", str, "It is sunny."),
        "tool": ("[result]", Report, REPORT),
        "native": ("[report]", pydantic_ai.NativeOutput(Report), REPORT),
    }[output]
    weather, asked = weather_tool(cue)
    model = infer_model(model)
    assert type(model).__name__ in ("OpenAIResponsesModel", "AnthropicModel")
    if output == "native":  # it offers this only for models that it knows by name, unless it is told otherwise
        model = type(model)("m", profile={"supports_json_schema_output": True})
    agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[weather], output_type=kind, retries=0)

    seen = []

    async def drain(context, events):
        seen.extend([event async for event in events])

    question, cities = ("[weather]", ["Zürich"]) if output == "text" else ("[both]", ["Oslo", "Lima"])
    result = loop.run(agent.run(question, event_stream_handler=drain if streamed else None))
    assert (result.output, sorted(asked), bool(seen)) == (expected, sorted(cities), streamed)


def test_the_openai_sdk_streams_a_tool_round_trip_and_parses_an_answer():
    import openai

    class City(pydantic.BaseModel):
        city: str

    history = [{"role": "user", "content": "[weather]"}]
    tools = [openai.pydantic_function_tool(City, name="weather")]
    with openai.OpenAI(max_retries=0) as client:
        with client.responses.stream(model="m", input=history, tools=tools, store=False) as stream:
            *_, snapshot = [e.snapshot for e in stream if e.type == "response.function_call_arguments.delta"]
            thought, said, call = (first := stream.get_final_response()).output
        assert (json.loads(snapshot), call.parsed_arguments) == (CITY, City(**CITY))
        assert (thought.content[0].text, said.content[0].text) == ("I need a tool.", "Let me look.")
        history += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "[report]"}]
        with client.responses.stream(model="m", input=history, tools=tools, text_format=Report) as stream:
            second = stream.get_final_response()
        assert second.output_parsed == REPORT
        assert client.responses.parse(model="m", input="[report]", text_format=Report).output_parsed == REPORT
        assert client.responses.retrieve(second.id).output_text == second.output_text
        client.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(second.id)


def test_the_anthropic_sdk_streams_a_tool_round_trip_and_parses_an_answer():
    import anthropic

    history = [{"role": "user", "content": "[weather]"}]
    tools = [{"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}]
    fields = {"model": "m", "tools": tools, "system": "Be brief."}
    with anthropic.Anthropic(max_retries=0) as client:
        with client.messages.stream(messages=history, max_tokens=100, **fields) as stream:
            assert "".join(stream.text_stream) == "Let me look."
            thought, _, call = (first := stream.get_final_message()).content
        assert (thought.thinking, call.name, call.input, first.stop_reason) == (
            "I need a tool.",
            "weather",
            CITY,
            "tool_use",
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "[answer]"}
        history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = client.messages.create(messages=history, max_tokens=100, **fields)
        assert (second.content[-1].text, second.stop_reason) == ("It is sunny.", "end_turn")
        counted = client.messages.count_tokens(messages=history, **fields).input_tokens
        assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens
        question = [{"role": "user", "content": "[report]"}]
        assert (
            client.messages.parse(model="m", max_tokens=9, messages=question, output_format=Report).parsed_output
            == REPORT
        )
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
            client.with_options(api_key="another").messages.count_tokens(messages=history, **fields)


def test_the_anthropic_sdks_tool_runner_completes_a_loop():
    import anthropic

    weather, asked = weather_tool("[answer]")
    with anthropic.Anthropic(max_retries=0) as client:
        fields = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "[both]"}]}
        last = client.beta.messages.tool_runner(tools=[anthropic.beta_tool(weather)], **fields).until_done()
    assert (last.content[-1].text, asked) == ("It is sunny.", ["Oslo", "Lima"])


@pytest.fixture
def run(tmp_path, settings):
    """Runs a program from npm in an empty home. Any traffic that is not for loopback goes to a port that refuses it."""
    if not (NODE_MODULES.exists() and shutil.which("node")):
        pytest.skip("`make test-slow` installs the clients that need node")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/note.txt").write_text("[answer]")

    def run(*command, **variables):
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{nowhere.getsockname()[1]}")
        env = (
            {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
            | proxies
            | settings
            | variables
        )
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        result = subprocess.run(command, env=env, cwd=tmp_path / "work", **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    with socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        yield run


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "openai-unstored", "anthropic"])
def test_the_vercel_ai_sdk_completes_a_tool_loop_and_a_structured_output(run, tmp_path, provider):
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), tmp_path)
    loop = {"text": "It is sunny.", "asked": ["Zürich"]}
    assert json.loads(run("node", script, provider)) == {"whole": loop, "streamed": loop, "report": REPORT.model_dump()}


@pytest.mark.slow
def test_codex_runs_a_command_and_its_second_turn_is_cached(run, tmp_path, cluster):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(f"""
        model = "m"
        model_provider = "disagg"
        model_context_window = 131072
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false

        [model_providers.disagg]
        name = "disagg"
        base_url = "{cluster.url}/v1"
        env_key = "OPENAI_API_KEY"
    """)
    lines = run(NODE_MODULES / ".bin/codex", "exec", "--json", "--skip-git-repo-check", "[exec]").splitlines()
    events = list(map(json.loads, lines))
    done = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert (done["command_execution"]["aggregated_output"], done["agent_message"]["text"]) == (
        "[answer]",
        "It is sunny.",
    )
    usage = events[-1]["usage"]  # of both turns, of which the second is the longer
    print(usage)
    assert usage["cached_input_tokens"] > 0.95 * usage["input_tokens"] / 2


@pytest.mark.slow
def test_claude_code_reads_a_file_and_its_second_turn_is_cached(run):
    variables = {
        "ANTHROPIC_MODEL": "m",
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "m" for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
    }
    command = (
        "node",
        NODE_MODULES / "@anthropic-ai/claude-code/cli-wrapper.cjs",
        "-p",
        "[read]",
        "--output-format",
        "json",
    )
    result = json.loads(run(*command, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", **variables))
    assert (result["result"], result["num_turns"]) == ("It is sunny.", 2)
    usage = result["usage"]  # of both turns
    print(usage)
    assert usage["cache_read_input_tokens"] > 0.95 * (usage["input_tokens"] + usage["cache_read_input_tokens"]) / 2
