"""Workers started one by one, and a stand-in router that pairs them as it likes."""

import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import msgspec
import zmq

from disagg.protocol.identity import WorkerInfo
from disagg.protocol.messages import Heartbeat, Peer, Start, Tokens, decode, encode
from disagg.protocol.sampling import SamplingParams
from tests.support.cluster import Process, read_metrics
from tests.support.devices import ON_GPU
from tests.support.warm import Forked


class Worker(Process):
    def _start(self, command, env, cwd):
        if ON_GPU or command[1] != "-m":  # CUDA does not survive a fork
            return super()._start(command, env, cwd)
        return Forked(command, self._log.name, env, cwd)

    def wait_until_ready(self):
        self.address = "127.0.0.1:" + self.wait_for_log(r"ready on port (\d+)")[1]
        self.info = msgspec.json.decode(httpx.get(f"http://{self.address}/info").content, type=WorkerInfo)
        self.peer = Peer(self.info.id, "127.0.0.1", self.info.control_port)
        return self

    def metrics(self):
        return read_metrics(f"http://{self.address}/metrics")

    def received_bytes(self):
        return sum(size for name, size in self.metrics().items() if "received_bytes_total" in name)

    def generate(self, prompt, prefill=None, salt=None, **params):
        """Its `Token`s. `first_token_s` is then the time to the first."""
        params = SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | params)
        name, tokens = f"{threading.get_ident()}/{time.monotonic()}", []
        start = encode(Start(name, self.info.card.job(prompt, params, salt or name), prefill))
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.connect(f"tcp://127.0.0.1:{self.info.control_port}")
            socket.send(encode(Heartbeat([])))
            assert socket.poll(30_000), self.log
            began = time.perf_counter()
            socket.send(start)
            while not (tokens and tokens[-1].finish_reason):
                assert time.perf_counter() - began < 120, self.log
                if not socket.poll(1000):
                    socket.send(encode(Heartbeat([name])))
                elif isinstance(message := decode(socket.recv()), Tokens):
                    self.first_token_s = self.first_token_s if tokens else time.perf_counter() - began
                    tokens += message.tokens
                    socket.send(encode(Heartbeat([name])))
        return tokens


@contextmanager
def start_workers(commands, *flags, **options):
    with ExitStack() as stack:
        started = {
            name: stack.enter_context(Worker(*words, "--port", 0, *flags, **options))
            for name, words in commands.items()
        }
        yield {name: worker.wait_until_ready() for name, worker in started.items()}


def ids(tokens):
    return [token.sample.token for token in tokens]
