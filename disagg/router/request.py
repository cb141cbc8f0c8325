"""What a client asks for, in the one form that every API dialect parses into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from disagg.protocol.sampling import SamplingParams
from disagg.text.calls import Json

MAX_REQUEST_TOKENS = 2**23  # of all its prompts together

ToolMode = Literal["none", "auto", "required", "named"]


@dataclass(frozen=True)
class Conversation:
    """What a chat template turns into a prompt."""

    messages: list[Json]  # as templates take them: a role, text as the content, and any `tool_calls`
    tools: Sequence[Json] = ()  # each has a `name`, a schema as its `parameters`, and perhaps a `description`
    strict_tools: frozenset[str] = frozenset()  # the tools whose schemas must hold in full
    tool_mode: ToolMode = "auto"
    allowed_tools: list[str] | None = None  # the tools that may be called, if not all of them
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Json = field(default_factory=dict)
    documents: list[Json] | None = None


Prompts = Sequence[str | list[int]] | Conversation  # texts and lists of token ids, or one conversation


@dataclass(frozen=True)
class Request:
    """A request to generate. It has not yet been checked against a model."""

    prompts: Prompts
    params: SamplingParams
    model: str | None = None
    n: int = 1  # choices for each prompt
    stream: bool = False
    default_max_tokens: int | None = None  # applies if `params` has none, and is cut to what the context has left
    add_special_tokens: bool = False
    answer_grammar: Json | None = None  # from `disagg.text.grammar`, if the answer must have a format
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    repeats_prompt: bool = False  # each choice of the reply includes its prompt
    priority: int = 0  # lower is more urgent
    include_reasoning: bool = True  # if false, the reply has no `Reasoning` events
    # The client's names for two of the fields above, for errors to mention.
    answer_grammar_field: str = "response_format"
    prompt_logprobs_field: str = "prompt_logprobs"
