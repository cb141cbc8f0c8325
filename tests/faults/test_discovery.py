"""A real router and real workers, found through the real client from a stand-in for the API server."""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from tests.support.cluster import SMALL, Endpoint, Process, wait_for
from tests.support.workers_live import start_workers

RELISTING_OFTEN = (
    "from disagg.router.cluster import discovery as d; d.RELIST_S = 2; from disagg.cli.main import main; main()"
)


def pod(name, port, ip="127.0.0.1", phase="Running"):
    ports = [{"name": "control", "containerPort": 1}, {"name": "http", "containerPort": int(port)}]
    spec, status = {"containers": [{"name": "worker", "ports": ports}]}, {"podIP": ip, "phase": phase}
    return {"kind": "Pod", "metadata": {"name": name, "resourceVersion": "1"}, "spec": spec, "status": status}


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = parse_qs(url.query)
        assert (url.path, query["labelSelector"]) == ("/api/v1/namespaces/mine/pods", ["app=x"])
        self.send_response(status := server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if status != 200:
            server.refusals += 1
            self._write({"kind": "Status", "code": status})
        elif "watch" not in query:
            server.events = queue.Queue()
            self._write({"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": list(server.pods.values())})
            server.lists += 1
        else:
            timer = threading.Timer(int(query["timeoutSeconds"][0]), (events := server.events).put, [None])
            timer.daemon = True
            timer.start()
            for event in iter(events.get, None):
                self._write(event)
        self.wfile.write(b"0\r\n\r\n")

    def _write(self, content):
        line = json.dumps(content).encode() + b"\n"
        self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.pods, server.events, server.status, server.lists, server.refusals = {}, queue.Queue(), 200, 0, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "mine"}}],
            "current-context": "c",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        server.env = {"KUBECONFIG": str(tmp_path / "config")}
        yield server
        server.shutdown()


def tell(api, kind, pod):
    api.pods.pop(pod["metadata"]["name"]) if kind == "DELETED" else api.pods.update({pod["metadata"]["name"]: pod})
    api.events.put({"type": kind, "object": pod})


@pytest.fixture(scope="module")
def workers(checkpoints):
    commands = dict.fromkeys("ab", ("decode", checkpoints("llama"), "--wait-for-router"))
    with start_workers(commands, *SMALL, env={"OMP_NUM_THREADS": "1"}) as started:
        yield started


def pods_of(workers):
    return [pod(name, worker.address.rpartition(":")[2]) for name, worker in workers.items()]


def endpoint_of(process):
    return Endpoint("http://127.0.0.1:" + process.wait_for_log(r"listening on port (\d+)")[1], process)


def states(router):
    return {worker["address"]: worker["state"] for worker in router.http.get("/cluster").json()["workers"]}


def test_workers_come_and_go_with_their_pods_through_every_trouble_of_the_watch(api, workers):
    (a, b), (first, second) = pods_of(workers), (worker.address for worker in workers.values())
    api.pods = {"a": a, "unplaced": pod("unplaced", 1, ip=None), "ended": pod("ended", 2, phase="Failed")}
    with Process("router", "--port", 0, "--worker-selector", "app=x", env=api.env) as process:
        router = endpoint_of(process)
        wait_for(lambda: states(router) == {first: "ready"} and router.http.get("/ready").is_success, 60)
        assert [httpx.get(f"http://{address}/ready").status_code for address in (first, second)] == [200, 503]

        with router.stream([1, 2, 3], max_tokens=900) as (_, tokens):
            head = list(islice(tokens, 3))
            tell(api, "ADDED", b)
            tell(api, "DELETED", a)
            assert len(head + list(tokens)) == 900
        wait_for(lambda: states(router) == {second: "ready"})
        assert api.lists == 1 and not any(count for name, count in router.metrics().items() if "resumes_total" in name)

        api.pods["a"] = a  # while the watch had fallen behind
        api.events.put({"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "too old"}})
        wait_for(lambda: states(router) == {first: "ready", second: "ready"})

        api.status = 503
        api.events.put(None)
        wait_for(lambda: api.refusals >= 2)
        assert len(router.tokens([1], max_tokens=2)) == 2 and len(states(router)) == 2
        del api.pods["b"]
        api.status = 200
        wait_for(lambda: states(router) == {first: "ready"})
        assert "Traceback" not in process.log


def test_a_pod_whose_end_was_missed_goes_at_the_next_listing(api, workers):
    api.pods, command = {"a": pods_of(workers)[0]}, (sys.executable, "-c", RELISTING_OFTEN)
    with Process("router", "--port", 0, "--worker-selector", "app=x", env=api.env, command=command) as process:
        router = endpoint_of(process)
        wait_for(lambda: states(router))
        api.pods.clear()
        wait_for(lambda: not states(router))


@pytest.mark.parametrize(("status", "message"), [(403, "allow it to list and watch"), (None, "or a kubeconfig")])
def test_a_router_that_cannot_see_pods_says_why(api, status, message, tmp_path):
    api.status, env = status, api.env if status else {"KUBECONFIG": str(tmp_path / "none")}
    with Process("router", "--port", 0, "--worker-selector", "app=x", env=env) as process:
        assert process.popen.wait(60) == 1 and message in process.log and "Traceback" not in process.log
