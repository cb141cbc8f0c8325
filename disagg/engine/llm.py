"""Offline batches, in this process."""

import os
from collections.abc import Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from disagg.config.errors import DisaggError, InvalidRequest
from disagg.config.settings import EngineSettings
from disagg.engine.sequence import Output, Sequence
from disagg.engine.startup.build import start_engine
from disagg.protocol.sampling import Job, SamplingParams
from disagg.text.chat import ChatTemplate
from disagg.text.stream import TextStream
from disagg.text.tokenizer import Tokenizer, load_tokenizer

Prompt = str | Many[int] | Mapping[str, Any]
Conversation = Many[Mapping[str, Any]]


@dataclass(frozen=True)
class Logprob:
    logprob: float


@dataclass
class CompletionOutput:
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None  # at each position, by token: the chosen one and the likeliest
    finish_reason: str | None  # "stop", "length", or "error" if the model's logits were not finite


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0


class LLM:
    """One engine, with no router or hand-off. `settings` are the engine's flags, such as `max_model_len=4096`."""

    def __init__(self, model: str | os.PathLike[str], *, tokenizer: str | None = None, **settings: Any) -> None:
        self._engine = start_engine(os.fspath(model), EngineSettings.parse(**settings))
        self._card = card = self._engine.card
        self._tokenizer = load_tokenizer(tokenizer, card.source, card.revision)  # if None, prompts must be ids
        if self._tokenizer:
            self._card = card.with_eos(self._tokenizer.eos_token_id)

    def generate(
        self,
        prompts: Prompt | Many[Prompt],
        sampling_params: SamplingParams | Many[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. A prompt is text, token ids, or `{"prompt_token_ids": ids}`."""
        single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch: list[Any] = [prompts] if single else list(prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch):
            raise InvalidRequest(f"there are {len(batch)} prompts, but {len(each)} sampling parameters")
        jobs = [self._job(prompt, params) for prompt, params in zip(batch, each, strict=True)]
        results = self._run(jobs, use_tqdm)
        for result, prompt in zip(results, batch, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        return results

    def chat(
        self,
        messages: Conversation | Many[Conversation],
        sampling_params: SamplingParams | Many[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """The assistant's next turn in one conversation, or in each of several."""
        batch: list[Any] = [messages] if messages and isinstance(messages[0], Mapping) else list(messages)
        tokenizer = self._require_tokenizer()
        prompts = [tokenizer.encode(ChatTemplate(tokenizer).render(turns), add_special_tokens=False) for turns in batch]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise DisaggError(f"{self._card.source} has no tokenizer: pass tokenizer=, or use token ids alone")
        return self._tokenizer

    def _job(self, prompt: Prompt, params: SamplingParams) -> Job:
        if isinstance(prompt, Mapping):
            prompt = prompt.get("prompt_token_ids") or prompt.get("prompt") or []
        if params.stop:
            self._require_tokenizer()
        return self._card.job(
            self._require_tokenizer().encode(prompt) if isinstance(prompt, str) else list(prompt), params
        )

    def _run(self, jobs: list[Job], show_progress: bool) -> list[RequestOutput]:
        scheduler = self._engine.scheduler
        replies = {Sequence(str(index), job): _Reply(job, self._tokenizer) for index, job in enumerate(jobs)}
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[rate]:,.0f} tokens/s")
        with Progress(*columns, console=Console(stderr=True), disable=not show_progress) as progress:
            task = progress.add_task("Generating", total=len(jobs), rate=0)
            tokens = finished = 0
            try:
                for sequence in replies:
                    scheduler.submit(sequence)
                while not scheduler.idle:
                    for output in self._engine.step():
                        if replies[output.sequence].result.outputs[0].finish_reason:
                            continue  # drafts were accepted past a stop string
                        tokens += 1
                        if replies[output.sequence].add(output):
                            scheduler.release(output.sequence)
                            finished += 1
                    progress.update(task, completed=finished, rate=tokens / (progress.tasks[0].elapsed or 1))
            except BaseException:
                # Ctrl-C in a notebook must leave an engine that still works.
                self._engine.reset()
                raise
        return [reply.result for reply in replies.values()]


class _Reply:
    def __init__(self, job: Job, tokenizer: Tokenizer | None) -> None:
        self._completion = CompletionOutput("", [], None if job.params.logprobs is None else [], None)
        self._text = TextStream(tokenizer, job) if tokenizer else None
        self.result = RequestOutput(None, job.prompt, [self._completion])

    def add(self, output: Output) -> bool:
        """Add a token to the reply, and return whether it was the last."""
        completion, sample, reason = self._completion, output.sample, output.finish_reason
        if output.position == 0:
            self.result.num_cached_tokens = output.sequence.kv.num_hit_tokens
        if reason != "error":
            completion.token_ids.append(sample.token)
            if completion.logprobs is not None and sample.logprobs:
                entries = [(sample.token, sample.logprobs.chosen), *sample.logprobs.top]
                completion.logprobs.append({token: Logprob(value) for token, value in entries})
            if self._text:
                text, reason = self._text.push(sample.token, reason)
                completion.text += text
        completion.finish_reason = reason
        return reason is not None
