"""Measure the profiles that ship with the package: `python -m benchmarks.profiles FOLDER [NAME ...]`.

`disagg profile` times the steps. Two live workers then measure how fast a prefix loads from the host tier, and from a
peer's host tier by tcp. They have thinner feed-forward layers so that both fit on one card, and the same KV.
"""

import argparse
import json
import random
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from benchmarks.shapes import FP8_BLOCKS, save_shape
from disagg.bench.sim.profile import Profile
from tests.support.cluster import COMMAND, wait_for
from tests.support.workers_live import Worker


class Recipe(NamedTuple):
    model: str
    shape: str
    quantization: dict[str, object] | None
    flags: tuple[str, ...]
    thinner: dict[str, Any]


RECIPES = {
    # With 256 sequences, states would take half of the room for KV, and long conversations never fill such a batch.
    "h100-qwen3.5-35b-a3b-fp8": Recipe(
        "Qwen3.5-35B-A3B-FP8", "qwen3.5-35b-a3b", FP8_BLOCKS, ("--max-num-seqs", "64"), {"num_experts": 16}
    ),
    "h100-llama-8b-fp8-kv": Recipe(
        "Llama-3.1-8B", "llama-8b", None, ("--kv-cache-dtype", "fp8"), {"intermediate_size": 1024}
    ),
}


def measure_rates(model: str, flags: tuple[str, ...], profile: Profile, length: int) -> dict[str, float]:
    """Each pool holds one conversation, so each of the others must come from a host tier."""
    token_bytes = sum(own.block_bytes // own.block_size for own in profile.layouts if own.kind != "state")
    sizes = "--max-model-len", length + 64, "--num-kv-blocks", int(1.2 * length) // 16, "--max-num-seqs", 4
    command = "decode", model, "--load-format", "dummy", "--port", 0, "--kv-transport", "tcp", *flags, *sizes
    command += "--gpu-memory-utilization", 0.4, "--kv-host-cache-bytes"
    with Worker(*command, 8 * length * token_bytes) as lender, Worker(*command, 0) as borrower:
        lender.wait_until_ready(), borrower.wait_until_ready()
        wait_for(lambda: lender.metrics()["disagg_kv_host_blocks{free}"] >= 4 * length // 16, 120)
        prompts = [random.choices(range(lender.info.card.vocab_size), k=length) for _ in range(3)]
        for worker, source, tier in ((lender, None, None), (lender, None, "host"), (borrower, lender.peer, "peer")):
            for prompt in prompts:
                (token,) = worker.generate(prompt, None, "salt", source=source, max_tokens=1)
                assert not tier or token.origin.cached_by_tier.get(tier, 0) > length / 2, worker.log
                time.sleep(0.5)  # for the copy to the host tier
        name = "disagg_kv_load_bytes_per_second{%s}"
        return {"host": round(lender.metrics()[name % "host"]), "peer": round(borrower.metrics()[name % "peer"])}


def measure(recipe: Recipe, folder: str, path: Path, length: int) -> None:
    subprocess.run([*COMMAND, "profile", folder, "--load-format", "dummy", "--output", path, *recipe.flags], check=True)
    profile = replace(Profile.load(str(path)), model=recipe.model)
    path.write_text(profile.to_json())
    if recipe.thinner:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | recipe.thinner))
    rates = measure_rates(folder, recipe.flags, profile, length)
    path.write_text(replace(profile, load_rates=rates).to_json())
    print(f"{path}: " + ", ".join(f"{rate / 1e9:.1f} GB/s from the {tier}" for tier, rate in rates.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the profiles")
    parser.add_argument("names", nargs="*", default=list(RECIPES), help=f"of {', '.join(RECIPES)}, or a model's folder")
    parser.add_argument("--tokens", type=int, default=50_000, help="of the prefixes that are loaded")
    arguments = parser.parse_args()
    for name in arguments.names:
        recipe = RECIPES.get(name) or Recipe(Path(name).name, "", None, (), {})
        folder = save_shape(recipe.shape, quantization=recipe.quantization) if recipe.shape else name
        measure(recipe, folder, arguments.folder / f"{Path(name).name}.json", arguments.tokens)


if __name__ == "__main__":
    main()
