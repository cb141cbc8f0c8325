"""Real processes, started as a user starts them, on ports that the system picks."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = (sys.executable, "-m", "disagg")
_SCRAPER = httpx.Client(timeout=30)
SMALL = ("--num-kv-blocks", 256, "--max-num-batched-tokens", 64, "--max-num-seqs", 16)


def wait_for(condition, timeout=30, pause=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def reserved_port():
    """A port for a program that cannot pick one itself. The system gives it to nobody else while the block runs.

    Linux passes over a bound port when it picks one, but lets a server bind it by number as long as nobody listens.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def read_metrics(url):
    """Samples by name, as in `name` or `name{label value}`."""
    families = text_string_to_metric_families(_SCRAPER.get(url).text)
    return {
        sample.name + "".join(f"{{{value}}}" for value in sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


class Process:
    def __init__(self, *arguments, command=COMMAND, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.popen = self._start([*map(str, (*command, *arguments))], os.environ | (env or {}), cwd)

    def _start(self, command, env, cwd):
        return subprocess.Popen(command, stdout=self._log, stderr=subprocess.STDOUT, env=env, cwd=cwd)

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def wait_for_log(self, pattern, timeout=300):
        def search():
            alive = self.popen.poll() is None
            found = re.search(pattern, self.log)
            assert found or alive, self.log
            return found

        return wait_for(search, timeout)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(self.popen.pid).children() if self.popen.poll() is None else []
        self.popen.send_signal(signal.SIGCONT)
        self.popen.send_signal(signal.SIGINT)
        try:
            self.popen.wait(30)
        finally:
            self.popen.kill()
        psutil.wait_procs(family, timeout=10)
        if kind:
            print(self.log)
        self._log.close()


class Endpoint:
    def __init__(self, url, process):
        self.url, self.process = url, process
        self.http = httpx.Client(base_url=url, timeout=300, limits=httpx.Limits(max_connections=None))

    def post(self, prompt, **fields):
        return self.http.post("/v1/completions", json=_body(prompt, fields))

    def tokens(self, prompt, **fields):
        return self.post(prompt, **fields).raise_for_status().json()["choices"][0]["token_ids"]

    @contextmanager
    def stream(self, prompt, **fields):
        """The response, and its tokens as they come."""
        with self.http.stream("POST", "/v1/completions", json=_body(prompt, fields | {"stream": True})) as response:
            response.raise_for_status()
            events = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
            yield response, (json.loads(event)["choices"][0]["token_ids"][0] for event in events)

    def workers(self, role=None):
        listed = self.http.get("/cluster").json()["workers"]
        return [worker for worker in listed if worker["state"] == "ready" and role in (None, worker["role"])]

    def metrics(self, role=None):
        return read_metrics(self.workers(role)[0]["metrics_url"] if role else f"{self.url}/metrics")

    def assert_at_rest(self):
        def at_rest(worker):
            metrics = read_metrics(worker["metrics_url"])
            busy = ("requests_waiting", "requests_running", "kv_blocks{active}", "kv_blocks{leased}")
            return not any(metrics[f"disagg_{name}"] for name in busy)

        assert self.workers()
        wait_for(lambda: all(map(at_rest, self.workers())), timeout=15)


def _body(prompt, fields):
    return {"prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True, **fields}


@contextmanager
def serve(model, *flags, dtype="float32", **options):
    with Process("serve", model, "--port", 0, "--dtype", dtype, *flags, **options) as process:
        endpoint = Endpoint(process.wait_for_log(r"Serving .* at (http://\S+)/v1")[1], process)
        with endpoint.http:
            yield endpoint
        assert "Traceback" not in process.log
