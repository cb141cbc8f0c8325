"""Hand-offs between a worker of the release and one of today, as they happen during a rolling upgrade."""

import json
from contextlib import ExitStack

import httpx
import pytest

from tests.released.source import check_out_release
from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, Process
from tests.support.workers_live import Worker, ids

pytestmark = pytest.mark.slow


class ReleasedWorker(Worker):
    _start = Process._start  # a fork would have today's modules on its path


@pytest.mark.parametrize(
    ("name", "kv_format", "hands_off"),
    [
        ("llama", "auto", True),
        ("mistral", "auto", True),
        ("mtp-hybrid", "kvarn4", True),
        ("qwen2", "auto", False),  # its blocks have other shapes now, so each side prefills for itself
    ],
)
def test_either_release_decodes_what_the_other_prefills(checkpoints, drafters, tmp_path, name, kv_format, hands_off):
    source, drafting = drafters(name) if name == "mtp-hybrid" else (checkpoints(name), None)
    flags = source, "--port", 0, "--device", "cpu", "--kv-cache-dtype", kv_format, "--kv-transport", "tcp", *SMALL
    flags += ("--speculative-config", json.dumps(drafting)) if drafting else ()
    env = {"OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        release = {"cwd": check_out_release(tmp_path), "env": env | {"PYTHONPATH": str(tmp_path)}}
        old = [stack.enter_context(ReleasedWorker(role, *flags, **release)) for role in ("prefill", "decode")]
        new = [stack.enter_context(Worker(role, *flags, env=env)) for role in ("prefill", "decode")]
        for worker in old + new:
            worker.wait_until_ready()
        assert "evicts_from_start" not in httpx.get(f"http://{old[0].address}/info").json()
        for prefill, decode in ((old[0], new[1]), (new[0], old[1])):
            for prompt in (random_prompt(5), long := random_prompt(300), long + random_prompt(140)):
                tokens = decode.generate(prompt, prefill.peer, "one salt")
                assert bool(tokens[0].origin.prefill_worker) == hands_off
                assert ids(tokens) == ids(old[1].generate(prompt))
