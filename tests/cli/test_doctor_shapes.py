"""What `disagg doctor` says of workers with several ranks: which shapes fit, and how fast their all-reduce is."""

import json
import re
import subprocess
import threading

import psutil
import pytest
from transformers import AutoConfig

from disagg.cli.doctor.all_reduce import check_all_reduce
from disagg.cli.doctor.cluster import Cluster
from disagg.cli.doctor.fit import check_fit
from disagg.cli.doctor.shapes import check_shapes
from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings, NodeSettings
from disagg.engine.startup.build import load_share
from disagg.models.families import read_config
from tests.support.checkpoints import GQA, SHAPES, SOFTMAX_MOE
from tests.support.cluster import COMMAND, Process, is_gone, wait_for

SECRET = "0123456789abcdef"
GIB = 2**30


def shapes_of(folder, gpu_bytes=80 * GIB, gpus=8, machines=1, prefill=0, **flags):
    cluster = Cluster(engine := EngineSettings(**flags), prefill, 1, nodes=NodeSettings(nnodes=machines))
    return list(check_shapes(read_config(str(folder), engine), cluster, gpu_bytes, gpus))


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """Kimi K2 in 16 bits, which is quick to outline. It has 1.03e12 parameters, and a latent of 576 in 61 layers."""
    (folder := tmp_path_factory.mktemp("kimi")).joinpath("config.json").write_text(json.dumps(SHAPES["kimi-k2"]))
    return folder


