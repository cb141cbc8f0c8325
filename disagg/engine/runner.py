"""Runs the scheduler's steps on the device."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from disagg.engine.graphs import Graphs, graph_sizes
from disagg.engine.sampler import Drawn, Sampler
from disagg.engine.sequence import Step
from disagg.kernels.interface import AttentionMetadata, Kernels, Spans
from disagg.kernels.upload import InputBuffer, upload
from disagg.kvcache.storage import KVStorage
from disagg.models.layers import Model
from disagg.protocol.layout import blocks_for
from disagg.protocol.sampling import Sample


@dataclass(frozen=True, slots=True)
class Limits:
    max_seqs: int
    max_tokens: int  # in a step
    max_len: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that has been launched."""

    step: Step
    drawn: Drawn | None
    done: torch.cuda.Event | None

    def wait(self) -> list[Sample]:
        if self.done is not None:
            self.done.synchronize()
        return self.drawn.read() if self.drawn else []


class Runner:
    """`launch` never waits for a GPU. A token that the host has not seen yet is read from the sampler's output."""

    def __init__(self, model: Model, kernels: Kernels, limits: Limits, device: torch.device) -> None:
        self.limits, self.device = limits, device
        self._model, self._layout = model, model.attention.layout
        self._planner = kernels.planner(model.attention, limits.max_seqs, limits.max_tokens, device)
        self._sampler = Sampler(kernels, limits.max_seqs, limits.vocab_size, device)
        tokens = (limits.max_tokens,)
        self._inputs = InputBuffer(
            device, tokens=tokens, unread=tokens, positions=tokens, slots=tokens, last_rows=(limits.max_seqs,)
        )
        self._tables = np.zeros((limits.max_seqs, blocks_for(limits.max_len, self._layout.block_size)), np.int32)
        self._device_tables = torch.from_numpy(self._tables).to(device)  # on a CPU, the same memory
        self._table_lengths = [0] * limits.max_seqs
        self._sampled_rows = np.zeros(limits.max_seqs, np.int32)  # where each seat was in the latest sampling
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graphs: Graphs | None = None
        self.steps: Counter[str] = Counter()  # since the pool was made, by how they were launched
        self.storage = KVStorage(self._layout, 1, device)  # enough to rehearse on

    def drop_graphs(self) -> None:
        self.graphs = None

    def allocate(self, num_blocks: int) -> None:
        assert self.graphs is None, "graphs hold the old pool's address"
        self.storage = KVStorage(self._layout, num_blocks, self.device)
        self.steps.clear()

    @torch.inference_mode()
    def capture(self, rehearse: bool) -> None:
        if self._capture_stream is None:
            return
        limits = self.limits
        sizes = [
            (size, with_prompts)
            for with_prompts in (False, True)
            for size in graph_sizes(limits.max_seqs, limits.max_tokens, with_prompts)
            if size > with_prompts and self._planner.graph_tokens(self._tiny_spans(with_prompts))
        ]
        for size, with_prompts in sorted(sizes, reverse=True):
            spans = self._tiny_spans(with_prompts)
            self._stage(spans, [0] * int(spans.counts[0]), {}, size)
            forward = partial(self._forward, size, self._planner.plan(spans, size))
            if self.graphs is None:
                self.graphs = Graphs(self._capture_stream, forward())
            self.graphs.capture(size, with_prompts, forward, rehearse)

    @torch.inference_mode()
    def launch(self, step: Step) -> Flight:
        tokens: list[int] = []
        unread: dict[int, int] = {}
        for chunk in step:
            sequence = chunk.sequence
            if chunk.fresh:
                self._table_lengths[sequence.seat] = 0
                self._sampler.seat(sequence)
            if chunk.start < len(sequence.tokens):
                tokens += sequence.tokens[chunk.start : chunk.start + chunk.count]
            else:
                unread[len(tokens)] = sequence.seat
                tokens.append(0)
        self._extend_tables(step)
        seats, starts, counts = np.array([(c.sequence.seat, c.start, c.count) for c in step]).T
        spans = Spans(seats, starts, counts, self._tables)
        sampling = np.flatnonzero([chunk.samples for chunk in step])
        self._inputs.host["last_rows"][: len(sampling)] = np.cumsum(counts)[sampling] - 1

        hidden = self._run(spans, tokens, unread)
        drawn = None
        if count := len(sampling):
            all_rows = count == len(tokens)
            hidden = hidden[:count] if all_rows else hidden.index_select(0, self._inputs.device["last_rows"][:count])
            chunks = [chunk for chunk in step if chunk.samples]
            drawn = self._sampler.sample(self._model.head(hidden), chunks, seats[sampling], (starts + counts)[sampling])
            self._sampled_rows[seats[sampling]] = np.arange(count)
        done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        return Flight(step, drawn, done)

    def _run(self, spans: Spans, tokens: list[int], unread: dict[int, int]) -> Tensor:
        with_prompts = spans.num_decodes < len(spans.counts)
        needed = self._planner.graph_tokens(spans)
        size = self.graphs.size_for(needed, with_prompts) if self.graphs and needed else None
        self._stage(spans, tokens, unread, size or len(tokens))
        plan = self._planner.plan(spans, size)
        self.steps["graph" if size else "eager"] += 1
        return self.graphs.replay(size, with_prompts) if self.graphs and size else self._forward(len(tokens), plan)

    def _stage(self, spans: Spans, tokens: list[int], unread: dict[int, int], size: int) -> None:
        host, count, block_size = self._inputs.host, len(tokens), self._layout.block_size
        positions = np.arange(count) + np.repeat(spans.starts - spans.offsets, spans.counts)
        blocks = self._tables[np.repeat(spans.seats, spans.counts), positions // block_size]
        for name, values, padding in (
            ("tokens", tokens, 0),
            ("positions", positions, 0),
            ("slots", blocks * block_size + positions % block_size, -1),
        ):
            host[name][:count], host[name][count:size] = values, padding
        host["unread"][:size] = self.limits.max_seqs
        host["unread"][list(unread)] = self._sampled_rows[list(unread.values())]
        self._inputs.flush()

    def _forward(self, size: int, plan: object) -> Tensor:
        inputs = {name: tensor[:size] for name, tensor in self._inputs.device.items()}
        # Of each pair one is 0. This also turns the sampler's NO_TOKEN into a token that exists.
        tokens = torch.maximum(inputs["tokens"], self._sampler.latest.index_select(0, inputs["unread"]))
        metadata = AttentionMetadata(self._layout, inputs["positions"], inputs["slots"], self._device_tables, plan)
        return self._model.forward(tokens, metadata, self.storage.layers)

    def _extend_tables(self, step: Step) -> None:
        places: list[int] = []
        blocks: list[int] = []
        for chunk in step:
            seat, held = chunk.sequence.seat, chunk.sequence.blocks
            if (known := self._table_lengths[seat]) < len(held):
                row = seat * self._tables.shape[1]
                places += range(row + known, row + len(held))
                blocks += held[known:]
                self._table_lengths[seat] = len(held)
        if places:
            update = np.array([places, blocks], np.int32)
            self._tables.ravel()[update[0]] = update[1]
            where, what = upload(update, self.device)
            self._device_tables.view(-1)[where] = what

    def _tiny_spans(self, with_prompts: bool) -> Spans:
        return Spans(np.array([0]), np.array([0]), np.array([1 + with_prompts]), self._tables)
