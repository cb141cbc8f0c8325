"""Trained weights in bfloat16, through HTTP and the hand-off, beside transformers in float32."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from disagg.kernels.quantized import FP8
from tests.quant import folders
from tests.quant.packers import LEFT_PLAIN, Format, change_config
from tests.support.checkpoints import SMOL
from tests.support.cluster import serve
from tests.support.devices import DEVICE, ON_GPU

LICENCE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
# The long ones take several steps, and fill several of kvarn4's tiles. Quoting gives the drafts something to find.
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell me a story about a lighthouse keeper.",
    f"Repeat this text word for word: {LICENCE[200:900]}",
    f"{LICENCE[:2000]}\n\nSummarise this in plain words.",
    f"{LICENCE[2000:5500]}\n\nWhat does this say about patents?",
    f"{LICENCE[4000:10000]}\n\nList the conditions for redistribution.",
]
REPLY_TOKENS = 96
FLAGS = "--remote-prefill", "always", "--max-model-len", 2048, "--max-num-seqs", 16, "--max-num-batched-tokens", 1024
FLAGS += "--kv-cache-memory-bytes", 2**29, "--kv-host-cache-bytes", 2**26


def drafts(**config):
    return "--speculative-config", json.dumps({"num_speculative_tokens": 3, "adaptive": False, **config})


class Case(NamedTuple):
    """`bound` is on the mean logprob error, in multiples of that of transformers in bfloat16."""

    bound: float
    flags: tuple = ()
    weights: Format | None = None


CASES = {
    "plain KV": Case(1.2),
    "no graphs": Case(1.2, ("--enforce-eager",)),
    "fp8 KV": Case(3.0, ("--kv-cache-dtype", "fp8")),
    "kvarn4": Case(3.0, ("--kv-cache-dtype", "kvarn4")),
    "ngram drafts": Case(1.2, drafts(method="ngram")),
    "a draft model": Case(1.2, drafts(method="draft_model", model=SMOL)),
    # These two are compared with the same weights, dequantised. The first also rounds its activations to 8 bits.
    "FP8 weights": Case(5.0, weights=Format("compressed-tensors", True, (1, 0), variant="float-quantized")),
    "4-bit weights": Case(1.2, weights=Format("awq", block=(1, 32), symmetric=False)),
}


def round_to_nearest(matrix, form):
    """The layer's tensors by suffix, and the weights that they stand for."""
    if form.fp8:
        scales = matrix.abs().amax(dim=1, keepdim=True) / 448
        codes = (matrix / scales).to(FP8)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales
    groups = matrix.unflatten(1, (-1, form.block[1]))
    scales = ((groups.amax(dim=2, keepdim=True) - groups.amin(dim=2, keepdim=True)) / 15).bfloat16().half().float()
    zeros = (-groups.amin(dim=2, keepdim=True) / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    tensors = form._awq(codes.flatten(1), scales[..., 0], zeros[..., 0], groups=None)
    return tensors, ((codes - zeros) * scales).flatten(1)


def quantise(form, folder):
    """The quantised checkpoint, and the same dequantised."""
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(source := folder / "source")
    shutil.copyfile(hf_hub_download(SMOL, "config.json"), source / "config.json")
    plain, packed = folders.load(Path(hf_hub_download(SMOL, "model.safetensors")).parent), {}
    for key, tensor in plain.items():
        if tensor.dim() != 2 or re.fullmatch(LEFT_PLAIN, layer := key.removesuffix(".weight")):
            packed[key] = tensor
        else:
            tensors, plain[key] = round_to_nearest(tensor.float(), form)
            packed |= {f"{layer}.{suffix}": part for suffix, part in tensors.items()}
    folders.save(packed, source, folder / "packed")
    folders.save(plain, source, folder / "plain")
    change_config(folder / "packed", quantization_config=form.config)
    return folder / "packed", folder / "plain"


@torch.inference_mode()
def transformers_logprobs(source, dtype, prompts, replies):
    model, chosen = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(DEVICE), []
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor([prompt + reply], device=DEVICE)
        logits = model(tokens[:, :-1], logits_to_keep=len(reply)).logits[0].float()
        chosen.append(logits.log_softmax(dim=1).gather(1, tokens[0, len(prompt) :, None])[:, 0].cpu())
    return torch.cat(chosen)


@pytest.mark.parametrize("name", CASES)
def test_smollm2s_logprobs_are_near_those_of_float32(name, tmp_path):
    case, tokenizer = CASES[name], AutoTokenizer.from_pretrained(SMOL)
    if name == "fp8 KV" and ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    served, reference = quantise(case.weights, tmp_path) if case.weights else (SMOL, SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats] * 2
    with serve(served, *FLAGS, *case.flags, dtype="bfloat16") as cluster, ThreadPoolExecutor(len(prompts)) as threads:

        def ask(index):
            """Each question is answered greedily, and by sampling."""
            sampling = {"temperature": index // len(QUESTIONS), "seed": index, "cache_salt": str(index)}
            return cluster.post(prompts[index], max_tokens=REPLY_TOKENS, logprobs=0, **sampling).raise_for_status()

        choices = [response.json()["choices"][0] for response in threads.map(ask, range(len(prompts)))]
        cluster.assert_at_rest()
        decode = cluster.metrics("decode")

    replies = [choice["token_ids"] for choice in choices]
    ours = torch.tensor([logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]])
    exact, theirs = (transformers_logprobs(reference, t, prompts, replies) for t in (torch.float32, torch.bfloat16))
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(f"{name}: mean logprob error {our_error:.4f}, and {their_error:.4f} for transformers in bfloat16")
    assert our_error <= case.bound * their_error
    assert decode["disagg_prompt_tokens_total{transferred}"] == sum(map(len, prompts))
    if "draft" in name:
        assert decode["disagg_draft_tokens_total{accepted}"] > REPLY_TOKENS / 2
    assert decode["disagg_kv_received_bytes_total{cuda-ipc}"] > 0
    assert (decode["disagg_steps_total{graph}"] > 0) == (name != "no graphs")
