"""Our offline `LLM` beside vLLM's, one after the other on one card: `python -m benchmarks.versus VLLM_PYTHON`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import FP8_BLOCKS, save_shape
from benchmarks.versus_rows import LONG_CONTEXT, STEP_TOKENS, THROUGHPUT_ROW

MODELS = {"llama-8b": ("llama-8b", None), "qwen3-30b-a3b-fp8": ("qwen3-30b-a3b", FP8_BLOCKS)}
SETTINGS = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "max_model_len": LONG_CONTEXT + 2048,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_num_seqs": 256,
    "gpu_memory_utilization": 0.9,
    "enable_prefix_caching": True,
}
# vLLM runs in its caller's process, as ours does, and talks to nobody.
VLLM_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def measure(python: str, package: str, model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """In a process of its own, so that each engine finds the card empty."""
    with tempfile.NamedTemporaryFile() as out:
        command = [python, "-m", "benchmarks.versus_rows", package, model, json.dumps(SETTINGS | settings), out.name]
        root, env = Path(__file__).parents[1], VLLM_ENVIRONMENT | os.environ
        if subprocess.run(command, cwd=root, env=env, stdout=sys.stderr).returncode:
            raise SystemExit(f"{package} failed under {python}: its own error is above")
        return json.load(out)


def compare(name: str, vllm_python: str, vllm_settings: dict[str, Any]) -> None:
    shape, quantization = MODELS[name]
    model = save_shape(shape, quantization=quantization)
    theirs = measure(vllm_python, "vllm", model, {"skip_tokenizer_init": True} | vllm_settings)
    ours = measure(sys.executable, "disagg", model, {})
    print(f"\nOurs with {ours['releases']}, and vLLM with {theirs['releases']}\n")
    print_header(f"{name}, ms", "Ours", "vLLM", "Speed ratio")
    for row, own in ours["rows"].items():
        other = theirs["rows"][row]
        ratio = own / other if row == THROUGHPUT_ROW else other / own
        print_row(row, *(f"{value:,.{2 if value < 1000 else 0}f}" for value in (own, other)), f"{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_python", help="the interpreter of an environment that has vLLM")
    parser.add_argument("--model", choices=MODELS, help="both, if it is left out")
    parser.add_argument("--vllm-settings", type=json.loads, default={}, help="more arguments for vLLM's LLM, as JSON")
    arguments = parser.parse_args()
    if (python := shutil.which(arguments.vllm_python)) is None:
        parser.error(f"{arguments.vllm_python} is not a program: give the path of the python beside vLLM's command")
    for name in [arguments.model] if arguments.model else MODELS:
        compare(name, os.path.abspath(python), arguments.vllm_settings)
