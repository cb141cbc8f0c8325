"""This one measures the whole card's memory, so it runs alone."""

import os
import signal

import pytest
import torch

from tests.support.checkpoints import SMOL, random_prompt
from tests.support.cluster import serve, wait_for

pytestmark = pytest.mark.alone

FLAGS = "--device", "cuda:0", "--remote-prefill", "always", "--kv-transport", "cuda-ipc", "--kv-host-cache-bytes", 0
FLAGS += "--max-model-len", 2048, "--max-num-seqs", 16, "--max-num-batched-tokens", 1024
SLACK = 128 * 2**20


def free_bytes():
    return torch.cuda.mem_get_info(0)[0]


def test_killed_workers_are_replaced_with_no_memory_lost():
    """Between them the pools take all the card, and the decode worker has the prefill worker's mapped."""
    prompt, at_first = random_prompt(300), free_bytes()
    with serve(SMOL, *FLAGS, dtype="bfloat16") as cluster:

        def handed_off(salt):
            response = cluster.post(prompt, max_tokens=8, cache_salt=salt).raise_for_status()
            return "x-disagg-prefill" in response.headers and response.json()["choices"][0]["token_ids"]

        def capacity(role):
            return cluster.metrics(role)["disagg_kv_capacity_tokens"]

        assert (expected := handed_off("at first"))
        while_serving = free_bytes()
        for role in ("prefill", "decode"):
            (old,), tokens = cluster.workers(role), capacity(role)
            os.kill(old["pid"], signal.SIGKILL)
            wait_for(lambda r=role, o=old: [new for new in cluster.workers(r) if new["id"] != o["id"]], timeout=180)
            assert handed_off(role) == expected
            print(f"{role}: {tokens:.0f} tokens, then {capacity(role):.0f}; {while_serving - free_bytes()} bytes lost")
            assert capacity(role) > 0.99 * tokens and free_bytes() > while_serving - SLACK
            assert cluster.metrics("decode")["disagg_kv_received_bytes_total{cuda-ipc}"] > 0
        cluster.assert_at_rest()
    wait_for(lambda: free_bytes() > at_first - SLACK)
