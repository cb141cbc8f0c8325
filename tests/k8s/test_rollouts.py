"""Everything that is done to a release, under constant streaming."""

import json
import sys
import time
from contextlib import contextmanager

from tests.k8s import streams
from tests.k8s.release import CHART, IMAGE, INSIDE, KEY, NAME, RELEASED_IMAGE, get, inside, kill, pods, settle
from tests.support.cluster import Process, wait_for

# Workers ask for a GPU each and roll as GPU workers do, but the last --device wins, and the node's GPUs are a number.
ON_CPU = "prefill.extraArgs[0]=--device=cpu", "decode.extraArgs[0]=--device=cpu"
OTHER_BLOCKS = "prefill.extraArgs[1]=--block-size=32", "decode.extraArgs[1]=--block-size=32"


def set_gpus(count):
    patch = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
    inside("kubectl", "patch", "node", "node1", "--subresource", "status", "--patch", patch)
    wait_for(lambda: get("node", "node1")["status"]["allocatable"].get("nvidia.com/gpu") == str(count), 60, pause=1)


def counted(metric):
    """The sum of a counter over all routers."""
    pages = [inside("curl", "--silent", f"http://{pod['status']['podIP']}:8000/metrics") for pod in pods("router")]
    lines = "".join(pages).splitlines()
    return sum(float(line.split()[1]) for line in lines if line.startswith(metric))


class Traffic:
    """What a client that streams without a pause, and never retries, has reported."""

    def __init__(self, client):
        self._client, self._began = client, time.monotonic()

    def events(self, kind, **facts):
        told = map(json.loads, self._client.log.splitlines())
        return [event for event in told if event.items() >= ({"event": kind} | facts).items()]

    def await_next(self, kind, **facts):
        seen = len(self.events(kind, **facts))
        return wait_for(lambda: self.events(kind, **facts)[seen:], 180, pause=0.1)[0]

    def stage(self, name, **counts):
        """Wait for the Pods, and then for a whole stream that has begun since, and return that stream."""
        settle(**counts)
        self.await_next("began", length=streams.SHORT)
        stream = self.await_next("ended", length=streams.SHORT)
        print(f"{time.monotonic() - self._began:4.0f} s: {name}, {len(self.events('ended'))} streams", flush=True)
        assert self.events("failed") == []
        return stream

    def assert_every_reply_was_the_same(self):
        self.await_next("ended", length=streams.LONG)
        assert self.events("failed") == []
        (short,), (long,) = ({e["text"] for e in self.events("ended", length=n)} for n in (streams.SHORT, streams.LONG))
        assert "Paris" in short and long.startswith(short)


@contextmanager
def streaming(release, *model):
    with Process(sys.executable, streams.__file__, release.url, KEY, *model, command=INSIDE) as client:
        yield Traffic(client)


def test_no_stream_fails_in_an_upgrade_from_the_last_release(release, released_source):
    def images():
        return {pod["spec"]["containers"][0]["image"] for pod in get("pods")["items"]}

    set_gpus(4)
    sizes, counts = (*ON_CPU, "decode.replicas=2", "drainSeconds=100"), {"router": 1, "prefill": 1, "decode": 2}
    release.chart = released_source / "helm" / "disagg"
    release.install(*sizes, f"image.repository={RELEASED_IMAGE.partition(':')[0]}")
    with streaming(release) as traffic:
        assert traffic.stage("installed the release", **counts)["prefill"] and images() == {RELEASED_IMAGE}
        release.chart = CHART
        release.upgrade(*sizes)
        assert traffic.stage("upgraded", **counts)["prefill"] and images() == {IMAGE}
        traffic.assert_every_reply_was_the_same()


def test_no_stream_fails_while_pods_scale_die_upgrade_and_roll_back(release):
    def uids():
        return {pod["metadata"]["uid"] for pod in get("pods")["items"]}

    set_gpus(4)
    release.install(*ON_CPU)
    secret = get("secret", NAME)["data"]
    with streaming(release) as traffic:
        stage = traffic.stage
        assert stage("installed", router=1, prefill=1, decode=1)["prefill"]
        release.upgrade(*ON_CPU, "router.replicas=2", "prefill.replicas=2", "decode.replicas=2")
        stage("scaled up", router=2, prefill=2, decode=2)

        hosts = {worker["id"]: worker["address"].partition(":")[0] for worker in release.workers()}
        names = {pod["status"]["podIP"]: pod["metadata"]["name"] for pod in pods("prefill") + pods("decode")}
        stream = traffic.await_next("began", length=streams.LONG)
        doomed = [names[hosts[stream[role]]] for role in ("prefill", "decode")]
        kill(doomed[1])  # even the shortest grace period would let the stream move, and it would not have to resume
        inside("kubectl", "delete", "pod", *doomed, "--grace-period", 1)
        stage("deleted both Pods of a stream", prefill=2, decode=2)
        assert counted("disagg_resumes_total") >= 1

        release.upgrade(*ON_CPU, "decode.replicas=2")
        stage("scaled routers and prefill down", router=1, prefill=1, decode=2)
        set_gpus(3)  # none to spare
        before = uids()
        release.upgrade(*ON_CPU, *OTHER_BLOCKS, "decode.replicas=2", "drainSeconds=100")
        assert stage("upgraded to blocks that old workers cannot take", router=1, prefill=1, decode=2)["prefill"]
        assert not before & (upgraded := uids())
        release.roll_back()
        assert stage("rolled back", router=1, prefill=1, decode=2)["prefill"] and not upgraded & uids()

        release.upgrade(*ON_CPU, "prefill.replicas=0")
        assert not stage("scaled down to one colocated worker", router=1, prefill=0, decode=1)["prefill"]
        traffic.assert_every_reply_was_the_same()
    assert get("secret", NAME)["data"] == secret
