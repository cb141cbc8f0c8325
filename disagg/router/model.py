"""The served model as a router has it, which turns bodies into jobs. That is slow, so it is run off the event loop."""

import secrets
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from disagg.protocol.card import ModelCard
from disagg.protocol.errors import InvalidRequest
from disagg.protocol.hashing import chain_root, extend_chain, hints
from disagg.protocol.paging import Paging
from disagg.protocol.sampling import Grammar, Job
from disagg.router.bodies import (
    ChatBody,
    CompletionBody,
    Conversation,
    Detokenize,
    TokenizeChat,
    TokenizeText,
    read_fields,
)
from disagg.router.cluster.prefixes import HashChains
from disagg.router.errors import ApiError
from disagg.text.calls import HERMES, Json, Thinking, Toolset
from disagg.text.chat import ChatTemplate
from disagg.text.grammar import compose
from disagg.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**20
MAX_PROMPT_LOGPROBS = 10**6  # values in a reply; they cross in one message, which is read on an event loop
MAX_TOKENIZED = 2**20  # tokens


@dataclass(frozen=True)
class Prompt:
    job: Job  # of its first choice
    chains: HashChains
    echo: str


@dataclass
class Order:
    """All that one request asks for."""

    body: CompletionBody | ChatBody
    thinking: Thinking = "never"
    tools: Toolset | None = None
    grammar: Grammar | None = None
    grammar_field: str = ""  # that answers for it
    prompts: list[Prompt] = field(default_factory=list)

    @property
    def is_parsed(self) -> bool:
        return self.thinking != "never" or self.tools is not None


