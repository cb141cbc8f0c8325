"""A tiktoken file, laid out as Kimi publishes it, gives the tokens that tiktoken itself does."""

import base64
import json
from pathlib import Path

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from disagg.text.tiktoken_files import _PIECES
from disagg.text.tokenizer import Tokenizer

WORDS = [
    "camelCase",
    " it's",
    "HTTPServer",
    "中文abc",
    "12345",
    " \n\n  x",
    "naïve",
    "ÉCOLE",
    "!?\r\n",
    "<think>",
    "[EOS]",
]
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 22: ("<think>", False)}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [word.encode()[:end] for word in WORDS[:-2] for end in range(2, len(word.encode()) + 1)]
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(pieces))}
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(p), r) for p, r in ranks.items()))
    added = {len(ranks) + offset: {"content": text, "special": special} for offset, (text, special) in NAMED.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_kimi.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    specials = {entry["content"]: token for token, entry in added.items()}
    theirs = tiktoken.Encoding("kimi", pat_str="|".join(_PIECES), mergeable_ranks=ranks, special_tokens=specials)
    return Tokenizer(str(folder)), theirs, Path(folder)


@given(
    st.lists(st.sampled_from(WORDS) | st.text(st.characters(max_codepoint=0x17F), max_size=3), max_size=8).map("".join)
)
def test_its_tokens_are_tiktokens(loaded, text):
    ours, theirs, _ = loaded
    assert ours.encode(text) == theirs.encode(text, allowed_special="all")


def test_it_has_its_end_token_and_template_and_none_of_its_code_is_run(loaded):
    ours, theirs, folder = loaded
    assert ours.eos_token_id == theirs.encode_single_token("[EOS]") and "<think>" in ours.marker_ids
    assert ours.chat_templates[0] == "{{ messages[0].content }}" and not (folder / "ran").exists()
