"""Each thing that can go wrong, to real processes. A disturbed stream must equal the undisturbed one."""

import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import byte_tokenizer, random_model, random_prompt
from tests.support.cluster import wait_for
from tests.support.faulty import POISON, PRIVATE_TEXT
from tests.support.fleet import SECRET, Undisturbed, start_fleet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")

NAN = 302
PROMPT = random_prompt(70)
PENALTIES = {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logit_bias": {POISON: -100, NAN: -100}}
GREEDY = {"max_tokens": 600, **PENALTIES}
SEEDED = {"temperature": 1.0, "top_p": 0.95, "seed": 7, **GREEDY}
SHORT = SEEDED | {"max_tokens": 8}
FLAGS = "--num-kv-blocks", 128, "--max-num-batched-tokens", 64, "--step-timeout", 10


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One token's embedding is NaN."""
    folder, model = tmp_path_factory.mktemp("model"), random_model("llama")
    model.state_dict()["model.embed_tokens.weight"][NAN] = torch.nan
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def undisturbed(model):
    return Undisturbed(model)


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    with start_fleet(model, tmp_path_factory.mktemp("orders"), ["prefill0", "decode0", "decode1"], *FLAGS) as fleet:
        yield fleet
        logs = [process.log for process in fleet.everyone]
    assert not any(secret in log for log in logs for secret in (SECRET, PRIVATE_TEXT, "Traceback"))


@pytest.fixture(scope="module")
def first_router(fleet):
    return fleet.router("--remote-prefill", "always", "--no-worker-timeout", 3)


@pytest.fixture
def router(fleet, first_router):
    fleet.restore(first_router)
    yield first_router
    fleet.restore(first_router)
    first_router.assert_at_rest()


def probe(worker, path):
    return httpx.get(f"http://{worker.address}{path}").status_code


def gaps(tokens):
    """The tokens, and the longest wait for one."""
    times, seen = [time.monotonic()], []
    for token in tokens:
        times.append(time.monotonic())
        seen.append(token)
    return seen, max(later - earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize(
    ("blow", "params"), [(signal.SIGKILL, SEEDED), (signal.SIGSTOP, GREEDY)], ids=["dies", "freezes"]
)
def test_a_decode_worker_fails_mid_stream(fleet, router, undisturbed, blow, params):
    capacity, files = fleet.workers["decode0"].metrics()["disagg_kv_capacity_tokens"], set(Path("/dev/shm").glob("*"))
    resumes = router.metrics().get("disagg_resumes_total{worker_lost}", 0)
    with router.stream(PROMPT, **params) as (response, tokens):
        head, name = list(islice(tokens, 5)), fleet.named(response.headers["x-disagg-decode"])
        fleet.signal(name, blow)
        rest, longest_wait_s = gaps(tokens)
    print(f"the stream paused for {longest_wait_s:.2f} s")
    fleet.signal(name, signal.SIGCONT)
    assert head + rest == undisturbed(PROMPT, **params)
    assert router.metrics()["disagg_resumes_total{worker_lost}"] == resumes + 1
    fleet.restore(router)
    assert fleet.workers[name].metrics()["disagg_kv_capacity_tokens"] == capacity
    assert not {
        path for path in set(Path("/dev/shm").glob("*")) - files if "disagg" in path.name or "torch" in path.name
    }


def test_a_prefill_worker_dies_and_returns_at_the_same_address_as_a_new_worker(fleet, router, undisturbed):
    def pools_mapped(name):
        return Path(f"/proc/{fleet.workers[name].info.pid}/maps").read_text().count("memfd:disagg-kv")

    old, long_prompt = fleet.workers["prefill0"], random_prompt(900)
    decoder = fleet.named(router.post(PROMPT, **SHORT).headers["x-disagg-decode"])
    assert pools_mapped(decoder) == 3  # its own pool and host tier, and its peer's pool
    fleet.order("prefill0", "hang")
    with ThreadPoolExecutor(1) as background:
        reply = background.submit(router.post, long_prompt, **SHORT)
        wait_for(lambda: old.metrics()["disagg_kv_blocks{leased}"])
        fleet.signal("prefill0", signal.SIGKILL)
    assert "x-disagg-prefill" not in reply.result().headers
    assert reply.result().json()["choices"][0]["token_ids"] == undisturbed(long_prompt, **SHORT)
    wait_for(lambda: pools_mapped(decoder) == 2)

    fleet.order("prefill0", "")
    fleet.start("prefill0", "--port", old.address.rpartition(":")[2], "--control-port", old.info.control_port)
    fleet.join("prefill0")
    fleet.restore(router)
    response = router.post(PROMPT, cache_salt="new", **SHORT)
    assert old.info.id != response.headers["x-disagg-prefill"] == fleet.workers["prefill0"].info.id
    assert response.json()["choices"][0]["token_ids"] == undisturbed(PROMPT, **SHORT)


def test_a_long_step_is_not_taken_for_a_freeze(fleet, router, undisturbed):
    before = router.metrics()
    with router.stream(PROMPT, **SEEDED) as (response, tokens):
        fleet.order(fleet.named(response.headers["x-disagg-decode"]), "slow")
        seen, longest_wait_s = gaps(tokens)
    assert seen == undisturbed(PROMPT, **SEEDED) and longest_wait_s > 7
    assert all(before.get(name) == value for name, value in router.metrics().items() if "resumes_total" in name)


def test_a_hung_engine_fails_its_health_check_and_loses_its_streams(fleet, router, undisturbed):
    with router.stream(PROMPT, **SEEDED) as (response, tokens):
        name = fleet.named(response.headers["x-disagg-decode"])
        fleet.order(name, "hang")
        assert list(tokens) == undisturbed(PROMPT, **SEEDED)
    assert probe(fleet.workers[name], "/health") == 503
    fleet.order(name, "")
    wait_for(lambda: probe(fleet.workers[name], "/health") == 200)


def test_with_no_worker_left_a_stream_waits_and_then_ends_with_an_error(fleet, router):
    body = {"prompt": PROMPT, "stream": True, "ignore_eos": True, **GREEDY}
    with router.http.stream("POST", "/v1/completions", json=body) as response:
        for name in ("decode0", "decode1"):
            fleet.signal(name, signal.SIGKILL)
        *_, error, done = filter(None, response.iter_lines())
    assert "no decode worker has been ready for 3 s" in json.loads(error[6:])["error"]["message"]
    assert (done, router.http.get("/ready").status_code) == ("data: [DONE]", 503)


def test_sigterm_has_a_worker_finish_what_it_has_and_take_no_more(fleet, router, undisturbed):
    before = router.metrics().get("disagg_resumes_total{worker_lost}")
    with router.stream(PROMPT, **SEEDED) as (response, tokens):
        worker = fleet.workers[name := fleet.named(response.headers["x-disagg-decode"])]
        fleet.order(name, "hang")
        fleet.signal(name, signal.SIGTERM)
        wait_for(lambda: probe(worker, "/ready") == 503)
        assert probe(worker, "/health") == 200
        assert worker.info.id not in {router.post(PROMPT, **SHORT).headers["x-disagg-decode"] for _ in range(4)}
        fleet.order(name, "")
        assert list(tokens) == undisturbed(PROMPT, **SEEDED)
    assert worker.popen.wait(10) == 0
    assert router.metrics().get("disagg_resumes_total{worker_lost}") == before


def test_sigterm_has_a_router_turn_unready_and_finish_its_streams(fleet, router, undisturbed):
    fleet.restore(second := fleet.router())
    with second.stream(PROMPT, **SEEDED) as (response, tokens):
        fleet.order(name := fleet.named(response.headers["x-disagg-decode"]), "hang")
        with socket.create_connection(("127.0.0.1", httpx.URL(second.url).port), timeout=10) as kept:
            kept.sendall(b"GET /health HTTP/1.1\r\nHost: router\r\n\r\n")
            assert kept.recv(4096).endswith(b"ok\n")
            second.process.popen.terminate()
            assert kept.recv(1) == b""
        assert second.http.get("/ready").status_code == second.post(PROMPT).status_code == 503
        fleet.order(name, "")
        assert list(tokens) == undisturbed(PROMPT, **SEEDED)
    assert second.process.popen.wait(10) == 0


def test_overload_is_refused_at_once_and_a_dead_routers_requests_are_dropped(fleet, router, undisturbed):
    fleet.restore(second := fleet.router("--max-queued-requests", 2, "--remote-prefill", "always"))
    prompts, queued = [random_prompt(200, seed) for seed in range(3)], "disagg_requests_queued"

    def fill(background):
        fleet.order("prefill0", "hang")
        replies = [background.submit(second.tokens, prompts[0], cache_salt=str(time.time()), **SHORT)]
        wait_for(lambda: fleet.workers["prefill0"].metrics()["disagg_backlog_seconds"] > 1)
        time.sleep(0.3)  # for a scrape
        replies += [background.submit(second.tokens, prompt, **SHORT) for prompt in prompts[1:]]
        wait_for(lambda: second.metrics()[queued] == 2)
        return replies

    with ThreadPoolExecutor(3) as background:
        replies = fill(background)
        overlong = "it is not even tokenised " * 1000
        refused = second.post(overlong)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert second.post(overlong, priority=-1).status_code == 400  # it has a claim, but sheds nobody in vain
        for switch in fleet.switches.values():  # what was accepted rejoins the queue, full as it is
            switch.cut()
        fleet.order("prefill0", "")
        assert [reply.result() for reply in replies] == [undisturbed(prompt, **SHORT) for prompt in prompts]
        fleet.restore(second)
        fill(background)
        second.process.popen.kill()
        decoders = [fleet.workers[name] for name in ("decode0", "decode1")]
        wait_for(lambda: not any(worker.metrics()["disagg_requests_waiting"] for worker in decoders), timeout=9)
        fleet.order("prefill0", "")


def test_a_client_that_stops_reading_is_hung_up_on(fleet, router):
    script = "import disagg.router.api.event_stream as g, disagg.cli.main as m; g.CLIENT_TIMEOUT_S = 1; m.main()"
    fleet.restore(second := fleet.router(command=(sys.executable, "-c", script)))
    body = json.dumps({"messages": [{"role": "user", "content": "x"}], "stream": True, "ignore_eos": True, **GREEDY}
                      | {"logprobs": True, "top_logprobs": 20, "max_tokens": 990})  # fmt: skip
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)  # which keeps the kernel's buffers small
        client.connect(("127.0.0.1", httpx.URL(second.url).port))
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: second.metrics()["disagg_requests_total{cancelled}"] == 1)
    second.process.popen.terminate()


