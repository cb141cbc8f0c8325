"""Every family in every format, as the libraries write it, against their own dequantised weights."""

import json

import pytest

from tests.quant import libraries
from tests.quant.replies import (
    assert_matches,
    assert_matches_through_the_hand_off,
    assert_same_matrices,
    assert_sized_from_the_config,
)
from tests.support.checkpoints import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not libraries.PYTHON.exists(), reason="run `make quantisers`")]


@pytest.fixture(scope="module")
def written(plain, tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")

    def write(family, name):
        if not (root / family).exists():
            libraries.quantize(plain(family), root / family, libraries.FORMATS, group=128)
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


@pytest.mark.parametrize("name", libraries.FORMATS)
def test_dense_mla_and_expert_layers_cross_the_hand_off(written, name):
    assert_matches_through_the_hand_off(written("deepseek_v3", name))


def test_the_libraries_read_what_the_other_tests_write():
    verdicts = json.loads(libraries.run("tests.quant.read_back").splitlines()[-1])
    assert len(verdicts) == 10 and all(verdicts.values()), verdicts
