"""The bodies of OpenAI's requests, with vLLM's additions."""

from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from disagg.protocol.errors import InvalidRequest
from disagg.protocol.sampling import MAX_LOGPROBS, SamplingParams
from disagg.text.tokenizer import Tokenizer

# Fields whose meaning is not honoured, each with the values that ask for nothing. Unknown fields are ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("tools", "functions", "bad_words"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids", "chat_template", "audio"), ()),
    "suffix": ("",),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}

MAX_MESSAGES = 8192
MAX_JSON_DEPTH = 64

StopString = Annotated[str, Field(max_length=4096)]


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        members = (parent.values() if type(parent) is dict else parent for parent in level)
        if not (level := [child for children in members for child in children if type(child) in (dict, list)]):
            return False
    return True


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    """What completions and chat share."""

    default_max_tokens: ClassVar[int | None]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = []
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequest("the body must be a JSON object")
        if _is_too_deep(fields):
            raise InvalidRequest(f"the body is nested more than {MAX_JSON_DEPTH} deep")
        for name, harmless in _UNSUPPORTED.items():
            if fields.get(name) is not None and fields[name] not in harmless:
                allowed = f", other than {msgspec.json.encode(harmless[0]).decode()}" if harmless else ""
                raise InvalidRequest(f"{name} is not supported{allowed}: leave it out", name)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            # A union's members show in the path as type names, which mean nothing to a client.
            path = [str(part) for part in problem["loc"] if part != "str" and not {*"[-"} & {*str(part)}]
            reason = problem["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"{'.'.join(path)}: {reason}", path[0]) from None

    def sampling(self, room: int, logprobs: int | None) -> SamplingParams:
        """`room` is the number of tokens that the context has left after the prompt."""
        fields = {name: getattr(self, name) for name in SamplingParams.__struct_fields__ if name != "logprobs"}
        fields |= {
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "stop": self.stop or None,
        }
        if self.max_tokens is None and self.default_max_tokens:
            fields["max_tokens"] = max(min(self.default_max_tokens, room), self.min_tokens, 1)
        return SamplingParams(**fields, logprobs=logprobs)


class CompletionBody(Body):
    default_max_tokens = 16

    prompt: str | list[int]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("several prompts in one request are not supported: send a request for each")
            prompt = prompt[0]
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(t) is int for t in prompt)):
            raise ValueError("give a string or a list of token ids")
        return prompt

    @property
    def logprob_count(self) -> int | None:
        return self.logprobs

    def tokenize(self, tokenizer: Tokenizer, most_tokens: int) -> list[int]:
        return (
            tokenizer.encode(self.prompt, self.add_special_tokens, most_tokens)
            if isinstance(self.prompt, str)
            else self.prompt
        )


class ChatMessage(_Strict):
    model_config = ConfigDict(extra="allow")  # a template may read more, such as `name`

    role: Literal["system", "user", "assistant", "tool", "developer"]
    content: str = ""

    @field_validator("role")
    @classmethod
    def _known_to_templates(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self


class ChatBody(Body):
    default_max_tokens = None

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0

    def model_post_init(self, context: Any) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    @property
    def logprob_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def tokenize(self, tokenizer: Tokenizer, most_tokens: int) -> list[int]:
        return tokenizer.encode_chat([message.model_dump() for message in self.messages], most_tokens)
