"""Kimi's tokenizer, which is a tiktoken file. Its checkpoints read that with code of their own, which we never run."""

import json
import os
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.utils import cached_file

TOKENIZER_CLASS = "TikTokenTokenizer"

_RESERVED_TOKENS = 256  # they follow the vocabulary, and only some have names
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How Kimi cuts text into pieces, which the file does not say. It is o200k's rule, with Chinese characters kept apart.
_PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def load_tiktoken(source: str | Path, revision: str | None) -> PreTrainedTokenizerFast:
    def find(name: str, required: bool = True) -> str:
        return cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=required) or ""

    os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")  # or it would keep the first file that it saw at each path
    settings = json.loads(Path(find("tokenizer_config.json")).read_bytes())
    backend = TikTokenConverter(find("tiktoken.model"), "|".join(_PIECES)).converted()
    for token in range(first := backend.get_vocab_size(), first + _RESERVED_TOKENS):
        entry = settings["added_tokens_decoder"].get(str(token), {"content": f"<|reserved_token_{token}|>"})
        backend.add_tokens([AddedToken(entry["content"], normalized=False, special=entry.get("special", True))])
    if template := find("chat_template.jinja", required=False):
        settings["chat_template"] = Path(template).read_text(encoding="utf-8-sig")
    named = {key: settings.get(key) for key in ("bos_token", "eos_token", "chat_template")}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named)
