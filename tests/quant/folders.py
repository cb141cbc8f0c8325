"""Plain checkpoints to quantise, and saving tensors as a checkpoint."""

import re
import shutil
from collections import defaultdict

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import FAMILIES, byte_tokenizer, random_model

# Whole groups of 128, which two ranks cut in half. MLA's 136 rows make a partial block.
WIDER = {"hidden_size": 256, "intermediate_size": 384, "ffn_dim": 384, "moe_intermediate_size": 128}
WIDER |= {"kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 32, "head_dim": 32, "word_embed_proj_dim": 128}
WIDER |= {"linear_value_head_dim": 64, "shared_expert_intermediate_size": 128}


def save_plain(family, folder, **changes):
    """Its values are exact in float16, in which some formats keep their biases."""
    wider = {key: value for key, value in WIDER.items() if FAMILIES[family][1].get(key)}
    random_model(family, spread=0.07, **wider | changes).half().float().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def load(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def save(tensors, source, folder):
    """With the config and the tokenizer of `source`."""
    folder.mkdir(parents=True)
    for file in source.glob("*"):
        if file.suffix in (".json", ".jinja") and "index" not in file.name:
            shutil.copyfile(file, folder / file.name)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def fuse_experts(tensors):
    """As transformers has them in memory, which it loads for any family."""
    tensors, stacks = dict(tensors), defaultdict(dict)
    for name in list(tensors):
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight(_scale_inv|)", name):
            stacks[found[1], found[4]][int(found[2]), found[3]] = tensors.pop(name)
    for (name, suffix), parts in stacks.items():
        experts = range(len(parts) // 3)
        merged = [torch.cat([parts[expert, "gate"], parts[expert, "up"]]) for expert in experts]
        tensors[f"{name}.gate_up_proj{suffix}"] = torch.stack(merged)
        tensors[f"{name}.down_proj{suffix}"] = torch.stack([parts[expert, "down"] for expert in experts])
    return tensors
