"""The bodies of OpenAI's requests, with vLLM's additions."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self

import msgspec
from pydantic import Field, ValidationError, field_validator

from disagg.protocol.errors import InvalidRequest
from disagg.protocol.sampling import MAX_LOGPROBS, SamplingParams
from disagg.router.fields import Message, ResponseFormat, StreamOptions, Strict, StructuredOutputs, Tool, ToolChoice
from disagg.text.calls import Json

# Fields whose meaning is not honoured, each with the values that ask for nothing. Unknown fields are ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("functions", "bad_words"), ([],)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids", "logprob_token_ids", "thinking_token_budget"), ()),
    **dict.fromkeys(("chat_template", "prompt_embeds", "kv_transfer_params", "logits_processors"), ()),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    "function_call": ("none", "auto"),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "priority": (0,),
    "suffix": ("",),
    "modalities": (["text"],),
}
_SUCCESSORS = {"guided": "structured_outputs", "functions": "tools", "function": "tool_choice"}  # by first word

MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_JSON_DEPTH = 64
MAX_N, MAX_CHOICES = 128, 1024  # for each prompt; for all

StopString = Annotated[str, Field(max_length=4096)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def _is_too_deep(fields: Json) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        members = (parent.values() if type(parent) is dict else parent for parent in level)
        if not (level := [child for children in members for child in children if type(child) in (dict, list)]):
            return False
    return True


def read_fields(raw: bytes) -> Json:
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
            successor = _SUCCESSORS.get(name.partition("_")[0])
            advice = f"use {successor}" if successor else "leave it out"
            raise InvalidRequest(f"{name} is not supported{allowed}: {advice}", name)
    return fields


class Body(Strict):
    model: str | None = None

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            # A union's members show in the path as type names, which mean nothing to a client.
            path = [str(part) for part in problem["loc"] if part != "str" and not {*"[-"} & {*str(part)}]
            reason = problem["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"{'.'.join(path)}: {reason}", path[0]) from None


class Conversation(Body):
    """What a chat's prompt is made from."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template has written them
    chat_template_kwargs: Json = {}
    documents: list[Json] | None = None
    reasoning_effort: str | None = None


class Sampled(Body):
    """What completions and chat share."""

    default_max_tokens: ClassVar[int | None]

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: Top | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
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
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    def check(self) -> None:
        """That its fields go together."""
        if self.best_of not in (None, self.n):
            raise InvalidRequest("best_of is not supported, other than equal to n: leave it out", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs cannot be streamed: use echo with logprobs", "prompt_logprobs")
        if self.structured_outputs and self.response_format.type != "text":
            raise InvalidRequest("give response_format or structured_outputs, not both", "structured_outputs")

    @property
    def only_echoes(self) -> bool:
        """It asks for no token. One is drawn all the same, and dropped."""
        return self.echo and self.max_tokens == 0 and self.max_completion_tokens is None

    @property
    @abstractmethod
    def top(self) -> int | None:
        """How many of the likeliest tokens it wants beside each one drawn."""

    @property
    def prompt_top(self) -> int | None:
        return self.prompt_logprobs

    def sampling(self, room: int) -> SamplingParams:
        """`room` is the number of tokens that the context has left after the prompt."""
        fields: Json = {name: getattr(self, name) for name in SamplingParams.__struct_fields__} | {
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "stop": self.stop or None,
            "logprobs": self.top,
            "max_tokens": 1 if self.only_echoes else self.max_completion_tokens or self.max_tokens,
        }
        if fields["max_tokens"] is None and self.default_max_tokens:
            fields["max_tokens"] = max(min(self.default_max_tokens, room), self.min_tokens, 1)
        return SamplingParams(**fields)


class CompletionBody(Sampled):
    default_max_tokens = 16

    prompt: list[str | list[int]]
    logprobs: Top | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt))

        if is_one(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_one, prompt)):
            return prompt
        raise ValueError("give a string or a list of token ids, or a list of such prompts")

    def check(self) -> None:
        super().check()
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"the number of prompts, times n, may be at most {MAX_CHOICES}", "prompt")

    @property
    def top(self) -> int | None:
        return self.logprobs

    @property
    def prompt_top(self) -> int | None:
        wanted = self.prompt_logprobs, self.logprobs if self.echo else None
        return max([top for top in wanted if top is not None], default=None)


class ChatBody(Sampled, Conversation):
    default_max_tokens = None

    logprobs: bool = False
    top_logprobs: Top = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
