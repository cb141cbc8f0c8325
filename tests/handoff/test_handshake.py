"""Components started one by one, as on several machines."""

from contextlib import ExitStack

import httpx
import msgspec
import pytest
import zmq

from disagg.protocol.identity import WorkerInfo
from disagg.protocol.messages import Peer, Start, Tokens, decode, encode
from disagg.protocol.sampling import SamplingParams
from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, Endpoint, Process, read_metrics, wait_for


@pytest.fixture(scope="module")
def workers(checkpoints):
    """Dummy weights, in all but the stranger."""
    dummy = (checkpoints("deepseek_v3"), "--load-format", "dummy")
    commands = {
        "decode": ("decode", *dummy),
        "prefill": ("prefill", *dummy),
        "stranger": ("prefill", checkpoints("deepseek_v3"), "--block-size", 32),
    }
    with ExitStack() as stack:
        started = {
            name: stack.enter_context(Process(*c, "--port", 0, "--dtype", "float32", *SMALL))
            for name, c in commands.items()
        }
        for process in started.values():
            process.address = "127.0.0.1:" + process.wait_for_log(r"ready on port (\d+)")[1]
            process.info = msgspec.json.decode(httpx.get(f"http://{process.address}/info").content, type=WorkerInfo)
        yield started


def attempt(workers, name, prefill):
    """Act as a router that pairs the decode worker with whom it likes."""
    info = workers["decode"].info
    job = info.card.job(random_prompt(40), SamplingParams(seed=1, max_tokens=8, ignore_eos=True), cache_salt=name)
    peer = prefill and Peer(workers[prefill].info.id, "127.0.0.1", workers[prefill].info.control_port)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(f"tcp://127.0.0.1:{info.control_port}")
        socket.send(b"not a message")
        socket.send(encode(Start(name, job, peer)))
        tokens = []
        while len(tokens) < 8:
            message = decode(socket.recv())
            tokens += message.tokens if isinstance(message, Tokens) else []
    return tokens[0].origin.prefill_worker, [token.sample.token for token in tokens]


def test_dummy_weights_are_the_same_in_every_worker(workers):
    assert attempt(workers, "remote", "prefill") == (workers["prefill"].info.id, attempt(workers, "local", None)[1])


def test_a_peer_that_differs_is_refused_with_the_reasons(workers):
    assert attempt(workers, "refused", "stranger") == attempt(workers, "alone", None)
    workers["decode"].wait_for_log("other weights .*block_size 32, not 16: give both the same --block-size")
    workers["stranger"].wait_for_log("other weights .*block_size 16, not 32")
    assert read_metrics(f"http://{workers['stranger'].address}/metrics")["disagg_prompt_tokens_total{computed}"] == 0


def test_a_router_learns_the_model_from_its_workers_and_passes_over_the_stranger(workers):
    flags = [word for process in workers.values() for word in ("--worker", process.address)]
    with Process("router", "--port", 0, *flags) as router:
        cluster = Endpoint("http://127.0.0.1:" + router.wait_for_log(r"listening on port (\d+)")[1], router)
        wait_for(lambda: cluster.http.get("/ready").is_success and len(cluster.workers()) == 2)
        assert {cluster.post("text").headers["x-disagg-prefill"] for _ in range(4)} == {workers["prefill"].info.id}
        stranger = cluster.http.get("/cluster").json()["workers"][2]
        assert stranger["state"] == "incompatible" and "--block-size" in stranger["problem"]