@dataclass(frozen=True)
class ServedModel:
    name: str
    card: ModelCard
    tokenizer: Tokenizer
    template: ChatTemplate
    caches: frozenset[tuple[str, int]]  # each fingerprint and block size that workers have
    follows_grammars: bool  # some decode worker has this tokenizer

    def prepare(self, kind: type[CompletionBody | ChatBody], raw: bytes) -> Order:
        order = Order(body := kind.parse(read_fields(raw)))
        self.check_name(body.model)
        body.check()
        most = self.card.max_model_len
        if isinstance(body, ChatBody):
            text, last = self._render(body), body.messages[-1]
            order.thinking = self.template.thinking(text, last.content if body.continue_final_message else None)
            order.tools = self._toolset(body)
            echo = last.content if body.echo and last.role == "assistant" else ""
            prompts = [(self.tokenizer.encode(text, body.add_special_tokens, most), echo)]
        else:
            encode = partial(self.tokenizer.encode, add_special_tokens=body.add_special_tokens, most_tokens=most)
            prompts = [(encode(each), each) if isinstance(each, str) else (each, "") for each in body.prompt]
        self._add_grammar(order)
        top, tokens = body.prompt_top, sum(len(prompt) for prompt, _ in prompts)
        if top is not None and tokens * (top + 1) * body.n > MAX_PROMPT_LOGPROBS:
            message = f"a reply may hold {MAX_PROMPT_LOGPROBS} logprobs of its prompts: ask for fewer at each position"
            raise InvalidRequest(message, "logprobs" if body.prompt_logprobs is None else "prompt_logprobs")
        order.prompts = [self._prompt(order, *prompt) for prompt in prompts]
        return order

    def tokenize(self, raw: bytes) -> Json:
        fields = read_fields(raw)
        body = TokenizeText.parse(fields) if fields.get("messages") is None else TokenizeChat.parse(fields)
        self.check_name(body.model)
        text = body.prompt if isinstance(body, TokenizeText) else self._render(body)
        tokens = self.tokenizer.encode(text, body.add_special_tokens, max(MAX_TOKENIZED, self.card.max_model_len))
        pieces = list(map(self.tokenizer.piece, tokens)) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self.card.max_model_len, "tokens": tokens, "token_strs": pieces}

    def detokenize(self, raw: bytes) -> Json:
        body = Detokenize.parse(read_fields(raw))
        self.check_name(body.model)
        if (highest := max(body.tokens, default=0)) >= (size := max(self.tokenizer.size, self.card.vocab_size)):
            raise InvalidRequest(f"tokens holds {highest}, but token ids are 0 to {size - 1}", "tokens")
        return {"prompt": self.tokenizer.decode(body.tokens)}

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {name!r} does not exist: this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def _render(self, body: Conversation) -> str:
        continues, variables = body.continue_final_message, body.chat_template_kwargs
        if continues and body.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequest(message, "continue_final_message")
        if effort := body.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        return self.template.render(
            [message.for_template() for message in body.messages],
            [tool.for_template() for tool in body.tools if body.tool_choice.mode != "none"],
            variables,
            add_generation_prompt=not continues and body.add_generation_prompt is not False,
            continue_final_message=continues,
            documents=body.documents,
        )

    def _toolset(self, body: ChatBody) -> Toolset | None:
        choice, functions = body.tool_choice, {tool.function.name: tool.function for tool in body.tools}
        if len(functions) < len(body.tools):
            raise InvalidRequest("two tools have the same name", "tools")
        if unknown := [name for name in choice.names or () if name not in functions]:
            raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not among the tools", "tool_choice")
        if choice.mode == "required" and not functions:
            raise InvalidRequest("tool_choice requires a call, but there are no tools", "tool_choice")
        if choice.mode == "none" or not functions:
            return None
        if choice.mode == "auto" and self.template.call_format is None:
            advice = "name a tool or require one, or start the server with --tool-call-parser"
            raise InvalidRequest(
                f"tool_choice cannot be auto, as this model's calls are unknown: {advice}", "tool_choice"
            )
        chosen = [functions[name] for name in choice.names or functions]
        strict = frozenset(function.name for function in chosen if function.strict)
        return Toolset(
            self.template.call_format or HERMES,
            {function.name: function.parameters for function in chosen},
            required=choice.mode != "auto",
            parallel=body.parallel_tool_calls and choice.mode != "named",
            strict=strict,
            exclusive=choice.names is not None,
        )

    def _add_grammar(self, order: Order) -> None:
        body, tools = order.body, order.tools
        name = order.grammar_field = "structured_outputs" if body.structured_outputs else "response_format"
        try:
            answer = (body.structured_outputs or body.response_format).answer()
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{name} cannot be used: {str(error)[:400]}", name) from None
        if (text := compose(self.tokenizer, answer, tools, order.thinking)) is None:
            return
        if tools and (answer is None or tools.required):
            name = order.grammar_field = "tools"
        if len(text) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"{name} makes a grammar of over {MAX_GRAMMAR_BYTES // 2**20} MiB", name)
        if body.min_tokens:
            raise InvalidRequest(f"min_tokens cannot go with {name}, which decides where a reply may end", "min_tokens")
        if not self.follows_grammars:
            advice = "it needs a BPE tokenizer with an end token, and the workers need the router's --tokenizer"
            raise InvalidRequest(f"{name} cannot be honoured: {advice}", name)
        order.grammar = Grammar(text, self.tokenizer.digest)

    def _prompt(self, order: Order, tokens: list[int], echo: str) -> Prompt:
        body, chains = order.body, {}
        job = self.card.job(tokens, body.sampling(self.card.max_model_len - len(tokens)), body.cache_salt)
        family = secrets.token_hex(16) if body.n > 1 else None
        job = replace(job, family=family, grammar=order.grammar, prompt_logprobs=body.prompt_top)
        for fingerprint, block_size in self.caches if job.prompt_logprobs is None else ():  # or else it takes no hit
            hashes: list[bytes] = []
            extend_chain(hashes, chain_root(fingerprint, job.cache_salt), tokens, Paging(block_size))
            chains[fingerprint, block_size] = hints(reversed(hashes))
        if isinstance(body, CompletionBody):
            echo = (echo or self.tokenizer.decode(tokens)) if body.echo else ""
        return Prompt(job, chains, echo)
