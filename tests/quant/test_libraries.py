"""Every family in every format, as the libraries write it, against their own dequantised weights."""

import pytest

from tests.quant import libraries
from tests.quant.replies import assert_matches, assert_same_matrices, assert_sized_from_the_config
from tests.support.checkpoints import FAMILIES, byte_tokenizer, random_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not libraries.PYTHON.exists(), reason="run `make quantisers`")]

# Whole groups of 128, which two ranks cut in half. MLA's 136 rows make a partial block.
WIDER = {"hidden_size": 256, "intermediate_size": 384, "ffn_dim": 384, "moe_intermediate_size": 128}
WIDER |= {"kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 32, "head_dim": 32, "word_embed_proj_dim": 128}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")

    def write(family, name):
        if not (source := root / "plain" / family).exists():
            changes = {key: value for key, value in WIDER.items() if FAMILIES[family][1].get(key)}
            random_model(family, spread=0.07, **changes).save_pretrained(source)
            byte_tokenizer().save_pretrained(source)
            libraries.quantise([source], root, libraries.FORMATS, group=128)
        return root / family / name

    return write


@pytest.mark.parametrize("name", libraries.FORMATS)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_weights_are_the_librarys_and_replies_are_transformers(written, family, name):
    folder = written(family, name)
    assert_same_matrices(folder, ranks=1)
    assert_same_matrices(folder, ranks=2)
    assert_sized_from_the_config(folder)
    assert_matches(folder)
