"""Reusing earlier turns' tokens gives what tokenising afresh gives."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from disagg.text.segments import SegmentCache, safe_cuts
from disagg.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL

quick = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def backend(style):
    """A BPE whose merges reach across spaces and into the letters of the added tokens, so that a wrong cut shows."""
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁"), ("b", "<"), (">", "a"), ("▁", "<"), ("Ġ", "a"), ("Ġ", "Ġ")]
    pieces = ["?", *"ab<>|▁Ġ Ċ\n", *(left + right for left, right in merges)]
    tokenizer = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="?"))
    if style == "byte-level":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel()
    elif style == "normalised spaces":  # as in Llama 2's own file
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    return tokenizer


def encoder(tokenizer, seen=None):
    def encode(texts, most_tokens):
        (seen if seen is not None else []).extend(texts)
        return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]

    return encode


RARELY = st.sampled_from([False, False, False, True])
CONTENTS = st.sampled_from(["<a>", "<b>", "<a>b", "<a", "a>", "><", "<|>", "|<a>", "<<", " <b>", "\n", "b"])
FLAGS = st.fixed_dictionaries({"lstrip": RARELY, "rstrip": RARELY, "normalized": RARELY, "special": st.booleans()})


@pytest.mark.parametrize("style", ["byte-level", "first", "always", "normalised spaces"])
@quick
@given(added=st.dictionaries(CONTENTS, FLAGS, min_size=1, max_size=4), data=st.data())
def test_each_turn_equals_tokenising_afresh_whatever_the_added_tokens(style, added, data):
    tokenizer, text = backend(style), ""
    tokenizer.add_tokens([AddedToken(content, **flags) for content, flags in added.items()])
    cache = SegmentCache(safe_cuts(tokenizer.get_added_tokens_decoder().values(), added), encoder(tokenizer))
    parts = st.lists(st.sampled_from([*added, *added, *"ab <>|\n\u0338"]), max_size=10).map("".join)
    for turn in data.draw(st.lists(parts, max_size=4)):
        text += turn
        try:
            afresh = tokenizer.encode(text, add_special_tokens=False).ids
        except BaseException as panic:  # the library cannot tokenise some overlaps of tokens that strip spaces
            assume("bad split" not in str(panic))
            raise
        assert cache.encode(text, None) == afresh


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(SMOL), AutoTokenizer.from_pretrained(SMOL)


@quick
@given(
    turns=st.lists(st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", "  ", "\n", "user"]) | st.text(max_size=9))
)
def test_a_published_tokenizer_gives_what_transformers_gives(smol, turns):
    ours, theirs = smol
    for end in range(len(turns) + 1):
        text = "".join(turns[:end])
        assert ours.encode_conversation(text, None) == theirs.encode(text, add_special_tokens=False)


def test_only_new_segments_are_tokenised_and_no_salt_gains_from_another():
    (tokenizer := backend("first")).add_special_tokens(["<a>"])
    cache = SegmentCache(["<a>"], encoder(tokenizer, seen := []))
    for text, salt, new in [
        ("b<a>ab<a>b", "ours", ["b", "<a>ab", "<a>b"]),
        ("b<a>ab<a>bb<a>a", "ours", ["<a>bb", "<a>a"]),
        ("b<a>ab", "theirs", ["b", "<a>ab"]),
    ]:
        seen.clear()
        cache.encode(text, salt)
        assert seen == new


def test_the_least_recently_used_segments_make_room_and_a_huge_one_is_not_kept():
    cache = SegmentCache([], encoder(backend("first"), seen := []), max_bytes=3000)
    texts = [letter * 250 for letter in "<>|"]
    for text in (texts[0], texts[1], texts[0], texts[2], "a" * 1000, "a" * 1000, texts[0], texts[1]):
        cache.encode(text, None)
    assert seen == [*texts, "a" * 1000, "a" * 1000, texts[1]]
