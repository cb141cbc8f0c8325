"""Checkpoints as their publishers really save them, and broken ones."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg import LLM, SamplingParams
from disagg.config.errors import DisaggError
from tests.support.checkpoints import random_model, random_prompt


def start(source, **settings):
    return LLM(source, dtype="float32", num_kv_blocks=64, max_num_seqs=2, max_num_batched_tokens=32, **settings)


def reply(source, **settings):
    params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True, max_tokens=6)
    output = start(source, **settings).generate(random_prompt(20), params, use_tqdm=False)[0].outputs[0]
    return output.token_ids, output.logprobs


class Copy:
    """A checkpoint's config and tensors, to change and save again."""

    def __init__(self, source, folder):
        self.source, self.folder = source, folder
        self.config = json.loads(Path(source, "config.json").read_text())
        self.tensors = {name: t for file in Path(source).glob("*.safetensors") for name, t in load_file(file).items()}

    def save(self, weights=True):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        if weights:
            save_file(self.tensors, self.folder / "model.safetensors")
        return self.folder

    def assert_same_replies(self, weights=True):
        assert reply(self.save(weights)) == reply(self.source)

    def assert_refused(self, message, weights=True):
        with pytest.raises(DisaggError, match=message):
            start(self.save(weights))


@pytest.fixture
def copy(checkpoints, tmp_path):
    return lambda name: Copy(checkpoints(name), tmp_path)


@pytest.mark.parametrize("zipped", [True, False], ids=["zipped", "of before torch 1.6"])
def test_opt_as_a_bin_with_no_prefix_and_a_spare_head_loads(copy, zipped):
    opt = copy("opt-350m")
    tensors = {name.removeprefix("model."): tensor for name, tensor in opt.tensors.items()}
    tensors |= {"lm_head.weight": tensors["decoder.embed_tokens.weight"], "decoder.version": torch.ones(1)}
    torch.save(tensors, opt.folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    opt.assert_same_replies(weights=False)


def test_sharded_bins_with_old_rotary_buffers_have_the_same_fingerprint(copy):
    llama = copy("llama")
    llama.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(llama.tensors)}
    for shard in set(shards.values()):
        torch.save({name: t for name, t in llama.tensors.items() if shards[name] == shard}, llama.folder / shard)
    (llama.folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    llama.assert_same_replies(weights=False)
    assert start(llama.folder)._engine.executor.identity == start(llama.source)._engine.executor.identity
    (llama.folder / "pytorch_model-1.bin").unlink()
    llama.assert_refused("lacks pytorch_model-1.bin", weights=False)


def write_index(folder, places):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("lists_both", [True, False], ids=["an index of both files", "an index of the head alone"])
def test_a_multi_token_head_in_a_file_beside_model_safetensors_drafts(drafters, tmp_path, lists_both):
    source, drafting = drafters("mtp-hybrid")
    model = Copy(source, tmp_path)
    head = {name: model.tensors.pop(name) for name in list(model.tensors) if name.startswith("mtp.")}
    save_file(head, model.save() / "model_mtp.safetensors")
    places = dict.fromkeys(model.tensors if lists_both else (), "model.safetensors")
    write_index(tmp_path, places | dict.fromkeys(head, "model_mtp.safetensors"))
    ours, theirs = (start(each, speculative_config=drafting)._engine.executor.identity for each in (tmp_path, source))
    assert ours == theirs and ours.drafter


@pytest.mark.parametrize("case", ["absent shards", "other shards", "an absent addition", "an unused addition", "junk"])
def test_a_whole_model_safetensors_loads_whatever_index_is_beside_it(copy, asked, case):
    llama, other = copy("llama"), "model-00001-of-00001.safetensors"
    if case in ("other shards", "an unused addition"):
        save_file({"extra.weight": torch.ones(1)}, llama.folder / other)
    places = dict.fromkeys(llama.tensors, other if "shards" in case else "model.safetensors") | {"extra.weight": other}
    write_index(llama.folder, "junk" if case == "junk" else places)
    assert start(llama.save())._engine.executor.identity == start(llama.source)._engine.executor.identity
    assert (other in asked) == ("addition" in case)


def test_deepseek_v3_with_its_published_config_and_multi_token_layer_loads(copy):
    v3 = copy("deepseek_v3")
    rope = v3.config.pop("rope_parameters")
    v3.config |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type"), **rope, "factor": 8, "beta_fast": 32, "beta_slow": 1},
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "torch_dtype": v3.config.pop("dtype"),
        "num_nextn_predict_layers": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    }
    for derived in ("rope_interleave", "head_dim", "qk_head_dim", "num_mtp_layers"):
        v3.config.pop(derived, None)
    assert "model.layers.1.mlp.experts.7.down_proj.weight" in v3.tensors
    v3.tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
    v3.assert_same_replies()


