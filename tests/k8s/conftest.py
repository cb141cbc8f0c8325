"""A real kubelet, in a network namespace of its own. It needs root and cgroups v1: `make test-k8s`."""

import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.k8s.release import IMAGE, KEY, LAB, ROOT, Release, inside
from tests.released.source import check_out_release
from tests.support.checkpoints import SMOL


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    return check_out_release(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def lab(released_source):
    """The images have this environment's release of torch. TORCH_INDEX may name where to get its CPU build."""
    if os.getuid() != 0:
        pytest.skip("needs root")
    torch = f"TORCH=torch=={version('torch').partition('+')[0]}", f"TORCH_INDEX={os.environ.get('TORCH_INDEX', '')}"
    subprocess.run([LAB / "images.sh", ROOT, released_source, *torch, "EXTRAS="], check=True)
    try:
        for script in ("cp-up.sh", "node-up.sh"):
            subprocess.run([LAB / script], check=True)
        yield
    finally:
        subprocess.run([LAB / "down.sh"])


@pytest.fixture
def release(lab, tmp_path):
    snapshot = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    pod = {"env": [{"name": "OMP_NUM_THREADS", "value": "1"}]}
    values = {
        "model": f"/models/snapshots/{snapshot.name}",
        "weightsVolume": {"hostPath": {"path": str(snapshot.parents[1])}},
        "offline": True,
        "image": {"repository": IMAGE.partition(":")[0], "tag": IMAGE.partition(":")[2], "pullPolicy": "Never"},
        "engineArgs": ["--max-model-len=256", "--num-kv-blocks=64", "--max-num-batched-tokens=32", "--max-num-seqs=4"],
        "remotePrefill": "always",
        "secrets": {"apiKey": {"value": KEY}},
        "router": pod | {"replicas": 1},
        "prefill": pod,
        "decode": pod,
    }
    release = Release(values, tmp_path)
    yield release
    print(inside("kubectl", "get", "pods"))
    release.uninstall()
