"""Components started one by one, as on several machines."""

import threading
from contextlib import closing, contextmanager

import pytest
import zmq
from msgspec.structs import replace

from disagg.protocol.messages import Welcome, decode, encode
from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, Endpoint, Process, wait_for
from tests.support.relay import Relay, by_way_of, tcp_port
from tests.support.workers_live import ids, start_workers

PROMPT = random_prompt(150)


@pytest.fixture(scope="module")
def workers(checkpoints):
    """Dummy weights, in all but the stranger."""
    dummy = (checkpoints("deepseek_v3"), "--load-format", "dummy")
    commands = {
        "decode": ("decode", *dummy),
        "prefill": ("prefill", *dummy),
        "stranger": ("prefill", checkpoints("deepseek_v3"), "--block-size", 32),
    }
    with start_workers(commands, "--dtype", "float32", *SMALL) as started:
        yield started


def reply(workers, prefill):
    tokens = workers["decode"].generate(PROMPT, prefill, temperature=1.0, seed=1)
    return tokens[0].origin.prefill_worker, ids(tokens)


@contextmanager
def through_a_relay(prefill):
    """The prefill worker at another control port, where it offers TCP alone, by way of a relay."""
    relays, over = [], threading.Event()

    def forward(front, back):
        caller, poller = None, zmq.Poller()
        for socket in (front, back):
            poller.register(socket, zmq.POLLIN)
        while not over.is_set():
            ready = dict(poller.poll(50))
            if front in ready:
                caller, frame = front.recv_multipart()
                back.send(frame)
            if back in ready:
                if isinstance(message := decode(back.recv()), Welcome):
                    (export,) = message.exports
                    relays[:] = relays or [Relay(tcp_port(export))]
                    message = replace(message, exports=[by_way_of(relays[0], export)])
                front.send_multipart([caller, encode(message)])

    with zmq.Context() as context, context.socket(zmq.ROUTER) as front, context.socket(zmq.DEALER) as back:
        front.linger = back.linger = 0
        front.bind("tcp://127.0.0.1:0")
        peer = replace(prefill.peer, control_port=int(front.last_endpoint.rpartition(b":")[2]))
        back.connect(f"tcp://127.0.0.1:{prefill.peer.control_port}")
        thread = threading.Thread(target=forward, args=(front, back))
        thread.start()
        try:
            yield peer, relays
        finally:
            over.set()
            thread.join()


def test_dummy_weights_are_the_same_in_every_worker(workers):
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.connect(f"tcp://127.0.0.1:{workers['decode'].peer.control_port}")
        socket.send(b"not a message")
    assert reply(workers, workers["prefill"].peer) == (workers["prefill"].info.id, reply(workers, None)[1])
    workers["decode"].wait_for_log(r"KV from prefill-\w+ comes by ")


def test_a_peer_that_differs_is_refused_with_the_reasons(workers):
    assert reply(workers, workers["stranger"].peer) == reply(workers, None)
    workers["decode"].wait_for_log("other weights .*block_size 32, not 16: give both the same --block-size")
    workers["stranger"].wait_for_log("other weights .*block_size 16, not 32")
    assert workers["stranger"].metrics()["disagg_prompt_tokens_total{computed}"] == 0


def test_of_1000_tokens_of_which_912_are_held_under_11_percent_move(workers):
    decode, prefill, prompt, sizes = workers["decode"], workers["prefill"].peer, random_prompt(1000), []
    for tokens in (prompt, [*prompt[:912], 300, *random_prompt(87)]):
        before = decode.received_bytes()
        assert ids(decode.generate(tokens, prefill, salt="shared")) == ids(decode.generate(tokens))
        sizes.append((decode.received_bytes() - before) / decode.info.identity.layouts[0].block_bytes)
    assert sizes == [63, 6]


@pytest.mark.parametrize("fault", ["flip", "cut", "stall"])
def test_a_damaged_transfer_ends_in_a_local_prefill_and_the_right_tokens(workers, fault):
    expected = reply(workers, None)[1]
    with through_a_relay(workers["prefill"]) as (peer, relays):
        assert reply(workers, peer) == (peer.id, expected)
        with closing(relays[0]) as relay:
            relay.fault = fault
            assert reply(workers, peer) == (None, expected)
    for name, held in (("decode", "active"), ("prefill", "leased")):
        wait_for(lambda name=name, held=held: workers[name].metrics()[f"disagg_kv_blocks{{{held}}}"] == 0)


def test_a_router_learns_the_model_from_its_workers_and_passes_over_the_stranger(workers):
    flags = [word for process in workers.values() for word in ("--worker", process.address)]
    with Process("router", "--port", 0, "--remote-prefill", "always", *flags) as router:
        cluster = Endpoint("http://127.0.0.1:" + router.wait_for_log(r"listening on port (\d+)")[1], router)
        wait_for(lambda: cluster.http.get("/ready").is_success and len(cluster.workers()) == 2)
        assert {cluster.post("text").headers["x-disagg-prefill"] for _ in range(4)} == {workers["prefill"].info.id}
        stranger = cluster.http.get("/cluster").json()["workers"][2]
        assert stranger["state"] == "incompatible" and "--block-size" in stranger["problem"]
