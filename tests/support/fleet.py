"""A router and workers, each a process that a test may kill, freeze, drain or cut off.

Workers listen on 127.0.0.1. For each, the router is told of another loopback address, where relays listen on the same
ports, so every link to a worker passes through something that can cut it.
"""

import select
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from disagg import LLM, SamplingParams
from tests.support.cluster import COMMAND, Endpoint, Process, reserved_port, wait_for
from tests.support.workers_live import Worker

SECRET = "a secret that every member has"
ENV = {"OMP_NUM_THREADS": "1", "DISAGG_CLUSTER_SECRET": SECRET, "DISAGG_LOG_FORMAT": "json"}


class Switch:
    """Relays for one worker's ports, and for those of its replacements.

    The system picks those ports on 127.0.0.1, so they are free only at an address that nobody else listens on. The
    address is therefore made from the number of a reserved port, which no other switch or worker can have.
    """

    def __init__(self):
        self._listeners, self._peers, self._cut, self._over = {}, {}, threading.Event(), False
        self._reservation = ExitStack()
        port = self._reservation.enter_context(reserved_port())
        self._host = f"127.{port // 256}.{port % 256}.2"
        self._http, self.address = self._listen(port, None), f"{self._host}:{port}"
        threading.Thread(target=self._run, daemon=True).start()

    def lead_to(self, worker):
        http = int(worker.address.rpartition(":")[2])
        ports = {c.laddr.port for c in psutil.Process(worker.info.pid).net_connections() if c.status == "LISTEN"}
        for port in ports - {http} - {listener.getsockname()[1] for listener in self._listeners}:
            self._listen(port, port)
        self._listeners[self._http] = http

    def cut(self):
        """Break every connection. New ones work."""
        self._cut.set()

    def close(self):
        self._over = True

    def _listen(self, port, target):
        listener = socket.create_server((self._host, port))
        self._listeners = self._listeners | {listener: target}
        return listener

    def _run(self):
        while not self._over:
            for end in select.select([*self._listeners, *self._peers], [], [], 0.05)[0]:
                self._accept(end) if end in self._listeners else self._pass_on(end)
            if self._cut.is_set():
                self._cut.clear()
                for end in list(self._peers):
                    self._hang_up(end)
        for end in (*self._listeners, *self._peers, self._reservation):
            end.close()

    def _accept(self, listener):
        near = listener.accept()[0]
        try:
            far = socket.create_connection(("127.0.0.1", self._listeners[listener] or 0), timeout=1)
        except OSError:
            return near.close()
        for end in (near, far):
            end.settimeout(1)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers |= {near: far, far: near}
        return None

    def _pass_on(self, end):
        with suppress(OSError, KeyError):
            if data := end.recv(2**18):
                return self._peers[end].sendall(data)
        return self._hang_up(end)

    def _hang_up(self, end):
        if (other := self._peers.pop(end, None)) is not None:
            del self._peers[other]
            end.close()
            other.close()


class Fleet:
    def __init__(self, stack, model, folder, flags):
        self._stack, self._model, self._folder, self._flags = stack, model, Path(folder), flags
        self.workers, self.switches, self.everyone = {}, {}, []

    def start(self, name, *flags):
        """`name` is a role and a digit."""
        command = sys.executable, "-m", "tests.support.faulty", self._folder / name
        arguments = name[:-1], self._model, "--port", 0, "--device", "cpu", *self._flags, *flags
        self.workers[name] = self._own(Worker(*arguments, command=command, env=ENV, cwd=Path(__file__).parents[2]))

    def join(self, name):
        if name not in self.switches:
            self.switches[name] = Switch()
            self._stack.callback(self.switches[name].close)
        self.switches[name].lead_to(self.workers[name].wait_until_ready())

    def router(self, *flags, env=None, command=COMMAND):
        addresses = [word for switch in self.switches.values() for word in ("--worker", switch.address)]
        process = self._own(Process("router", "--port", 0, *addresses, *flags, env=ENV | (env or {}), command=command))
        endpoint = Endpoint("http://127.0.0.1:" + process.wait_for_log(r"listening on port (\d+)")[1], process)
        self._stack.callback(endpoint.http.close)
        return endpoint

    def order(self, name, fault):
        (self._folder / name).write_text(fault)

    def signal(self, name, number):
        self.workers[name].popen.send_signal(number)

    def named(self, worker_id):
        return next(name for name, worker in self.workers.items() if worker.info.id == worker_id)

    def restore(self, endpoint):
        """Replace the dead, and wait until the router has all of them."""
        dead = [name for name, worker in self.workers.items() if worker.popen.poll() is not None]
        for name in dead:
            self.order(name, "")
            self.start(name)
        for name in dead:
            self.join(name)
        wanted = {worker.info.id for worker in self.workers.values()}
        wait_for(lambda: {w["id"] for w in endpoint.workers()} == wanted and endpoint.http.get("/ready").is_success, 60)

    def _own(self, process):
        self.everyone.append(self._stack.enter_context(process))
        return process


@contextmanager
def start_fleet(model, folder, names, *flags):
    with ExitStack() as stack:
        fleet = Fleet(stack, model, folder, flags)
        for name in names:
            fleet.start(name)
        for name in names:
            fleet.join(name)
        yield fleet


class Undisturbed:
    """What a reply is when nothing goes wrong: the offline engine's, in float32."""

    def __init__(self, model, **settings):
        self._llm = LLM(model, device="cpu", num_kv_blocks=1024, enable_prefix_caching=False, **settings)

    def __call__(self, prompt, **params):
        return self.many([(prompt, params)])[0]

    def many(self, requests):
        params = [SamplingParams(**{"temperature": 0, "ignore_eos": True} | fields) for _, fields in requests]
        results = self._llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]
