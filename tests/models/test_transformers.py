"""Families that we have no file for, which transformers' own modules serve."""

import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP, Olmo2RotaryEmbedding

from disagg import LLM
from disagg.config.errors import DisaggError
from tests.models.starting import assert_refused_unfetched
from tests.models.test_families import check
from tests.support.checkpoints import GQA, randomised

SMALL = {"dtype": "float32", "num_kv_blocks": 128, "max_num_seqs": 4, "max_num_batched_tokens": 48}


def test_the_log_says_which_module_serves_and_the_two_never_share_blocks(checkpoints, caplog):
    caplog.set_level(logging.INFO, "disagg")
    source, fingerprints = checkpoints("glm4_moe"), set()
    for impl, said in (("auto", "disagg's own module"), ("transformers", "transformers' module")):
        check(llm := LLM(source, model_impl=impl, **SMALL), source, lengths=(5, 70), max_tokens=6)
        assert f"the family glm4_moe is served by {said}" in caplog.text
        fingerprints.add(llm._engine.executor.identity.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize("family", ["gpt_neox", "granitemoe", "gemma", "phi"])
def test_a_checkpoint_whose_names_or_head_are_unusual_matches_transformers(tmp_path, family):
    config = AutoConfig.for_model(family, **GQA, head_dim=16, sliding_window=24)
    randomised(AutoModelForCausalLM.from_config(config, dtype=torch.float32)).save_pretrained(tmp_path)
    check(LLM(tmp_path, **SMALL), str(tmp_path), lengths=(1, 70), max_tokens=6)


def test_a_layer_that_mixes_tokens_is_refused(checkpoints, monkeypatch):
    source, forward = checkpoints("olmo2"), Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x + 0.1 * x.roll(1, dims=1)))
    with pytest.raises(DisaggError, match=r"'olmo2', which is not supported: .*changed another's logits"):
        LLM(source, **SMALL)


def ignore_positions(monkeypatch):
    forward = Olmo2RotaryEmbedding.forward

    def count_from_zero(self, x, position_ids):
        return forward(self, x, torch.arange(x.shape[1], device=x.device)[None])

    monkeypatch.setattr(Olmo2RotaryEmbedding, "forward", count_from_zero)


def test_a_module_that_ignores_the_positions_that_it_is_given_is_refused(checkpoints, monkeypatch):
    source = checkpoints("olmo2")
    ignore_positions(monkeypatch)
    with pytest.raises(DisaggError, match=r"'olmo2', which is not supported: in chunks, its logits differ"):
        LLM(source, **SMALL)


@pytest.mark.slow
def test_a_deep_model_that_amplifies_rounding_is_served_unless_its_module_is_wrong(tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = AutoConfig.for_model("olmo2", **GQA | {"num_hidden_layers": 200})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    settings = SMALL | {"dtype": "bfloat16"}
    LLM(tmp_path, **settings)
    with monkeypatch.context() as patch, pytest.raises(DisaggError, match=r"over the 5.0% allowed"):
        patch.setattr("disagg.engine.startup.model_check._TIMES_ROUNDING", 0)
        LLM(tmp_path, **settings)
    ignore_positions(monkeypatch)
    with pytest.raises(DisaggError, match=r"in chunks, its logits differ"):
        LLM(tmp_path, **settings)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bert", {}, "its attention mask is neither causal nor a causal sliding window"),
        ("llama4_text", {}, "it has layers of the type chunked_attention"),
        ("diffllama", {}, "its 2 layers attend 4 times"),
        ("bloom", {}, "does not go through the attention interface"),
        ("t5", {}, "transformers has no causal language model for it"),
        ("phi3", {"model_impl": "disagg"}, "--model-impl disagg rules out"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name_before_any_weight_is_fetched(
    asked, tmp_path, family, settings, reason
):
    AutoConfig.for_model(family, **GQA).save_pretrained(tmp_path)
    assert_refused_unfetched(asked, f"'{family}', which is not supported.*{reason}", tmp_path, **settings)
