"""Runs the scheduler's steps: lays each out for the forward pass on every rank, and samples."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.forward import Batch, Forward, OnLayers, OnScores, Seats, Stage, cache_of
from disagg.engine.logprobs import PromptScores
from disagg.engine.sampler import Drawn, Masks, Row, Sampler
from disagg.engine.sequence import Chunk, Sequence, Step
from disagg.engine.speculation.proposer import Proposer
from disagg.kvcache.storage import KVStorage
from disagg.protocol.sampling import Sample
from disagg.text.constraint import after, allowed_tokens


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that has been launched."""

    step: Step
    launched_at: float
    drawn: Drawn | None
    prompt_scores: PromptScores | None
    wait_for_device: Callable[[], None]

    def wait(self) -> list[Sample]:
        self.wait_for_device()
        samples = self.drawn.read() if self.drawn else []
        if self.prompt_scores:
            self.prompt_scores.deliver()
            for row, (sequence, _) in enumerate(_rows(self.step)):
                if sequence.prompt_top is not None:
                    samples[row] = Sample(samples[row].token, samples[row].logprobs, sequence.prompt_logprobs)
                    sequence.prompt_logprobs = []
        return samples


class Runner:
    """A token that the host has not seen yet is read from the sampler's output.

    So `launch` waits for a GPU only for drafts, and, once the forward pass is under way, for a grammar's token.
    """

    def __init__(
        self, target: Stage, proposer: Proposer | None, group: TensorParallelGroup, device: torch.device
    ) -> None:
        self.kernels, self.limits, self.device, self._proposer = target.kernels, target.limits, device, proposer
        stages = [target, *(proposer.stages if proposer else ())]
        self.cache = cache_of(target.model, stages[1:])
        self.storages = {layout: KVStorage(layout, 1, device) for layout in self.cache.groups}  # enough to rehearse on
        seats = Seats(self.cache.paging, self.limits, device)
        self.forwards = [Forward(stage, seats, self.storages, group) for stage in stages]
        self.forward = self.forwards[0]
        self.tell_ranks: Callable[[Batch], None] = lambda batch: None  # while starting, each rank runs its own steps
        self._sampler = Sampler(self.kernels, seats.latest[:-1], self.limits.max_seqs, self.limits.vocab_size)
        self._table_lengths = [0] * self.limits.max_seqs
        self._new_blocks: list[tuple[int, int, int]] = []  # for the next batch to carry
        self._sampled_rows = [0] * self.limits.max_seqs  # where each seat was in the latest sampling
        self._guesses: list[tuple[list[tuple[Chunk, int]], Tensor]] = []
        self._drafted: dict[Sequence, tuple[int, int]] = {}  # in the last step: its first draft's row and position
        self._previous: Flight | None = None

    def capture(self, rehearse: bool) -> None:
        for forward in self.forwards:
            forward.capture(rehearse)

    def drop_graphs(self) -> None:
        for forward in self.forwards:
            forward.graphs = None

    def allocate(self, num_blocks: int, num_slots: int) -> None:
        counts = {layout: num_slots if layout.kind == "state" else num_blocks for layout in self.cache.groups}
        self.storages = {layout: KVStorage(layout, count, self.device) for layout, count in counts.items()}
        for forward in self.forwards:
            forward.use(self.storages)

    @torch.inference_mode()
    def launch(self, step: Step, on_layers: OnLayers | None = None) -> Flight:
        # Triton and CUDA graphs launch on the thread's current GPU, which may be another engine's, or never set.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            return self._launch(step, on_layers)

    def _launch(self, step: Step, on_layers: OnLayers | None) -> Flight:
        launched_at = time.perf_counter()
        self._seat(step)
        if self._proposer and (roomy := [chunk for chunk in step if chunk.room]):
            self._draft(self._proposer, roomy)
        batch, scores = self._lay_out(step)
        if self.cache.state:
            self._lay_out_states(step, batch, self.storages[self.cache.state].num_blocks)
        drawn = None
        if (logits := self.run(batch, on_layers, scores.on_logits if scores else None)) is not None:
            rows = _rows(step)
            seats = np.array([sequence.seat for sequence, _ in rows])
            positions = np.array([c.start + c.count + i for c in step if c.samples for i in range(1 + len(c.drafts))])
            drawn = self._sampler.sample(logits, rows, seats, positions, self._masks(rows, batch))
        if self._proposer:
            self._proposer.follow(step, batch, self)
        self._previous = Flight(step, launched_at, drawn, scores, self.checkpoint())
        return self._previous

    def run(self, batch: Batch, on_layers: OnLayers | None = None, on_scores: OnScores | None = None) -> Tensor | None:
        batch.new_blocks, self._new_blocks = self._new_blocks, []
        self.tell_ranks(batch)
        return self.forwards[batch.stage].run(batch, on_layers, on_scores)

    def draw(self, logits: Tensor, rows: list[tuple[Chunk, int]]) -> None:
        seats, positions = np.array([(chunk.sequence.seat, chunk.start + depth) for chunk, depth in rows]).T
        self._guesses.append((rows, self._sampler.guess(logits, seats, positions)))

    def checkpoint(self) -> Callable[[], None]:
        """A call, for any thread, that returns once all that has been launched so far is complete."""
        if self.device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def _seat(self, step: Step) -> None:
        for chunk in step:
            sequence, seat = chunk.sequence, chunk.sequence.seat
            if chunk.fresh:
                self._table_lengths[seat] = 0
                self._sampler.seat(sequence)
            if (known := self._table_lengths[seat]) < len(sequence.tail) + len(sequence.blocks):
                table = sequence.table
                self._new_blocks += [(seat, index, block) for index, block in enumerate(table[known:], known)]
                self._table_lengths[seat] = len(table)

    def _draft(self, proposer: Proposer, chunks: list[Chunk]) -> None:
        self._guesses.clear()
        proposer.propose(chunks, self)
        if self._guesses:
            self.checkpoint()()
        for rows, tokens in self._guesses:
            for (chunk, _), token in zip(rows, tokens.tolist(), strict=True):
                chunk.drafts = [*chunk.drafts, max(token, 0)]  # logits that are not finite only make a poor guess

    def _masks(self, rows: list[Row], batch: Batch) -> Masks | None:
        if not (bound := {row: sequence.constraint for row, (sequence, _) in enumerate(rows) if sequence.constraint}):
            return None
        matchers: list[LLMatcher | None] = []
        latest = None
        for row, constraint in bound.items():
            sequence, drafts = rows[row]
            if drafts:
                matchers.append(after(matchers[-1], drafts[-1]))
                continue
            output = sequence.tokens[sequence.prompt_len :]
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
            batch.spans.append((seat, chunk.start, chunk.count + len(chunk.drafts)))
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
                batch.sampled += range(len(batch.tokens) - 1, len(batch.tokens) + len(chunk.drafts))
                batch.tokens += chunk.drafts
        return batch, scores

    def _lay_out_states(self, step: Step, batch: Batch, slots: int) -> None:
        """A stream whose drafts held is always in the next step, which adds them to its state."""
        drafted, self._drafted, row = self._drafted, {}, 0
        for chunk in step:
            sequence = chunk.sequence
            read, write = chunk.slots or (sequence.seat % slots,) * 2  # a made-up step has none
            batch.states.append((row, chunk.count + len(chunk.drafts), chunk.count, read if chunk.start else -1, write))
            first, position = drafted.get(sequence, (0, chunk.start))
            if (held := chunk.start - position) and not chunk.fresh:
                batch.accepted.append((first, held, held, read, read))
            if chunk.drafts:
                self._drafted[sequence] = row + 1, chunk.start + 1
            row += chunk.count + len(chunk.drafts)


def _rows(step: Step) -> list[Row]:
    return [(c.sequence, c.drafts[:ahead]) for c in step if c.samples for ahead in range(1 + len(c.drafts))]
