"""Records the fixtures by running the release, whose private names it imports. Never record them from later code.

From the repository's root, with helm and redis-server on PATH:

    release=$(mktemp -d) && git archive 9d14893 | tar x -C $release && cp -r tests/released $release/tests
    (here=$PWD && cd $release && PYTHONPATH=$release $here/.venv/bin/python -m tests.released.record $here)
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import get_args

import msgspec
import yaml

from disagg.cli.main import app
from disagg.protocol import messages as m
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity, WorkerInfo
from disagg.protocol.layout import KVLayout
from disagg.protocol.sampling import Grammar, Job, Logprobs, Sample, SamplingParams
from disagg.protocol.step_time import StepTime
from tests.released import live, observe
from tests.released.facts import shape
from tests.released.models import PROMPT, write_checkpoint
from tests.support.cluster import wait_for
from tests.support.redis import redis_server


def messages():
    """Every message with every field set, and again with the least where fields have defaults."""
    common = {"layers": 2, "heads": 4, "width": 64, "dtype": "bfloat16", "block_size": 16}
    layouts = (
        KVLayout(kind="gqa", **common),
        KVLayout(kind="gqa", **common | {"block_size": 128}, format="kvarn4", shard=(1, 2)),
        KVLayout(kind="mla", **common, rotary_width=8, format="fp8", owner="drafter", reads_next_token=True),
        KVLayout(kind="state", **common, history_width=24),
    )
    identity = Identity(model="config", weights="weights", layouts=layouts, drafter="drafter")
    card = ModelCard(
        source="some/model", revision="main", vocab_size=320, max_model_len=1024, eos_token_ids=(256,),
        sampling_defaults={"top_k": 20, "top_p": 0.5},
    )  # fmt: skip
    info = WorkerInfo(
        id="decode-1", role="decode", pid=7, control_port=8001, identity=identity, card=card,
        max_num_batched_tokens=64, max_num_seqs=16, capacity_tokens=4096, vocabulary="vocabulary",
        step_time=StepTime(0.1, 0.2, 0.3, 0.4, 0.5, 192.0), host_bytes_a_second=1e9,
    )  # fmt: skip
    params = SamplingParams(
        temperature=0.7, top_k=5, top_p=0.9, min_p=0.1, repetition_penalty=1.1, presence_penalty=0.2,
        frequency_penalty=0.3, logit_bias={5: 1.5}, seed=2**63, max_tokens=9, min_tokens=2, stop=["end"],
        stop_token_ids=[256], ignore_eos=True, logprobs=3, skip_special_tokens=False, include_stop_str_in_output=True,
    )  # fmt: skip
    job = Job(
        prompt=[1, 2], output=[3], params=params, choice=4, cache_salt="salt", family="family",
        grammar=Grammar("{}", "vocabulary"), prompt_logprobs=6,
    )  # fmt: skip
    logprobs = Logprobs(-0.5, [(8, -0.25)], 2)
    sample, peer = Sample(7, logprobs, [logprobs]), m.Peer("prefill-1", "127.0.0.1", 8002)
    endings = [m.Token("a", 1, Sample(9), reason) for reason in ("stop", "length", "error")]
    full = [
        *(kind() for kind in (m.Introduce, m.Draining, m.Subscribe)),
        *(kind("a") for kind in (m.Accepted, m.Refused, m.Release)),
        *(kind(["a", "b"]) for kind in (m.Heartbeat, m.Missing)),
        m.Introduction(info),
        m.BlockEvents(1, [2], [3], True, [4]),
        m.Start("a", job, peer, 0.05),
        m.Tokens([m.Token("a", 0, sample, None, m.Origin("prefill-1", 32, 0.25)), *endings]),
        m.Hello(identity),
        m.Welcome("prefill-1", identity, [m.Export(layouts[0], {"tcp": b"address"}, 3, 2**63)]),
        m.Prefill("a", job, 2),
        m.Offer("a", [5, 6], 1, 2, 3),
        m.Confirm("a", 0.125),
        m.Confirmed("a", sample, 16, 0.5),
    ]
    assert {type(message) for message in full} == set(get_args(m.Message))
    least = [m.BlockEvents(1, [], []), m.Start("a", Job(prompt=[1], params=SamplingParams()), None)]
    least += [m.Offer("a", [], 0, 0), m.Confirm("a")]
    greedy = card.job(PROMPT, SamplingParams(temperature=0.0, seed=0, max_tokens=6, logprobs=0, ignore_eos=True), "w")
    named = {type(each).__name__: each for each in full} | {f"least {type(each).__name__}": each for each in least}
    return {name: m.encode(each).hex() for name, each in (named | {"greedy Start": m.Start("a", greedy, peer)}).items()}


def installs():
    """The release's values in full, as `helm upgrade --reuse-values` passes them, and its examples."""
    files = observe.CHART / "values.yaml", *sorted((observe.CHART / "examples").iterdir())
    return {path.stem: yaml.safe_load(path.read_text()) for path in files} | {
        "single-pod": {"singlePod": True, "secrets": {"hubToken": {"value": "t"}, "apiKey": {"value": "k"}}},
        "colocated": {"prefill": {"replicas": 0}, "ingress": {"enabled": True, "host": "llm.example"}},
        "hpa": {"decode": {"autoscaling": {"enabled": True}}, "autoscaler": {"kind": "hpa"}},
    }


def store_entries(name, model, folder):
    with redis_server(folder) as server, live.serve_with_store(name, model, server.url) as cluster:
        assert live.ask(cluster, "released")[0] == 0
        wait_for(lambda: server.client.dbsize() == len(PROMPT) // 16)
        return {key.decode(): server.client.get(key) for key in sorted(server.client.keys())}


def record(fixtures, scratch):
    def save(name, facts):
        (fixtures / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(set(facts))))

    def save_json(name, entries):
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (fixtures / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")

    models = {family: write_checkpoint(family, scratch) for family in ("llama", "qwen2", "ministral")}
    save_json("messages", messages())
    save_json("helm-installs", installs())
    save("commands", observe.commands(app))
    save("helm-defaults", observe.helm_defaults())
    save("helm-objects", observe.helm_objects(installs(), scratch))
    save("python", observe.python_api(models["llama"]))
    save("profile", observe.written_profile(models["llama"], profile := fixtures / "profile.json"))
    profile.write_text(profile.read_text().replace(models["llama"], "llama"))
    save("plan", shape("plan", observe.plan(profile)))
    with live.cluster_of(models["llama"]) as cluster:
        for look in (live.metrics, live.routes, live.replies, live.request_fields):
            save(look.__name__, look(cluster))
    for name, (family, *_) in live.STORES.items():
        entries = store_entries(name, models[family], scratch)
        (fixtures / f"store-{name}.msgpack").write_bytes(msgspec.msgpack.encode(entries))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]) / "tests/released/fixtures", Path(scratch))
