"""Each family starts at its published widths, and agrees with the reference kernels."""

import gc
import json

import pytest
import torch
from transformers import CONFIG_MAPPING

from benchmarks.shapes import SHAPES
from disagg import LLM, SamplingParams
from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.forward import Batch, Forward, Limits, ModelPass, SharedInputs, cache_layout
from disagg.kernels import reference as reference_kernels
from disagg.kernels.interface import Norm
from disagg.kernels.selection import in_format
from disagg.kvcache.sequence import TableUpdate
from disagg.kvcache.storage import KVStorage
from disagg.models.families import FAMILIES, build_model
from disagg.models.gemma4 import Gemma4
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig, ModelFiles
from disagg.models.loader.weights import DummyWeights
from tests.support.checkpoints import random_prompt
from tests.support.devices import DEVICE, ON_GPU
from tests.support.published import PUBLISHED, save_published

LONGEST, BLOCK_SIZE, REPLY_TOKENS = 1024, 16, 15
SETTINGS = {"max_model_len": LONGEST, "max_num_seqs": 4, "max_num_batched_tokens": 2048, "num_kv_blocks": 256}
# The first batch is a step large enough for the Hopper kernels, and the second is small enough for a graph.
BATCHES = [(1, 70, 900, 1000), (45,)]
# On the median of a reply's errors, since rounding now and then changes which experts a token picks. The first is
# two steps of a bfloat16 logit. A token that wrong kernels chose would be off by about 4.
BOUND, BOUND_WITH_FP8_ACTIVATIONS = 0.07, 0.4


def generate(folder, **settings):
    """For each prompt: itself, its greedy tokens, and their logprobs."""
    llm = LLM(folder, load_format="dummy", dtype="bfloat16", **SETTINGS, **settings)
    params, replies = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, logprobs=0, ignore_eos=True), []
    for lengths in BATCHES:
        for result in llm.generate([random_prompt(n, vocab=32000) for n in lengths], params, use_tqdm=False):
            output = result.outputs[0]
            logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
            replies.append((result.prompt_token_ids, output.token_ids, torch.tensor(logprobs)))
    assert llm._engine.runner.forward.steps["graph"] >= REPLY_TOKENS or not ON_GPU
    return replies


def reference(folder, kv_format="plain"):
    """A function that scores a reply with the reference kernels, in one step."""
    config, weights = ModelConfig(ModelFiles(folder), list(FAMILIES), impl="auto"), DummyWeights(torch.bfloat16, DEVICE)
    weights.quantization = config.quantization
    kernels, block_size = in_format(reference_kernels, kv_format), 128 if kv_format == "kvarn4" else BLOCK_SIZE
    model = build_model(config, Builder(weights, kernels, kv_format, block_size, LONGEST))
    limits, cache = Limits(REPLY_TOKENS, LONGEST, LONGEST, config.values.vocab_size), cache_layout(model)
    blocks = cache.storages[0].table_length(LONGEST)
    storages = [KVStorage(*own, DEVICE) for own in zip(cache.storages, cache.storage_sizes(blocks, 1), strict=True)]
    tables = [TableUpdate(g.id, 0, tuple(range(g.id * blocks, (g.id + 1) * blocks))) for g in cache.target_groups]
    forward = Forward(
        ModelPass(model, kernels, limits),
        SharedInputs(cache, limits, DEVICE),
        storages,
        TensorParallelGroup(),
    )

    def score(prompt, reply):
        count = len(tokens := prompt + reply[:-1])
        batch = Batch([(0, 0, count)], tokens, sampled=list(range(len(prompt) - 1, count)))
        batch.new_blocks = [(0, table) for table in tables]  # a recurrent state is in block 0
        return forward.run(batch).float().log_softmax(dim=1)[range(len(reply)), reply].cpu()

    return score


def unit_norm(self, name, width, eps):
    return Norm(self.weights.take(f"{name}.weight", width, dtype=torch.float32), eps)


def make_gemmas_norm(self, name, width=0, make_norm=Gemma4.make_norm):
    """Gemma 4 leaves the scaling of its scores to its gains. With gains of 1, one key would take all the attention.

    And with a gain of 1 on its experts' output, the other choice of one expert would move a logprob by up to 0.9.
    """
    norm = make_norm(self, name, width)
    norm.weight.mul_(
        width**-0.5 if name.endswith("k_norm") else 0.25 if name.endswith("post_feedforward_layernorm_2") else 1
    )
    return norm


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_starts_and_agrees_with_the_reference_kernels(name, tmp_path, monkeypatch):
    # With 1 added, made-up gains would be 2, at which one rounding moves a logprob by about 0.5.
    monkeypatch.setattr(Builder, "offset_norm", unit_norm)
    monkeypatch.setattr(Gemma4, "make_norm", make_gemmas_norm)
    if PUBLISHED[name]["model_type"] not in CONFIG_MAPPING and name != "kimi-k2-fp8":
        pytest.skip("this transformers is too old for the family")
    if name == "deepseek-v3-fp8" and torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("beside the other tests, its one layer of experts needs a GPU of 80 GB")
    check(name, save_published(name, tmp_path))


def test_latents_in_kvarn4_agree_with_the_reference_kernels(tmp_path):
    check("deepseek-v2-lite", save_published("deepseek-v2-lite", tmp_path), "kvarn4", kv_cache_dtype="kvarn4")


def test_dspark_at_its_published_widths_leaves_replies_as_they_are(tmp_path):
    options = {"mask_token_id": 1, "target_layer_ids": [0, 1], "projector_type": "dspark", "markov_rank": 256}
    options |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    config = SHAPES["llama-8b"] | {"model_type": "qwen3", "head_dim": 128, "intermediate_size": 12288}
    (drafter := tmp_path / "drafter").mkdir()
    (drafter / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 2, "block_size": 7, "dflash_config": options})
    )
    drafting = {"method": "dspark", "model": str(drafter), "num_speculative_tokens": 7, "adaptive": False}
    check("dspark", save_published("llama-3.1-8b", tmp_path), speculative_config=drafting)


def check(name, folder, kv_format="plain", **settings):
    replies = generate(folder, **settings)
    gc.collect()
    torch.cuda.empty_cache()
    score = reference(folder, kv_format)
    errors = [(logprobs - score(prompt, reply)).abs().median().item() for prompt, reply, logprobs in replies]
    print(f"{name}: median logprob errors of {', '.join(f'{error:.3f}' for error in errors)}")
    assert all(error < (BOUND_WITH_FP8_ACTIVATIONS if "fp8" in name else BOUND) for error in errors)
