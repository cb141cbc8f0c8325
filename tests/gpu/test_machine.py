"""What a worker makes of the card, of its threads, and of a peer's card."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from disagg import LLM, SamplingParams
from disagg.kvcache.storage import KVStorage
from disagg.offload.host_memory import PIN_BYTES, HostBlocks
from disagg.protocol.layout import KVLayout
from disagg.transfer import cuda_ipc
from disagg.transfer.agent import Disconnect, Pull
from disagg.transfer.interface import TransferError
from disagg.transfer.mapped import PeerLink
from disagg.transfer.staging import StagingBuffer
from tests.support.checkpoints import SMOL, random_prompt, reference_logprobs
from tests.support.cluster import COMMAND
from tests.support.devices import DEVICE
from tests.support.pools import GRANTED, LAYOUTS, random_bytes
from tests.transfer.test_contract import OURS, connect, source


def test_doctor_names_the_kernels_and_finds_nothing_wrong():
    flags = "--json", "--port", "0", "--num-kv-blocks", "512"
    result = subprocess.run([*COMMAND, "doctor", SMOL, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}
    print(findings["kernels"]["found"])
    assert [findings[check]["verdict"] for check in ("kernels", "model", "cuda-ipc", "tcp")] == ["ok"] * 4
    assert ("the Hopper kernels" in findings["kernels"]["found"]) == (torch.cuda.get_device_capability() == (9, 0))


def test_doctor_measures_an_all_reduce_over_nccl():
    devices = "cuda:0,1" if torch.cuda.device_count() > 1 else "cuda:0,0"
    flags = "--json", "--port", "0", "--prefill", "0", "--tensor-parallel-size", "2", "--device", devices
    result = subprocess.run([*COMMAND, "doctor", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    finding = json.loads(result.stdout)["findings"][-1]
    print(finding["found"])
    assert finding["check"] == "all-reduce" and finding["figures"]["bus_gbps"] > 0


def test_engines_on_the_first_and_the_last_gpu_work_from_any_thread(checkpoints):
    model, prompt = checkpoints("llama"), random_prompt(40)
    settings = {"dtype": "float32", "num_kv_blocks": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    engines = [LLM(model, device=f"cuda:{index}", **settings) for index in (torch.cuda.device_count() - 1, 0)]
    with ThreadPoolExecutor(1) as thread:
        for llm in engines:
            (result,) = thread.submit(llm.generate, prompt, SamplingParams(temperature=0), use_tqdm=False).result()
            tokens = result.outputs[0].token_ids
            assert tokens == reference_logprobs(model, prompt, tokens).argmax(dim=1).tolist()


def test_the_copy_engines_move_a_peers_blocks_in_bounded_pieces(monkeypatch):
    """As between two cards, though here both pools are on one."""
    sizes, copy_many = [], cuda_ipc.cuda.copy_many
    monkeypatch.setattr(cuda_ipc, "GatherLink", PeerLink)
    monkeypatch.setattr(PeerLink, "piece_bytes", 2**20)
    monkeypatch.setattr(cuda_ipc.cuda, "copy_many", lambda *lists: sizes.append(lists[2].sum()) or copy_many(*lists))
    with source("cuda-ipc") as (_, exports):
        for name, layout in LAYOUTS.items():
            pool, expected = connect(exports[name], "cuda-ipc"), random_bytes(layout, 1)
            pool.order(Pull("peer", "lease", GRANTED, OURS, (1, layout.layers)))
            expected[OURS, 1:] = random_bytes(layout, 0)[GRANTED, 1:]
            assert torch.equal(pool.bytes, expected)
            pool.order(Disconnect("peer"))
    assert max(sizes) == 2**20


@pytest.mark.parametrize("head_dim", [576, 2048], ids=["small rows", "large rows"])
def test_threads_stage_scattered_rows_side_by_side(head_dim):
    layout = KVLayout(
        kind="mla", layers=4, heads=1, head_dim=head_dim, rope_head_dim=64, dtype="bfloat16", block_size=16
    )
    ours, theirs = (KVStorage(layout, 400, DEVICE) for _ in range(2))
    theirs.rows.random_()
    torch.cuda.synchronize()

    def move(rows):
        (buffer := StagingBuffer(theirs)).read(rows)
        (other := StagingBuffer(ours)).payload(len(rows))[:] = buffer.payload(len(rows))
        other.write(rows)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(move, np.random.default_rng(0).permutation(1600).reshape(16, 100)))
    assert torch.equal(ours.rows[:1600], theirs.rows[:1600])


def test_the_host_tier_stops_pinning_when_the_machine_runs_out_of_memory(monkeypatch):
    rooms, storage = iter([2**34, 2**30]), KVStorage(next(iter(LAYOUTS.values())), 4, DEVICE)
    monkeypatch.setattr("disagg.offload.host_memory.host_room", lambda: next(rooms))
    blocks = HostBlocks(storage, count := 3 * PIN_BYTES // storage.layout.block_bytes)
    with pytest.raises(TransferError, match="too little free memory"):
        blocks.pin(count)
    blocks.copy([0], [0], to_pool=False).result()
