"""The three shapes that logprobs have in replies."""

from collections.abc import Iterable

from disagg.protocol.sampling import Logprobs
from disagg.text.calls import Json
from disagg.text.tokenizer import Tokenizer

Scored = tuple[int, Logprobs | None]  # a token and its logprobs, which a prompt's first token lacks

_LEAST = -9999.0  # JSON has no minus infinity


class LogprobsFormatter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def for_completion(self, tokens: Iterable[Scored], offsets: list[int], top: int) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": offsets}
        for token, logprobs in tokens:
            likeliest: dict[str, float] = {}
            for other, value in [*logprobs.top[:top], (token, logprobs.chosen)] if logprobs else ():
                # Of two tokens that read the same, the likelier is kept.
                likeliest.setdefault(self._spell(other), max(value, _LEAST))
            result["tokens"].append(self._spell(token))
            result["token_logprobs"].append(logprobs and max(logprobs.chosen, _LEAST))
            result["top_logprobs"].append(likeliest or None)
        return result

    def for_chat(self, tokens: Iterable[Scored]) -> Json:
        def entry(token: int, value: float) -> Json:
            raw = list(self._tokenizer.bytes_of(token))
            return {"token": self._spell(token), "logprob": max(value, _LEAST), "bytes": raw}

        content = [
            entry(token, logprobs.chosen) | {"top_logprobs": [entry(*pair) for pair in logprobs.top]}
            for token, logprobs in tokens
            if logprobs
        ]
        return {"content": content, "refusal": None}

    def for_prompt(self, tokens: Iterable[Scored], top: int) -> list[Json | None]:
        """Format vLLM's `prompt_logprobs`."""

        def position(token: int, logprobs: Logprobs) -> Json:
            ranked = [(token, logprobs.chosen, logprobs.rank)]
            ranked += [(other, value, rank) for rank, (other, value) in enumerate(logprobs.top[:top], 1)]
            return {
                str(each): {"logprob": max(value, _LEAST), "rank": rank, "decoded_token": self._tokenizer.spell(each)}
                for each, value, rank in ranked
            }

        return [position(token, logprobs) if logprobs else None for token, logprobs in tokens]

    def _spell(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        if "\ufffd" not in (text := self._tokenizer.spell(token)):
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._tokenizer.bytes_of(token))  # as OpenAI has it
