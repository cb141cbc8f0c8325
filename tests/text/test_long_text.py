"""Tokenising a long text in pieces gives what tokenising it whole gives."""

import math
import random
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from disagg.config.errors import ContextOverflow
from disagg.text import long_text
from disagg.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL

SOURCE = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text(encoding="utf-8")
DIGIT_GROUPS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RUNS = [" ", "\n", " \n", "a", "1", "123", "=", "é", "e\u0301", "😀", "日本語", "<|im_end|>", "the "]


@pytest.fixture(scope="module", params=["published", "digit groups", "sentencepiece", "prepended space"])
def backend(request):
    if request.param == "published":
        return AutoTokenizer.from_pretrained(SMOL).backend_tokenizer
    tokenizer = Backend(models.BPE(unk_token="<unk>"))
    if request.param == "digit groups":  # as Llama 3 and Qwen have it
        split = pre_tokenizers.Split(Regex(DIGIT_GROUPS), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif request.param == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<unk>", "<|im_end|>"], show_progress=False, max_token_length=16
    )
    tokenizer.train_from_iterator([*SOURCE.splitlines(True), *[run * 20 for run in RUNS] * 30], trainer)
    return tokenizer


_PASSAGE = st.builds(lambda start, length: SOURCE[start : start + length], st.integers(0, 80_000), st.integers(0, 3000))
_RUN = st.builds(str.__mul__, st.sampled_from(RUNS), st.integers(1, 1500))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(text=st.lists(_PASSAGE | _RUN | st.text(max_size=20), max_size=8).map("".join))
def test_pieces_give_the_tokens_of_the_whole_text(backend, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_text, "PIECE_CHARS", 700)
        patch.setattr(long_text, "MARGIN_CHARS", 100)
        encoded = list(long_text.encode_each(backend, ["a b", text, "", text[::2]], math.inf))
    assert encoded == [backend.encode(each, add_special_tokens=False).ids for each in ("a b", text, "", text[::2])]


def test_a_long_prompt_has_transformers_tokens_and_a_far_too_long_one_is_given_up_early():
    ours, text = Tokenizer(SMOL), "".join(random.Random(0).choices([SOURCE[:9000], *(r * 900 for r in RUNS)], k=150))
    assert ours.encode(text) == ours.encode_conversation(text, None) == AutoTokenizer.from_pretrained(SMOL).encode(text)
    for huge in ("1 2 " * 2**20, f"<|im_end|>{'1 2 ' * 200}" * 5000):
        with pytest.raises(ContextOverflow, match="at least") as caught:
            ours.encode_conversation(huge, None, most_tokens=100_000)
        assert 100_000 < caught.value.prompt_tokens < 400_000