def test_a_model_that_needs_more_machines_is_told_how_many_and_then_has_shapes(kimi):
    flags = {"enable_expert_parallel": True}
    (refusal,) = shapes_of(kimi, machines=2, **flags)
    assert refusal.verdict == "fail" and refusal.advice.startswith("pass --nnodes 4")
    found = shapes_of(kimi, machines=4, **flags)
    common = "--tensor-parallel-size 32 --nnodes 4 --enable-expert-parallel"
    assert [each.advice.removesuffix(" --max-model-len -1") for each in found] == [
        common,
        *(f"{common} --decode-context-parallel-size {size}" for size in (2, 4, 8)),
    ]
    assert [each.figures["kv_bytes_per_token"] for each in found] == [61 * 576 * 2 // size for size in (1, 2, 4, 8)]
    for each in found:
        weights, kv = (
            each.figures["weights_bytes"],
            each.figures["kv_capacity_tokens"] * each.figures["kv_bytes_per_token"],
        )
        assert weights == pytest.approx(2 * 1.03e12 / 32, rel=0.05) and 60 * GIB < weights + kv < 72 * GIB


def test_a_shape_that_is_given_is_checked_alone(kimi):
    flags = {"tensor_parallel_size": 32, "enable_expert_parallel": True, "decode_context_parallel_size": 4}
    prefill, decode = shapes_of(kimi, machines=4, prefill=1, **flags)
    assert (prefill.verdict, decode.verdict) == ("ok", "ok")
    assert "context" not in prefill.advice and "--decode-context-parallel-size 4" in decode.advice
    assert [each.advice for each in shapes_of(kimi, machines=2, **flags)] == ["pass --nnodes 4"]
    assert "nothing for KV" in shapes_of(kimi, 40 * GIB, machines=4, **flags)[0].found
    assert "does not divide" in shapes_of(kimi, machines=4, **flags | {"decode_context_parallel_size": 3})[0].found


def test_only_shapes_that_a_worker_accepts_are_listed(tmp_path):
    AutoConfig.for_model("llama", **GQA).save_pretrained(tmp_path)  # 4 query heads, 2 KV heads and no experts
    assert [each.advice for each in shapes_of(tmp_path, gpus=3, machines=2)] == [
        "--tensor-parallel-size 1",
        "--tensor-parallel-size 2",
        "--tensor-parallel-size 4 --nnodes 2",
        "--tensor-parallel-size 4 --nnodes 2 --decode-context-parallel-size 2",
    ]
    assert "larger GPUs" in shapes_of(tmp_path, GIB)[0].advice
    assert "positions that the model has" in shapes_of(tmp_path, max_model_len=10**6)[0].found


def test_the_fit_has_a_workers_tokens_and_the_weights_of_its_fullest_rank(tmp_path):
    AutoConfig.for_model("mixtral", **SOFTMAX_MOE).save_pretrained(tmp_path)  # 4 ranks hold 1, 2, 1 and 2 experts
    flags = {"device": "cpu", "tensor_parallel_size": 4, "decode_context_parallel_size": 2, "load_format": "dummy"}
    flags |= {"kv_cache_memory_bytes": 2**20, "max_num_seqs": 2, "max_num_batched_tokens": 8}

    def fit(**more):
        engine = EngineSettings(**flags | more)
        return [each.figures for each in check_fit(read_config(str(tmp_path), engine), Cluster(engine, 1, 1))]

    (prefill, decode), (_, whole_experts) = fit(), fit(enable_expert_parallel=True)
    real = load_share(str(tmp_path), EngineSettings(**flags)).cache.capacity_tokens
    assert decode["kv_capacity_tokens"] == 2 * prefill["kv_capacity_tokens"] == real
    assert decode["kv_bytes_per_token"] == 2**20 / real
    expert_bytes = 2 * 3 * 64 * 96 * 4  # in both layers
    assert whole_experts["weights_bytes"] - decode["weights_bytes"] == (2 - 6 / 4) * expert_bytes


@pytest.mark.parametrize(
    ("ranks", "nodes", "secret", "message"),
    [(3, {}, SECRET, "does not divide among"), (2, {"node_rank": 2}, SECRET, "above it"), (2, {}, None, "SECRET")],
)
def test_machines_that_a_worker_would_refuse_are_refused(ranks, nodes, secret, message):
    engine, nodes = EngineSettings(device="cpu", tensor_parallel_size=ranks), NodeSettings(nnodes=2, **nodes)
    with pytest.raises(DisaggError, match=message):
        Cluster(engine, 0, 1, nodes=nodes, secret=secret).workers()


def all_reduce_of(ranks, **more):
    cluster = Cluster(EngineSettings(device="cpu", tensor_parallel_size=ranks), 0, 1, **more)
    return list(check_all_reduce(cluster, cluster.workers()))


def timed_ranks():
    return [
        each
        for each in psutil.Process().children(recursive=True)
        if not is_gone(each) and "timed_rank" in str(each.cmdline())
    ]


def test_the_all_reduce_is_measured_between_real_ranks():
    assert all_reduce_of(1) == []
    (finding,) = all_reduce_of(3)
    assert finding.verdict == "ok" and finding.figures["ranks"] == 3, finding
    # The bus bandwidth counts the 2 * 2 / 3 of the tensor that each of three ranks sends.
    milliseconds = float(re.search(r"([\d,.]+) ms for 8 MiB", finding.found)[1].replace(",", ""))
    assert finding.figures["bus_gbps"] == pytest.approx(4 / 3 * 2**23 * 8 / milliseconds / 1e6, rel=0.01)
    assert re.search(r"--intra-node-latency-us \d+ --intra-node-gbps [\d.]+$", finding.advice)


def test_a_rank_that_dies_is_a_finding():
    threading.Thread(target=lambda: wait_for(timed_ranks)[0].kill()).start()
    (finding,) = all_reduce_of(2)
    assert finding.verdict == "fail" and "crashed" in finding.found


def test_a_machine_that_never_joins_is_a_finding(monkeypatch, master_port):
    monkeypatch.setattr("disagg.cli.doctor.all_reduce._JOIN_S", 0.2)
    (finding,) = all_reduce_of(2, nodes=NodeSettings(nnodes=2, master_port=master_port), secret=SECRET)
    assert (finding.verdict, finding.found) == ("fail", "a machine did not join")


@pytest.mark.slow
def test_doctor_on_each_machine_measures_the_all_reduce_across_them(master_port):
    flags = "doctor", "--device", "cpu", "--port", 0, "--nnodes", 2, "--master-port", master_port

    def other(ranks=4, secret=SECRET):
        command = map(str, (*COMMAND, *flags, "-tp", ranks, "--node-rank", 1, "--cluster-secret", secret))
        return subprocess.run(list(command), capture_output=True, text=True, timeout=300)

    with Process(*flags, "-tp", 4, "--json", env={"DISAGG_CLUSTER_SECRET": SECRET}) as first:
        first.wait_for_log("Waiting up to")
        stranger, mistaken, second = other(secret=SECRET[::-1]), other(ranks=2), other()
        assert first.popen.wait(60) == 0
        finding = json.loads(first.log[first.log.index("{") :])["findings"][-1]
    assert stranger.returncode == 1 and "the same DISAGG_CLUSTER_SECRET" in stranger.stdout
    assert mistaken.returncode == 1 and "has --tensor-parallel-size 2, but the first has 4" in mistaken.stdout
    assert second.returncode == 0 and re.search(r"ok +all-reduce .*took part", second.stdout), second.stdout
    assert finding["figures"]["ranks"] == 4 and finding["figures"]["bus_gbps"] > 0
    assert "on 2 machine(s)" in finding["found"] and "--inter-node-gbps" in finding["advice"]


@pytest.mark.slow
def test_doctor_lists_shapes_for_gpus_that_this_machine_lacks(kimi):
    flags = "--gpu-memory-bytes", "141GB", "--gpus-per-node", "4", "--nnodes", "8"
    result = subprocess.run([*COMMAND, "doctor", kimi, *flags], capture_output=True, text=True)
    assert result.returncode == 0 and re.search(r"tokens.*\n +-> --tensor-parallel-size 32 --nnodes 8", result.stdout)
    assert "give MODEL" in subprocess.run([*COMMAND, "doctor", *flags], capture_output=True, text=True).stderr
