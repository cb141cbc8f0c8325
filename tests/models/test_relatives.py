"""Families that differ from one of ours only in how they are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg import LLM, SamplingParams
from tests.support.checkpoints import assert_greedy_matches, random_model, random_prompt
from tests.support.drafters import save_with_mtp

SMALL = {"dtype": "float32", "num_kv_blocks": 64, "max_num_seqs": 4, "max_num_batched_tokens": 48}
GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)


def assert_serves_like(llm, reference):
    (output,) = llm.generate(prompt := random_prompt(60), GREEDY, use_tqdm=False)[0].outputs
    logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
    assert_greedy_matches(str(reference), prompt, output.token_ids, logprobs)


@pytest.mark.parametrize("family", ["kimi_k2", "kimi_k25"])
def test_kimi_is_served_as_the_deepseek_v3_that_it_is(tmp_path, family):
    random_model("deepseek_v3", n_group=1, topk_group=1).save_pretrained(plain := tmp_path / "plain")
    config = json.loads((plain / "config.json").read_text()) | {"model_type": "kimi_k2"}
    tensors = load_file(plain / "model.safetensors")
    if family == "kimi_k25":
        config = {"model_type": family, "architectures": ["KimiK25ForConditionalGeneration"], "text_config": config}
        tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
        tensors |= {"vision_tower.patch_embed.proj.bias": torch.ones(4), "mm_projector.proj.0.bias": torch.ones(4)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    assert_serves_like(LLM(tmp_path, **SMALL), plain)


def test_glms_multi_token_head_drafts_and_changes_no_reply(tmp_path):
    save_with_mtp(folder := tmp_path / "glm", "glm4_moe")
    drafting = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    assert_serves_like(LLM(folder, speculative_config=drafting, **SMALL), folder)
