"""Each family's kernels, at its published widths, compile for each generation of GPU and fit in its shared memory."""

import json

import pytest

from benchmarks.shapes import AWQ
from benchmarks.weights import FP8_CHANNELS
from disagg.models.families import FAMILIES
from tests.support.absent_gpu import CARDS, run_compiler
from tests.support.published import PUBLISHED

MLA, WIDE_HEADS, SINKS = "glm-4.7-flash", "qwen3.6-27b", "gpt-oss-20b-mxfp4"
CASES = {name: (name, {}) for name in PUBLISHED} | {
    **{f"{name}, fp8 KV": (name, {"kv_format": "fp8"}) for name in ("llama-3.1-8b", "mistral-7b", WIDE_HEADS, MLA)},
    **{f"{name}, kvarn4": (name, {"kv_format": "kvarn4"}) for name in ("llama-3.1-8b", "gpt2", WIDE_HEADS, MLA)},
    **{f"{name}, float32": (name, {"dtype": "float32"}) for name in (WIDE_HEADS, MLA)},
    **{f"{name}, fp8 KV": (name, {"kv_format": "fp8"}) for name in (SINKS, "gemma-4-shared-kv", "gemma-2-2b")},
    **{f"{name}, fp8 KV": (name, {"kv_format": "fp8"}) for name in ("glm-5.2", "qwen4")},
    f"{SINKS}, kvarn4 in float16": (SINKS, {"kv_format": "kvarn4", "dtype": "float16"}),
    "llama-3.1-8b, FP8 by channel": ("llama-3.1-8b", {"quantization": FP8_CHANNELS}),
    "mixtral-8x7b, W4A16": ("mixtral-8x7b", {"quantization": AWQ}),
    "mixtral-8x7b, W4A8": ("mixtral-8x7b", {"quantization": AWQ, "narrow": True}),
}
# CI has time for one case on each card.
SAMPLE = {"A100": "gpt2", "L4": MLA, "H100": MLA, "B200": "gpt2", "RTX5090": "gpt2"}


def compiled(card, name, **settings):
    return run_compiler("tests.support.compile_model", card, name, json.dumps(settings))


def names(result):
    return {kernel["name"] for kernel in result["kernels"]}


@pytest.mark.parametrize(
    ("card", "case"),
    [
        pytest.param(card, case, marks=() if SAMPLE[card] == case else pytest.mark.slow)
        for case, (_, settings) in CASES.items()
        for card in CARDS
        if card != "A100" or not (settings.get("narrow") or settings.get("kv_format") == "fp8")  # which it refuses
    ],
)
def test_a_published_model_compiles_for_a_card_and_fits_its_shared_memory(card, case):
    name, settings = CASES[case]
    result = compiled(card, name, **settings)
    assert max(kernel["shared"] for kernel in result["kernels"]) <= CARDS[card][2] * 1024
    launched = {tile["name"].partition(".")[2] for tile in result["tiles"]}
    assert {"prefill", "decode"} <= launched or ("score" in launched and launched & {"attend", "decode"})
    assert card == "H100" or not any("hopper" in name for name in names(result))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["L4", "H100", "B200"])
@pytest.mark.parametrize("kv_format", ["plain", "fp8", "kvarn4"])
@pytest.mark.parametrize("name", ["deepseek-v3-fp8", "qwen3-30b-a3b-fp8"])
def test_one_ranks_share_of_a_large_worker_compiles_for_a_card(card, kv_format, name):
    result = compiled(card, name, kv_format=kv_format, shape=(16, 4, True))
    assert max(kernel["shared"] for kernel in result["kernels"]) <= CARDS[card][2] * 1024
    assert {"partial._merge_ranks", "sorting._number_held"} <= names(result)


def test_an_h100_gets_the_hopper_kernels_and_the_tiles_that_were_measured():
    results = [compiled("H100", name) for name in ("qwen3-30b-a3b-fp8", "youtu-2b")]
    hopper = {"gqa_hopper._prefill", "quantized_hopper._hopper_gemm", "mla_hopper.decode"}
    assert hopper <= names(results[0]) | names(results[1])
    assert all(tile["given"] == tile["asked"] for result in results for tile in result["tiles"])


@pytest.mark.slow
def test_an_h100_gets_the_hopper_kernels_for_fp4_and_for_heads_of_512():
    assert "quantized_hopper._hopper_gemm" in names(compiled("H100", SINKS))
    assert "gqa._prefill" not in names(compiled("H100", "gemma-4-26b-a4b"))


@pytest.mark.parametrize("card", ["L4", pytest.param("A100", marks=pytest.mark.slow)])
def test_a_smaller_cards_prefill_tile_takes_over_half_of_its_shared_memory(card):
    result = compiled(card, MLA)
    (prefill,) = (kernel for kernel in result["kernels"] if kernel["name"] == "mla._prefill")
    assert prefill["shared"] > CARDS[card][2] * 1024 / 2


def test_every_family_has_a_published_model():
    assert {FAMILIES.get(config["model_type"]) for config in PUBLISHED.values()} == {*FAMILIES.values(), None}
