"""The chart on a real kubelet, in a network namespace of its own. It needs root and cgroups v1: `make test-k8s`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import SMOL
from tests.support.cluster import Process, wait_for

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="needs root")

ROOT, LAB = Path(__file__).parents[2], Path(__file__).parent / "lab"
INSIDE = "bash", "-c", f'. {LAB}/env.sh; exec ip netns exec $NS "$@"', "-"
RELEASE = "r" * 53
WAIT = "--wait", "--timeout", "5m"


def inside(*command):
    done = subprocess.run([*INSIDE, *map(str, command)], capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def get(*what):
    return json.loads(inside("kubectl", "get", *what, "--output", "json"))


def pods(component):
    found = get("pods", "--selector", f"app.kubernetes.io/component={component}")["items"]
    return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"])


def settle(**counts):
    def is_settled(component, count):
        ready = [
            all(c["ready"] for c in pod["status"].get("containerStatuses", [{"ready": False}]))
            for pod in pods(component)
        ]
        return ready == [True] * count

    wait_for(lambda: all(is_settled(*pair) for pair in counts.items()), 300, pause=2)


@pytest.fixture(scope="module")
def lab():
    try:
        for script in (["cp-up.sh"], ["images.sh", sys.executable, ROOT], ["node-up.sh"]):
            subprocess.run([LAB / script[0], *script[1:]], check=True)
        yield
        print(inside("kubectl", "get", "pods"))
    finally:
        subprocess.run([LAB / "down.sh"])


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    snapshot = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    folders = dict(enumerate({"/usr", sys.base_prefix, sys.prefix, str(ROOT)}))
    pod = {
        "volumes": [{"name": f"host{n}", "hostPath": {"path": path}} for n, path in folders.items()],
        "volumeMounts": [{"name": f"host{n}", "mountPath": path, "readOnly": True} for n, path in folders.items()],
        "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
    }
    values = {
        "model": f"/models/snapshots/{snapshot.name}",
        "weightsVolume": {"hostPath": {"path": str(snapshot.parents[1])}},
        "offline": True,
        "image": {"repository": "localhost/base", "tag": "1", "pullPolicy": "Never"},
        "device": "cpu",
        "engineArgs": ["--max-model-len=256", "--num-kv-blocks=64", "--max-num-batched-tokens=32", "--max-num-seqs=4"],
        "remotePrefill": "always",
        "secrets": {"apiKey": {"value": "key"}},
        "router": pod | {"replicas": 1},
        "prefill": pod,
        "decode": pod,
    }
    (path := tmp_path_factory.mktemp("values") / "values.json").write_text(json.dumps(values))
    return path


def test_no_stream_fails_while_pods_scale_die_upgrade_and_roll_back(lab, values):
    def helm(verb, *settings):
        sets = [word for setting in settings for word in ("--set", setting)]
        return inside("helm", verb, RELEASE, ROOT / "helm/disagg", "--values", values, *sets, *WAIT)

    def stage(name, **counts):
        """Waits for the Pods, and then for a whole stream that has begun since."""
        settle(**counts)
        done = len(client.log.splitlines())
        wait_for(lambda: len(client.log.splitlines()) >= done + 3, 120)
        print(f"{time.monotonic() - began:4.0f} s: {name}, {done} streams", flush=True)

    began = time.monotonic()
    assert "curl http://127.0.0.1:8000/v1/chat/completions" in helm("install")
    inside("helm", "test", RELEASE)
    secret, address = get("secret", RELEASE)["data"], get("service", RELEASE)["spec"]["clusterIP"]
    with Process(
        sys.executable, Path(__file__).with_name("streams.py"), f"http://{address}:8000", command=INSIDE
    ) as client:
        stage("installed", router=1, prefill=1, decode=1)
        helm("upgrade", "router.replicas=2", "prefill.replicas=2", "decode.replicas=2")
        stage("scaled up", router=2, prefill=2, decode=2)
        for role in ("prefill", "decode"):
            inside("kubectl", "delete", "pod", pods(role)[0]["metadata"]["name"], "--grace-period", 1)
        stage("deleted two Pods", prefill=2, decode=2)
        helm("upgrade")
        stage("scaled down", router=1, prefill=1, decode=1)
        before = [pods(component)[0]["metadata"]["uid"] for component in ("router", "prefill", "decode")]
        helm("upgrade", "drainSeconds=100", "prefill.extraArgs={--block-size=32}", "decode.extraArgs={--block-size=32}")
        stage("upgraded to blocks that old workers cannot take", router=1, prefill=1, decode=1)
        assert not {pod["metadata"]["uid"] for pod in get("pods")["items"]} & set(before)
        inside("helm", "rollback", RELEASE, *WAIT)
        stage("rolled back", router=1, prefill=1, decode=1)
        streams = [json.loads(line) for line in client.log.splitlines()]
    assert get("secret", RELEASE)["data"] == secret
    assert [stream for stream in streams if "error" in stream] == []
    assert len({stream["text"] for stream in streams}) == 1 and "Paris" in streams[0]["text"]
    assert len({stream["decode"] for stream in streams}) >= 4 and streams[-1]["prefill"]
