"""A real model's perplexity in each weight format: `python -m benchmarks.weight_quality GSM8K.jsonl`.

Each is written by its library, which `make quantisers` installs. The reference is transformers, in float32, with that
library's own dequantised weights.
"""

import argparse
import gc
import math
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from benchmarks.measure import print_header, print_row
from benchmarks.quality import LENGTH, MODEL, perplexity, read_text
from disagg import LLM
from tests.quant import libraries

GROUP = 64  # the largest that divides the model's width of 960


@torch.inference_mode()
def reference_perplexity(folder: Path, text: list[int], passages: int) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = torch.tensor(text[: passages * LENGTH]).view(passages, 1, LENGTH)
    return math.exp(fmean(model(row, labels=row, use_cache=False).loss.item() for row in rows))


def our_perplexity(folder: Path, activations: str, text: list[int], passages: int) -> float:
    gc.collect()
    sizes = {"max_model_len": LENGTH + 1, "max_num_batched_tokens": 1024, "num_kv_blocks": LENGTH // 16 + 1}
    return float(perplexity(LLM(folder, quantize_activations=activations, **sizes), text, passages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--formats", nargs="+", choices=libraries.FORMATS, default=libraries.FORMATS)
    arguments = parser.parse_args()
    if not libraries.PYTHON.exists():
        raise SystemExit("the libraries that write these formats are missing: run `make quantisers`")
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    sample = read_text(arguments.problems), arguments.passages
    print_header("Format", "Reference", "Ours", "With 8-bit activations")
    print_row("unquantised", f"{reference_perplexity(source, *sample):.4f}", "", "")
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as root:
            libraries.quantize(source, root, [name], GROUP)
            theirs = reference_perplexity(Path(root, name, "reference"), *sample)
            ours = [our_perplexity(Path(root, name), activations, *sample) for activations in ("never", "always")]
        print_row(name, f"{theirs:.4f}", *(f"{each:.4f} ({each / theirs - 1:+.2%})" for each in ours))


if __name__ == "__main__":
    main()
