"""Text and conversations to tokens, and tokens back."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from disagg.protocol.errors import DisaggError, InvalidRequest

_PIECEWISE_STEPS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback"}


class Tokenizer:
    """Safe to share between threads: after loading, nothing changes the Rust tokenizer's settings."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        advice = "name one on the hub or in a folder with --tokenizer"
        folder = Path(source).expanduser()
        try:
            self._full = AutoTokenizer.from_pretrained(
                folder if folder.is_dir() else source, revision=revision, trust_remote_code=False
            )
            self._backend = self._full.backend_tokenizer
        except Exception as error:  # transformers raises many kinds
            reason = str(error).strip().partition("\n")[0]
            raise DisaggError(f"no tokenizer could be loaded from {source!r} ({reason}): {advice}") from None
        added = self._backend.get_added_tokens_decoder()
        # From a config alone, transformers makes a tokenizer that knows little but its special tokens.
        if self._backend.get_vocab_size() <= len(added) + 3:
            raise DisaggError(f"{source!r} has no tokenizer files: {advice}")
        self._backend.no_truncation()
        self._backend.no_padding()
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self.eos_token_id: int | None = self._full.eos_token_id
        self._special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._is_piecewise = _is_piecewise(self._backend.decoder)
        self._own_texts: list[str | None] = [None] * self._backend.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool = True, most_tokens: int | None = None) -> list[int]:
        """Text that cannot possibly fit in `most_tokens` is refused without the work of tokenising it."""
        if most_tokens is not None and len(text) > most_tokens * self._longest_token:
            raise InvalidRequest(
                f"This model's maximum context length is {most_tokens} tokens, but the prompt has {len(text)} "
                "characters: shorten the prompt",
                "prompt",
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("the prompt holds half of a surrogate pair, which is not text", "prompt") from None
        # Only the batch call lets other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], most_tokens: int | None = None) -> list[int]:
        if not self._full.chat_template:
            raise InvalidRequest("this model has no chat template: use completions with a plain prompt", "messages")
        try:
            text = self._full.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise InvalidRequest(f"the model's chat template refused the messages: {error}", "messages") from None
        return self.encode(text, add_special_tokens=False, most_tokens=most_tokens)  # the template has written them

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def is_silent(self, token: int, skip_special_tokens: bool) -> bool:
        """Models often have more rows than their tokenizer has tokens."""
        return (skip_special_tokens and token in self._special_ids) or self._backend.id_to_token(token) is None

    def own_text(self, token: int) -> str:
        """What a token adds after any whole text, if that is always the same, and whole characters. Else nothing."""
        if token >= len(self._own_texts):
            return ""
        if (text := self._own_texts[token]) is None:
            text = self.spell(token) if self._is_piecewise and not self.is_silent(token, True) else ""
            self._own_texts[token] = text = "" if "\ufffd" in text else text
        return text

    def spell(self, token: int) -> str:
        """One token as it reads in the middle of a text, where no leading space is dropped."""
        return self.decode([token, token])[len(self.decode([token])) :]


def _is_piecewise(decoder: Any) -> bool:
    """Whether it treats each token by itself, but for joining bytes and stripping the text's start."""
    settings = json.loads(decoder.__getstate__()) if decoder else {"type": None}
    steps = [step for step in settings.get("decoders", [settings]) if step["type"] != "Strip" or step["stop"]]
    kinds = [step["type"] for step in steps]
    return set(kinds[:-1] if kinds[-1:] == ["Fuse"] else kinds) <= _PIECEWISE_STEPS
