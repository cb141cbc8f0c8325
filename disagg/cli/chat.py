"""Running `disagg chat`. Answers go to standard output, and all else to standard error."""

import io
import sys
import time
from contextlib import suppress
from typing import Any

from disagg.cli.client import Client, Reply, ServerError, Usage
from disagg.cli.display import plain_console, printable
from disagg.config.errors import DisaggError

_PHASES = {"queue": "queue", "prefill": "prefill", "handoff": "hand-off"}


def run_chat(
    client: Client, model: str | None, system_prompt: str | None, fields: dict[str, Any], quick: str | None
) -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    message = sys.stdin.read() if quick == "-" else quick
    if message is not None and not message.strip():
        raise DisaggError("--quick: the message is empty")
    model = model or client.first_model()
    settled = {name: value for name, value in fields.items() if value is not None}
    conversation = Conversation(client, settled | {"model": model}, system_prompt)
    if message is not None:
        conversation.ask(message)
    elif sys.stdin.isatty():
        _note(f"{model} at {client.url}\nCtrl-C stops a reply, /new starts again, and Ctrl-D leaves.")
        _converse(conversation)
    else:
        for line in filter(str.strip, sys.stdin):
            conversation.ask(line.rstrip("\r\n"))


class Conversation:
    def __init__(self, client: Client, fields: dict[str, Any], system_prompt: str | None) -> None:
        self._client, self._fields = client, fields
        self._opening = [_message("system", system_prompt)] if system_prompt else []
        self.turns: list[dict[str, str]] = []

    def ask(self, text: str) -> None:
        """Send a message and show the reply.

        A reply stays in the conversation even if it is cut short, but a message that gets no answer is dropped.
        """
        question, shown = _message("user", text), _ShownReply()
        try:
            with self._client.chat(self._fields | {"messages": [*self._opening, *self.turns, question]}) as reply:
                shown.follow(reply)
        finally:
            if shown.answer.strip():
                self.turns += [question, _message("assistant", shown.answer)]
            shown.end()


class _ShownReply:
    def __init__(self) -> None:
        self.answer = ""
        self._reply: Reply | None = None
        self._usage: Usage | None = None
        self._finish_reason: str | None = None
        self._decode_s = 0.0
        self._errors = plain_console(stderr=True)
        self._writing: str | None = None  # "reasoning" or "answer"
        self._line_is_open = False

    def follow(self, reply: Reply) -> None:
        self._reply, began = reply, time.monotonic()
        for chunk in reply.chunks:
            self._usage = chunk.usage or self._usage
            for choice in chunk.choices:
                self.answer += choice.delta.content or ""
                self._finish_reason = choice.finish_reason or self._finish_reason
                self._decode_s = time.monotonic() - began
                self._write("reasoning", choice.delta.reasoning or "")
                self._write("answer", choice.delta.content or "")

    def end(self) -> None:
        self._end_line()
        if self._finish_reason == "length":
            _note("Cut off at the token limit.")
        if self._reply:
            _note("\n".join(" · ".join(facts) for facts in (self._place(self._reply), self._times(self._reply))))

    def _write(self, part: str, text: str) -> None:
        if part != self._writing:
            if not (text := text.lstrip("\n")):
                return
            self._end_line()
            self._writing, text = part, f"Reasoning: {text}" if part == "reasoning" else text
        if text:
            self._line_is_open = not text.endswith("\n")
            self._put(printable(text))

    def _end_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            self._put("\n")

    def _put(self, text: str) -> None:
        if self._writing == "reasoning":
            self._errors.out(text, style="dim italic", end="")
        else:
            print(text, end="", flush=True)

    def _place(self, reply: Reply) -> list[str]:
        facts = []
        if reply.decode_worker:
            prefill = f"Prefilled on {reply.prefill_worker}," if reply.prefill_worker else "Prefilled and"
            facts.append(f"{prefill} decoded on {reply.decode_worker}")
        if usage := self._usage:
            cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
            facts.append(f"{usage.prompt_tokens:,} in" + (f" ({cached:,} cached)" if cached else ""))
            facts.append(f"{usage.completion_tokens:,} out")
        return facts

    def _times(self, reply: Reply) -> list[str]:
        passed = [name for name in _PHASES if name in reply.times_s and (name != "handoff" or reply.prefill_worker)]
        facts = [f"{_PHASES[name]} {_duration(reply.times_s[name])}" for name in passed]
        facts.append(f"decode {_duration(self._decode_s)}")
        # The first token comes from the prefill. A reply that arrives all at once has no rate to measure.
        if self._usage and self._usage.completion_tokens > 1 and self._decode_s >= 0.01:
            facts.append(f"{(self._usage.completion_tokens - 1) / self._decode_s:.1f} tokens/s")
        return facts


def _converse(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # importing it gives `input` its editing keys and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are then one message
    while True:
        try:
            if (text := _prompt()).strip() == "/new":
                conversation.turns.clear()
                _note("This is a new conversation.")
            elif text.strip():
                try:
                    conversation.ask(text)
                except KeyboardInterrupt:
                    _note("Stopped.")
        except ServerError as error:
            advice = " (/new starts again)" if error.status == 400 and conversation.turns else ""
            _note(f"error: {error}{advice}", "red")
        except KeyboardInterrupt:
            _note("\nCtrl-D leaves.")
        except EOFError:
            return _note("")


def _prompt() -> str:
    on_screen = sys.stdout.isatty()  # otherwise `input` would write its prompt among the answers
    print(end="\n" if on_screen else "\n> ", file=sys.stderr, flush=True)
    return input("> " if on_screen else "")


def _message(role: str, text: str) -> dict[str, str]:
    # An argument that is not UTF-8 arrives with surrogates, which JSON cannot carry.
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _note(text: str, style: str = "dim") -> None:
    plain_console(stderr=True).out(printable(text), style=style)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{1 if seconds < 0.01 else 0}f} ms"
