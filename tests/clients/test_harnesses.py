"""Other people's programs, unchanged, against the router."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.checkpoints import SMOL
from tests.support.cluster import serve

_INSTALLED = shutil.which("guidellm") and shutil.which("lm_eval")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not _INSTALLED, reason="`make test-slow` installs the two")]

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small, green frog", "Zürich 😀"]),
    ("One, two, three, four,", ["five, six", "nine"]),
    ("The ship left the harbour at dawn, and the crew watched the coast sink. " * 4 + "Then it", ["rained", "sang"]),
]


@pytest.fixture(scope="module")
def cluster():
    with serve(SMOL, "--remote-prefill", "always", "--max-model-len", 1024, "--num-kv-blocks", 256) as cluster:
        yield cluster
        cluster.assert_at_rest()


def run(folder, *command):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_guidellm_counts_what_the_router_does(cluster, tmp_path):
    before = cluster.metrics()
    run(
        tmp_path, "guidellm", "run",
        "--backend", f"kind=openai_http,target={cluster.url}",
        "--profile", "kind=concurrent,streams=3",
        "--constraint", "kind=max_requests,count=6",
        "--data", "kind=synthetic_text,prompt_tokens=40,output_tokens=12",
        "--output", "kind=json,path=report.json",
        "--disable-console",
    )  # fmt: skip
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"] and [each["output_tokens"] for each in requests["successful"]] == [12] * 6
    prompt_tokens = cluster.metrics()["disagg_tokens_total{prompt}"] - before["disagg_tokens_total{prompt}"]
    assert sum(each["prompt_tokens"] for each in requests["successful"]) == prompt_tokens


def test_lm_eval_gets_the_log_likelihoods_of_its_transformers_back_end(cluster, tmp_path):
    lines = [json.dumps({"text": text, "endings": endings, "right": 0}) for text, endings in QUESTIONS]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "endings.yaml").write_text(json.dumps(task))

    def answers(model, arguments):
        flags = "--include_path", ".", "--tasks", "endings", "--batch_size", "4", "--device", "cpu", "--log_samples"
        run(tmp_path, "lm_eval", "--model", model, "--model_args", arguments, *flags, "--output_path", model)
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        pairs = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
        return [float(likelihood) for likelihood, _ in pairs], [is_greedy for _, is_greedy in pairs]

    ours = answers("local-completions", f"model={SMOL},base_url={cluster.url}/v1/completions,max_length=1024")
    theirs = answers("hf", f"pretrained={SMOL},dtype=float32")
    print("largest difference:", max(abs(a - b) for a, b in zip(ours[0], theirs[0], strict=True)))
    assert ours[0] == pytest.approx(theirs[0], abs=1e-3) and len(ours[0]) == 7
    assert ours[1] == theirs[1] and len(set(ours[1])) == 2
