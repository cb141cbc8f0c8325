"""Tenants on a real cluster: their keys, caches, limits and metrics, and a file that is edited while it is in use."""

import os
import subprocess

import anthropic
import openai
import pytest
import yaml

from tests.support.checkpoints import random_prompt
from tests.support.cluster import COMMAND, wait_for

TENANTS = [
    {"name": "alpha", "keys": ["a1", "a2"], "most_urgent_priority": -5},
    {"name": "beta", "keys": ["b"]},
    {"name": "open-1", "keys": ["o1"], "share_cache": True},
    {"name": "open-2", "keys": ["o2"], "share_cache": True},
    {"name": "single", "keys": ["s"], "max_concurrent_requests": 1},
    {"name": "metered", "keys": ["m"], "tokens_per_minute": 100},
]
HELLO = [{"role": "user", "content": "Hello."}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(yaml.safe_dump({"tenants": TENANTS}))
    return path


@pytest.fixture(scope="module")
def router(start_router, file):
    return start_router("--tenants-file", file, "--api-key", "flag", "--served-model-name", "m")


def post(router, key, prompt="Hi", **fields):
    body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True} | fields
    return router.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})


def test_every_key_of_a_repeated_flag_works_and_the_variable_holds_one_key(start_router):
    repeated = start_router("--api-key", "one", "--api-key", "two", env={"DISAGG_API_KEY": "unused"})
    assert [post(repeated, key).status_code for key in ("one", "two", "unused")] == [200, 200, 401]
    assert post(repeated, "one", priority=-100).status_code == 200
    variable = start_router(env={"DISAGG_API_KEY": "one two"})
    assert [post(variable, key).status_code for key in ("one two", "one", "two")] == [200, 401, 401]


def test_a_tenants_cache_is_its_own_unless_it_shares(router):
    prompt = random_prompt(100)
    replies = {key: post(router, key, prompt).json() for key in ("a1", "a2", "b", "flag", "o1", "o2")}
    cached = {key: reply["usage"]["prompt_tokens_details"]["cached_tokens"] for key, reply in replies.items()}
    assert cached == {"a1": 0, "a2": 96, "b": 0, "flag": 0, "o1": 0, "o2": 96}


def test_a_priority_that_is_more_urgent_than_the_tenant_may_ask_for_is_refused_in_every_dialect(router):
    asked = [("a1", -5), ("a1", -6), ("b", 3), ("b", -1), ("flag", -1)]
    assert [post(router, key, priority=priority).status_code for key, priority in asked] == [200, 400, 200, 400, 400]
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="b", max_retries=0) as client:
        assert client.chat.completions.create(model="m", messages=HELLO, max_tokens=1, service_tier="flex").choices
        with pytest.raises(openai.BadRequestError, match="no lower than 0"):
            client.responses.create(model="m", input="Hello.", extra_body={"priority": -1})
    with anthropic.Anthropic(base_url=router.url, api_key="b") as client, pytest.raises(anthropic.BadRequestError):
        client.messages.create(model="m", messages=HELLO, max_tokens=1, extra_body={"priority": -1})


def test_a_tenant_at_its_limit_of_requests_is_refused_until_one_ends_and_others_are_not(router):
    body = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 16}
    with router.http.stream("POST", "/v1/completions", json=body, headers={"Authorization": "Bearer s"}):
        refused = post(router, "s")
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
        assert post(router, "b").status_code == 200
    wait_for(lambda: post(router, "s").is_success)


def test_a_tenant_may_overdraw_its_tokens_once_and_is_told_how_long_to_wait_and_counted(router):
    assert post(router, "m", random_prompt(250), max_tokens=50).status_code == 200
    refused = post(router, "m")
    assert refused.status_code == 429 and 100 < int(refused.headers["Retry-After"]) <= 121
    metrics = {
        name.removeprefix("disagg_tenant_"): value for name, value in router.metrics().items() if "{metered}" in name
    }
    assert [metrics[f"requests_total{{{outcome}}}{{metered}}"] for outcome in ("finished", "rejected")] == [1, 1]
    assert [metrics[f"tokens_total{{{kind}}}{{metered}}"] for kind in ("prompt", "output")] == [250, 50]
    assert metrics["time_to_first_token_seconds_count{metered}"] == 1


def test_an_edit_takes_effect_and_a_bad_empty_or_missing_file_changes_nothing(router, file):
    def allowed():
        return [key for key in ("b", "new", "wrong") if post(router, key).is_success]

    def is_stale():
        return router.metrics()["disagg_tenants_file_stale"]

    file.write_text(good := "tenants: [{name: beta, keys: [new]}]")
    wait_for(lambda: allowed() == ["new"])
    for edit, logged in (
        ("tenants: [{name: beta, keys: [b]", "not valid YAML"),
        ("", "it is empty"),
        (None, "No such"),
    ):
        file.unlink() if edit is None else file.write_text(edit)
        router.process.wait_for_log(f"{logged}.*The tenants stay as they were")
        assert allowed() == ["new"] and is_stale() and router.http.get("/v1/models").status_code == 401
    (other := file.with_name("next")).write_text(good.replace("new", "b"))
    os.symlink(other, file)  # as Kubernetes updates a Secret
    wait_for(lambda: allowed() == ["b"] and not is_stale())


def test_a_router_does_not_start_with_a_bad_file(tmp_path):
    (path := tmp_path / "tenants.yaml").touch()
    command = *COMMAND, "router", "--port", "0", "--worker", "127.0.0.1:1", "--tenants-file", path
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and done.stderr.startswith(f"error: --tenants-file {path} cannot be used: it is empty")