@pytest.mark.parametrize("family", ["deepseek_v2", "mixtral", "qwen3_moe", "glm4_moe_lite"])
def test_experts_in_fused_tensors_load(copy, family):
    fused, name = copy(family), "model.layers.1.mlp.experts.gate_up_proj"
    assert name not in fused.tensors
    fused.tensors = dict(random_model(family).state_dict())
    assert name in fused.tensors
    fused.assert_same_replies()


def test_a_text_model_under_the_prefix_that_it_has_beside_a_vision_tower_loads(copy):
    qwen = copy("qwen3")
    qwen.tensors = {name.replace("model.", "model.language_model."): t for name, t in qwen.tensors.items()}
    qwen.assert_same_replies()


def test_tied_embeddings_saved_under_the_heads_name_load(copy):
    qwen = copy("qwen2")
    qwen.tensors["lm_head.weight"] = qwen.tensors.pop("model.embed_tokens.weight")
    qwen.assert_same_replies()


def test_a_missing_unexpected_or_misshapen_tensor_is_named(copy):
    llama, name = copy("llama"), "model.layers.1.mlp.up_proj.weight"
    tensor = llama.tensors.pop(name)
    llama.assert_refused(f"lacks the tensor {name}")
    llama.tensors[name] = tensor[1:]
    llama.assert_refused(rf"{name} as \(95, 64\).*\(96, 64\)")
    llama.tensors |= {name: tensor, "model.layers.0.self_attn.q_proj.bias": torch.ones(64)}
    llama.assert_refused("unexpected tensors: model.layers.0.self_attn.q_proj.bias")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba', which is not supported. Supported: .*llama"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
        ({"hidden_act": "relu"}, "'relu' is not supported"),
        ({"hidden_size": "wide"}, "config.json.*not valid.*hidden_size"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "'novel' is not supported"),
    ],
)
def test_a_config_that_is_not_supported_is_refused_by_name(copy, change, message):
    llama = copy("llama")
    llama.config |= change
    llama.assert_refused(message)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_broken_files_are_explained_and_never_run(copy):
    llama = copy("llama")
    llama.assert_refused("no model.safetensors.*--load-format dummy", weights=False)
    torch.save({"weight": Payload(llama.folder / "ran")}, llama.folder / "pytorch_model.bin")
    llama.assert_refused("cannot read .*pytorch_model.bin", weights=False)
    assert not (llama.folder / "ran").exists()
    (llama.folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    llama.assert_refused("Git LFS pointer", weights=False)


def test_dummy_weights_need_only_a_config_and_ignore_torchs_seed(copy):
    folder = copy("deepseek_v3").save(weights=False)
    first = reply(folder, load_format="dummy")
    torch.manual_seed(99)
    assert reply(folder, load_format="dummy") == first
    with pytest.raises(DisaggError, match="no tokenizer"):
        start(folder, load_format="dummy").generate("text")


def test_logits_that_are_not_finite_end_the_request_and_are_not_cached(copy):
    llama = copy("llama")
    llama.tensors["model.embed_tokens.weight"][300] = torch.nan
    llm = start(llama.save())
    prompts = [[300, *random_prompt(40)], random_prompt(5)]
    bad, good = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
    assert good.outputs[0].finish_reason == "length"
    assert llm._engine.scheduler.cache.pool.num_cached == 0
