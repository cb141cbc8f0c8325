"""Runs the scheduler's steps: lays each out for the forward pass on every rank, and samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from disagg.engine.forward import Batch, Forward, Limits, OnLayers
from disagg.engine.logprobs import PromptScores
from disagg.engine.sampler import Drawn, Masks, Sampler
from disagg.engine.sequence import Chunk, Step
from disagg.kernels.interface import Kernels
from disagg.models.group import Group
from disagg.models.layers import Model
from disagg.protocol.sampling import Sample
from disagg.text.constraint import allowed_tokens


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that has been launched."""

    step: Step
    drawn: Drawn | None
    prompt_scores: PromptScores | None
    wait_for_device: Callable[[], None]

    def wait(self) -> list[Sample]:
        self.wait_for_device()
        samples = self.drawn.read() if self.drawn else []
        if self.prompt_scores:
            self.prompt_scores.deliver()
            for row, sequence in enumerate(chunk.sequence for chunk in self.step if chunk.samples):
                if sequence.prompt_top is not None:
                    samples[row] = Sample(samples[row].token, samples[row].logprobs, sequence.prompt_logprobs)
                    sequence.prompt_logprobs = []
        return samples


class Runner:
    """A token that the host has not seen yet is read from the sampler's output.

    So `launch` waits for a GPU only where a grammar needs that token, and only once the forward pass is under way.
    """

    def __init__(self, model: Model, kernels: Kernels, limits: Limits, group: Group, device: torch.device) -> None:
        self.kernels, self.limits, self.device = kernels, limits, device
        self.forward = Forward(model, kernels, limits, group, device)
        self.tell_ranks: Callable[[Batch], None] = lambda batch: None  # while starting, each rank runs its own steps
        self._sampler = Sampler(kernels, self.forward.latest[:-1], limits.vocab_size)
        self._table_lengths = [0] * limits.max_seqs
        self._sampled_rows = [0] * limits.max_seqs  # where each seat was in the latest sampling
        self._previous: Flight | None = None

    @torch.inference_mode()
    def launch(self, step: Step, on_layers: OnLayers | None = None) -> Flight:
        batch, scores = self._lay_out(step)
        self.tell_ranks(batch)
        drawn = None
        if (logits := self.forward.run(batch, on_layers, scores.on_logits if scores else None)) is not None:
            chunks = [chunk for chunk in step if chunk.samples]
            seats, positions = np.array([(chunk.sequence.seat, chunk.start + chunk.count) for chunk in chunks]).T
            drawn = self._sampler.sample(logits, chunks, seats, positions, self._masks(chunks, batch))
        self._previous = Flight(step, drawn, scores, self.checkpoint())
        return self._previous

    def checkpoint(self) -> Callable[[], None]:
        """A call, for any thread, that returns once all that has been launched so far is complete."""
        return torch.cuda.current_stream().record_event().synchronize if self.device.type == "cuda" else lambda: None

    def _masks(self, chunks: list[Chunk], batch: Batch) -> Masks | None:
        if not (bound := {row: c.sequence.constraint for row, c in enumerate(chunks) if c.sequence.constraint}):
            return None
        matchers, latest = [], None
        for row, constraint in bound.items():
            output = chunks[row].sequence.tokens[chunks[row].sequence.prompt_len :]
            if (unread := batch.unread.get(batch.sampled[row])) is not None:
                assert self._previous and self._previous.drawn
                self._previous.wait_for_device()
                latest = latest or self._previous.drawn.tokens.tolist()
                output.append(latest[unread])
            matchers.append(constraint.follow(output))
        return np.array(list(bound)), allowed_tokens(matchers, self.limits.vocab_size)

    def _lay_out(self, step: Step) -> tuple[Batch, PromptScores | None]:
        batch, scores = Batch(), None
        for chunk in step:
            sequence, seat = chunk.sequence, chunk.sequence.seat
            if chunk.fresh:
                self._table_lengths[seat] = 0
                self._sampler.seat(sequence)
            if (known := self._table_lengths[seat]) < len(sequence.tail) + len(sequence.blocks):
                table = sequence.table
                batch.new_blocks += [(seat, index, block) for index, block in enumerate(table[known:], known)]
                self._table_lengths[seat] = len(table)
            batch.spans.append((seat, chunk.start, chunk.count))
            if chunk.start < len(sequence.tokens):
                if sequence.prompt_top is not None:
                    scores, first = scores or PromptScores(), len(batch.tokens)
                    batch.scored += range(first, first + scores.add(chunk, sequence.prompt_top))
                batch.tokens += sequence.tokens[chunk.start : chunk.start + chunk.count]
            else:
                batch.unread[len(batch.tokens)] = self._sampled_rows[seat]
                batch.tokens.append(0)
            if chunk.samples:
                self._sampled_rows[seat] = len(batch.sampled)
                batch.sampled.append(len(batch.tokens) - 1)
        return batch, scores
