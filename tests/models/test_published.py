"""Published configs, each of which either builds or is refused by name before a weight file is asked for."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from disagg.config.settings import EngineSettings
from disagg.engine.startup.build import pick_limits
from disagg.engine.startup.outline import outline
from disagg.models.families import FAMILIES
from disagg.models.loader.config import ModelConfig, ModelFiles
from tests.models.starting import assert_accepted, assert_refused_unfetched

FOLDER = Path(__file__).parents[3] / "shared/data/checkpoints/configs"
NAMES = sorted(path.name for path in FOLDER.glob("*"))

pytestmark = pytest.mark.skipif(not NAMES, reason="needs the published configs in ../shared/data/checkpoints/configs")

# By the publishers' names for them, so that nothing here follows from what the loader makes of a config.
SUPPORTED = re.compile(
    r"Yi-|Qwen2\.5-|Qwen3-(\d|Coder)|Qwen3\.[56]-|DeepSeek-(R1|V2-Lite|V3$|V3\.1)|(Meta-)?Llama-3\.1-"
    r"|Devstral|Mistral|Mixtral|MiniMax-M2|Kimi-K2|Qwen3-Next"
)
SERVED = [name for name in NAMES if SUPPORTED.match(name.partition("--")[2]) and "NVFP4" not in name]
# Each drafter's method, its target, and why it is refused, if it is.
DRAFTERS = {
    "deepseek-v3-671b-eagle3": ("eagle3", "deepseek-ai--DeepSeek-V3", None),
    "llama3-8B-eagle3": ("eagle3", "meta-llama--Llama-3.1-8B-Instruct", None),
    "qwen3-30B-A3B-eagle3": ("eagle3", "Qwen--Qwen3-30B-A3B", None),
    "qwen3-30B-A3B-eagle3.1": ("eagle3", "Qwen--Qwen3-30B-A3B", "with fc_norm, norm_output is not supported"),
    "qwen3-32b-eagle3": ("eagle3", "Qwen--Qwen3-32B", None),
    "qwen3-8b-dflash": ("dflash", "Qwen--Qwen3-8B", None),
    "qwen3-8b-domino": ("dflash", "Qwen--Qwen3-8B", "of the kind domino, which is not supported"),
    "qwen3-8b-dspark": ("dflash", "Qwen--Qwen3-8B", "of the kind dspark, which is not supported"),
    "qwen3-8b-eagle3": ("eagle3", "Qwen--Qwen3-8B", None),
    "qwen3.5-35b-a3b-dflash": ("dflash", "Qwen--Qwen3.5-35B-A3B", None),
    "qwen3.5-35b-a3b-eagle3": ("eagle3", "Qwen--Qwen3.5-35B-A3B", None),
    "qwen3.6-27b-dflash": ("dflash", "Qwen--Qwen3.5-27B", None),
}


def read(name):
    return ModelConfig(ModelFiles(str(FOLDER / name)), list(FAMILIES))


@pytest.mark.parametrize("name", SERVED)
def test_a_supported_model_builds_and_is_fp8_if_it_was_published_so(asked, name):
    assert_accepted(asked, FOLDER / name)
    quantization = read(name).quantization
    container = quantization and quantization.scheme("model.layers.0.mlp.down_proj").format
    others = "compressed-tensors" if name.endswith("Kimi-K2.5") else None
    assert container == ("fp8" if re.search(r"FP8|DeepSeek-(R1|V3)|MiniMax|Kimi-K2-", name) else others)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in SERVED])
def test_an_unsupported_published_model_is_refused_by_name(asked, name, load_format):
    publisher, _, model = name.partition("--")
    if publisher == "drafter":
        message = f"is a drafter of the kind {model.rpartition('-')[2].removesuffix('.1')}, "
    elif SUPPORTED.match(model):
        message = r"quantised with modelopt, with \w*NVFP4.*, which is not supported"
    else:
        family = json.loads((FOLDER / name / "config.json").read_text())["model_type"]
        message = f"of the family '{family}', which is not supported"
    assert_refused_unfetched(asked, message, FOLDER / name, load_format=load_format)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("drafter--")])
def test_a_drafter_is_accepted_only_for_its_own_speculative_method(asked, name):
    method, target, refusal = DRAFTERS[name.removeprefix("drafter--")]

    def drafting(method):
        return {"speculative_config": {"method": method, "model": str(FOLDER / name)}}

    for other in {"draft_model", "eagle3", "dflash"} - {method}:
        assert_refused_unfetched(asked, "is a drafter of the kind", FOLDER / "Qwen--Qwen3-0.6B", **drafting(other))
    if refusal:
        assert_refused_unfetched(asked, refusal, FOLDER / target, **drafting(method))
    else:
        assert_accepted(asked, FOLDER / target, **drafting(method))


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_a_supported_model_has_as_many_weights_as_in_transformers(name):
    config, settings = read(name), EngineSettings()
    limits = pick_limits(settings, config, torch.device("cpu"))
    plain, stored = (outline(config, torch.float32, 1, settings.kv_storage, limits, None, q) for q in (False, True))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config.values)
    routers_biases = [each for key, each in model.named_buffers() if key.endswith("e_score_correction_bias")]
    assert plain.weights_bytes == 4 * sum(each.numel() for each in (*model.parameters(), *routers_biases))
    assert stored.weights_bytes < 0.3 * plain.weights_bytes if config.quantization else stored == plain
