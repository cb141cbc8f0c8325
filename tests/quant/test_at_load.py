"""`--quantization fp8`, beside transformers on weights that were rounded to FP8 here."""

import pytest
import torch

from disagg import LLM
from disagg.config.errors import DisaggError
from tests.models.test_relatives import SMALL, assert_serves_like
from tests.support.checkpoints import random_model

LEFT = "embed_tokens", "lm_head", "mlp.gate.", "kv_b_proj", "conv1d", "in_proj_ba", "shared_expert_gate"


@pytest.mark.parametrize(
    ("name", "ranks", "fused"),
    [("llama", 2, False), ("deepseek_v3", 1, True), ("qwen3_next", 1, False), ("phi3", 1, False)],
)
def test_a_16_bit_checkpoint_is_served_with_each_row_rounded_to_fp8(tmp_path, name, ranks, fused):
    (model := random_model(name)).save_pretrained(tmp_path / "plain", save_original_format=not fused)
    for key, weight in model.state_dict().items():
        if weight.dim() > 1 and not any(part in key for part in LEFT):
            scales = weight.abs().amax(dim=-1, keepdim=True) / 448
            weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    model.save_pretrained(tmp_path / "rounded")
    settings = SMALL | {"device": "cpu", "tensor_parallel_size": ranks}
    assert_serves_like(LLM(tmp_path / "plain", quantization="fp8", **settings), tmp_path / "rounded")


def test_it_shares_no_kv_with_a_worker_that_does_not_quantise(checkpoints):
    engines = [LLM(checkpoints("llama"), quantization=method, **SMALL)._engine for method in (None, "fp8")]
    assert len({engine.executor.identity.fingerprint for engine in engines}) == 2


def test_what_cannot_be_quantised_is_refused(checkpoints, tmp_path):
    with pytest.raises(DisaggError, match="transposed"):
        LLM(checkpoints("gpt2"), quantization="fp8", **SMALL)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "quantization_config": {"quant_method": "awq"}}')
    with pytest.raises(DisaggError, match="quantised with awq already"):
        LLM(tmp_path, quantization="fp8", **SMALL)