@pytest.mark.parametrize("token", [NAN, POISON], ids=["non-finite logits", "an exception"])
def test_a_bad_request_is_tried_a_few_times_and_harms_nothing_else(fleet, router, undisturbed, token):
    def cached():
        router.assert_at_rest()
        return sum(worker.metrics()["disagg_kv_blocks{cached}"] for worker in fleet.workers.values())

    bad, before = [token, *random_prompt(100)], cached()
    failed = router.post(bad)
    assert (failed.status_code, cached() <= before) == (500, True)
    assert "4 tries in a row" in failed.json()["error"]["message"]
    name = json.loads(router.process.log.splitlines()[-1])["request_id"]
    assert all(name in worker.log for worker in fleet.workers.values())
    with ThreadPoolExecutor(8) as background:
        streams = [background.submit(router.tokens, random_prompt(9, seed), **SEEDED) for seed in range(4)]
        assert {reply.status_code for reply in background.map(router.post, [bad] * 8)} == {500}
    assert [stream.result() for stream in streams] == undisturbed.many(
        [(random_prompt(9, s), SEEDED) for s in range(4)]
    )
    assert {probe(worker, "/health") for worker in fleet.workers.values()} == {200}


def test_a_worker_that_keeps_failing_reports_itself_unhealthy(fleet, router, undisturbed):
    def unhealthy_after_a_burst():
        """One request alone may well go to the other worker every time."""
        with ThreadPoolExecutor(8) as threads:
            replies = threads.map(lambda _: router.tokens(PROMPT, cache_salt=os.urandom(4).hex(), **SHORT), range(8))
        assert list(replies) == [undisturbed(PROMPT, **SHORT)] * 8
        return probe(fleet.workers["decode0"], "/health") == 503

    fleet.order("decode0", "raise")
    wait_for(unhealthy_after_a_burst)
    os.kill(fleet.workers["decode0"].info.pid, signal.SIGKILL)
    fleet.workers["decode0"].popen.wait()


def test_a_router_with_another_secret_gets_nowhere(fleet, router):
    stranger = fleet.router(env={"DISAGG_CLUSTER_SECRET": "not what the others have"})
    wait_for(
        lambda: {worker["state"] for worker in stranger.http.get("/cluster").json()["workers"]} == {"incompatible"}
    )
    assert stranger.post(PROMPT).status_code == 503
    stranger.process.popen.terminate()


def test_logs_carry_one_id_through_all_three(fleet, router):
    response = router.post(PRIVATE_TEXT, **SHORT)
    name = response.json()["id"]
    processes = (
        router.process,
        fleet.workers["prefill0"],
        fleet.workers[fleet.named(response.headers["x-disagg-decode"])],
    )
    lines = [json.loads(process.wait_for_log(f".*{name}.*")[0]) for process in processes]
    assert [(line["component"], line["request_id"]) for line in lines] == [
        (c, name) for c in ("router", "prefill", "decode")
    ]
