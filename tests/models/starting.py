"""Starting an engine from a folder that has no weights, to see whether it gets as far as asking for them."""

import pytest

from disagg import LLM
from disagg.config.errors import DisaggError

CONFIGS = {"config.json", "generation_config.json", "hf_quant_config.json"}


def assert_refused_unfetched(asked, message, source, **settings):
    with pytest.raises(DisaggError, match=message):
        LLM(str(source), **{"device": "cpu"} | settings)
    assert "config.json" in asked and set(asked) <= CONFIGS


def assert_accepted(asked, source, **settings):
    with pytest.raises(DisaggError, match=r"has no model\.safetensors|which its index names"):
        LLM(str(source), device="cpu", **settings)
    assert "model.safetensors" in asked
