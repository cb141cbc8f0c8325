"""A step's forward pass on one rank."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import torch
from torch import Tensor

from disagg.engine.graphs import Graphs, graph_sizes
from disagg.kernels.interface import AttentionMetadata, Kernels, Spans
from disagg.kernels.upload import InputBuffer, upload
from disagg.kvcache.storage import KVStorage
from disagg.models.group import Group
from disagg.models.layers import Model

OnLayers = Callable[[int], None]  # told for how many layers the KV's writes have been launched
OnScores = Callable[[Tensor], None]  # given the logits of a batch's `scored`, some rows at a time


@dataclass(frozen=True, slots=True)
class Limits:
    max_seqs: int
    max_tokens: int  # in a step
    max_len: int
    vocab_size: int


class Batch(msgspec.Struct, tag=True):
    """A step as plain numbers, which is all that other ranks learn of it."""

    spans: list[tuple[int, int, int]] = []  # seat, start, count
    tokens: list[int] = []
    unread: dict[int, int] = {}  # a token that the host has not seen: its row in the latest sampling
    sampled: list[int] = []  # the tokens whose logits are wanted
    scored: list[int] = []  # those whose logits judge the prompt's next token
    new_blocks: list[tuple[int, int, int]] = []  # seat, index, block


class Forward:
    def __init__(self, model: Model, kernels: Kernels, limits: Limits, group: Group, device: torch.device) -> None:
        self._model, self._layout = model, model.attention.layout
        self._limits, self._group, self._device = limits, group, device
        self._planner = kernels.planner(model.attention, limits.max_seqs, limits.max_tokens, device)
        tokens = (limits.max_tokens,)
        self._inputs = InputBuffer(
            device, tokens=tokens, unread=tokens, positions=tokens, slots=tokens, sampled=(limits.max_seqs,)
        )
        paging = self._layout.paging
        self._tables = np.zeros((limits.max_seqs, paging.tail + paging.spanning(limits.max_len)), np.int32)
        self._device_tables = torch.from_numpy(self._tables).to(device)  # on a CPU, the same memory
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # The sampler writes here, and the next step reads here. The extra last entry stays 0.
        self.latest = torch.zeros(limits.max_seqs + 1, dtype=torch.int32, device=device)
        self.graphs: Graphs | None = None
        self.steps: Counter[str] = Counter()  # since the pool was made, by how they were launched
        self.storage = KVStorage(self._layout, 1, device)  # enough to rehearse on

    def allocate(self, num_blocks: int) -> None:
        assert self.graphs is None, "graphs hold the old pool's address"
        self.storage = KVStorage(self._layout, num_blocks, self._device)
        self.steps.clear()

    @torch.inference_mode()
    def capture(self, rehearse: bool) -> None:
        if self._capture_stream is None:
            return
        sizes = [
            (size, with_prompts)
            for with_prompts in (False, True)
            for size in graph_sizes(self._limits.max_seqs, self._limits.max_tokens, with_prompts)
            if size > with_prompts and self._planner.graph_tokens(self._tiny_spans(with_prompts))
        ]
        for size, with_prompts in sorted(sizes, reverse=True):
            spans = self._tiny_spans(with_prompts)
            self._stage(spans, Batch(tokens=[0] * int(spans.counts[0])), size)
            forward = partial(self._forward, size, self._planner.plan(spans, size))
            if self.graphs is None:
                self.graphs = Graphs(self._capture_stream, forward())
            self.graphs.capture(size, with_prompts, forward, rehearse)

    @torch.inference_mode()
    def run(self, batch: Batch, on_layers: OnLayers | None = None, on_scores: OnScores | None = None) -> Tensor | None:
        """The wanted logits, if any are. `on_layers` hears nothing of a step that is small enough for a graph."""
        if batch.new_blocks:
            update = np.array(batch.new_blocks, np.int32).T.copy()
            self._tables[update[0], update[1]] = update[2]
            seats, indices, blocks = upload(update, self._device)
            self._device_tables[seats, indices] = blocks
        if batch.unread:
            self._group.broadcast(self.latest)
        seats, starts, counts = np.array(batch.spans).T
        spans = Spans(seats, starts, counts, self._tables)
        with_prompts, needed = spans.num_decodes < len(counts), self._planner.graph_tokens(spans)
        size = self.graphs.size_for(needed, with_prompts) if self.graphs and needed else None
        self._stage(spans, batch, size or len(batch.tokens))
        plan = self._planner.plan(spans, size)
        self.steps["graph" if size else "eager"] += 1
        if self.graphs and size:
            hidden = self.graphs.replay(size, with_prompts)
        else:
            hidden = self._forward(len(batch.tokens), plan, on_layers)
        # No more rows than a step may sample, for that is what the memory was measured with.
        for rows in upload(np.array(batch.scored), self._device).split(self._limits.max_seqs) if batch.scored else ():
            logits = self._model.head(hidden[rows])
            if on_scores:
                on_scores(logits)
            del logits
        if (count := len(batch.sampled)) < len(batch.tokens):
            hidden = hidden.index_select(0, self._inputs.device["sampled"][:count])
        return self._model.head(hidden[:count]) if count else None

    def _stage(self, spans: Spans, batch: Batch, size: int) -> None:
        host, count, block_size = self._inputs.host, len(batch.tokens), self._layout.block_size
        positions = np.arange(count) + np.repeat(spans.starts - spans.offsets, spans.counts)
        blocks = self._tables[np.repeat(spans.seats, spans.counts), positions // block_size]
        for name, values, padding in (
            ("tokens", batch.tokens, 0),
            ("positions", positions, 0),
            ("slots", blocks * block_size + positions % block_size, -1),
        ):
            host[name][:count], host[name][count:size] = values, padding
        host["unread"][:size] = self._limits.max_seqs
        host["unread"][list(batch.unread)] = list(batch.unread.values())
        host["sampled"][: len(batch.sampled)] = batch.sampled
        self._inputs.flush()

    def _forward(self, size: int, plan: object, on_layers: OnLayers | None = None) -> Tensor:
        inputs = {name: tensor[:size] for name, tensor in self._inputs.device.items()}
        # Of each pair one is 0. This also turns the sampler's NO_TOKEN into a token that exists.
        tokens = torch.maximum(inputs["tokens"], self.latest.index_select(0, inputs["unread"]))
        metadata = AttentionMetadata(self._layout, inputs["positions"], inputs["slots"], self._device_tables, plan)
        if on_layers:
            layers = itertools.count(1)
            metadata = replace(metadata, on_attended=lambda: on_layers(next(layers)))
        return self._model.forward(tokens, metadata, self.storage.layers)

    def _tiny_spans(self, with_prompts: bool) -> Spans:
        return Spans(np.array([0]), np.array([0]), np.array([1 + with_prompts]), self._tables)
