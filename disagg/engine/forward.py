"""A step's forward pass on one rank."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import torch
from torch import Tensor

from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.graphs import Graphs, Kind, graph_sizes
from disagg.kernels.interface import AttentionMetadata, Kernels, Spans
from disagg.kernels.recurrence import StatePlan, StatePlanner
from disagg.kernels.upload import InputBuffer, upload
from disagg.kvcache.storage import KVStorage
from disagg.models.interface import Model
from disagg.protocol.layout import Cache, KVLayout
from disagg.protocol.paging import Paging

OnLayers = Callable[[int], None]  # told for how many layers the KV's writes have been launched
OnScores = Callable[[Tensor], None]  # given the logits of a batch's `scored`, some rows at a time

_MOST_ROWS_WITH_DRAFTS = 256
_FEW_TOKENS = 1024  # a step of so few has its own input buffer, which is quick to send


@dataclass(frozen=True, slots=True)
class Limits:
    max_seqs: int
    max_tokens: int  # in a step
    max_len: int
    vocab_size: int
    longest_run: int = 1  # a token and its drafts

    @property
    def max_rows(self) -> int:
        """That a step samples. Past a few hundred a step is bound by arithmetic, and drafts gain nothing."""
        return min(max(self.max_seqs, min(self.max_seqs * self.longest_run, _MOST_ROWS_WITH_DRAFTS)), self.max_tokens)


@dataclass(frozen=True)
class Stage:
    """A model, and the steps that it is given."""

    model: Model
    kernels: Kernels
    limits: Limits
    longest_run: int = 1
    prompts: bool = True
    attends: bool = True  # or else it only writes KV


def cache_of(target: Model, drafting: Sequence[Stage]) -> Cache:
    paged = dict.fromkeys(model.attention.layout for model in (target, *(stage.model for stage in drafting)))
    return Cache((*paged, target.state.layout) if target.state else (*paged,))


class Batch(msgspec.Struct, tag=True):
    """A step as plain numbers, which is all that other ranks learn of it."""

    spans: list[tuple[int, int, int]] = []  # seat, start, count
    tokens: list[int] = []
    unread: dict[int, int] = {}  # a token that the host has not seen: its row in the latest sampling
    sampled: list[int] = []  # the tokens whose logits are wanted
    scored: list[int] = []  # those whose logits judge the prompt's next token
    new_blocks: list[tuple[int, int, int]] = []  # seat, index, block
    stage: int = 0  # the target, or one of a proposer's
    carried: list[int] = []
    states: list[tuple[int, int, int, int, int]] = []  # for each span, as a recurrent layer's `RecurrentSpans` has it
    accepted: list[tuple[int, int, int, int, int]] = []  # the same for the last step's drafts that held


class Seats:
    """What all of a rank's stages share."""

    def __init__(self, paging: Paging, limits: Limits, device: torch.device) -> None:
        self.paging = paging
        self.tables = np.zeros((limits.max_seqs, paging.tail + paging.spanning(limits.max_len)), np.int32)
        self.device_tables = torch.from_numpy(self.tables).to(device)  # on a CPU, the same memory
        # The sampler writes here, and the next batch reads here. The extra last entry stays 0.
        self.latest = torch.zeros(limits.max_rows + 1, dtype=torch.int32, device=device)
        self.capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def update(self, new_blocks: list[tuple[int, int, int]]) -> None:
        update = np.array(new_blocks, np.int32).T.copy()
        self.tables[update[0], update[1]] = update[2]
        seats, indices, blocks = upload(update, self.device_tables.device)
        self.device_tables[seats, indices] = blocks


class Forward:
    def __init__(
        self, stage: Stage, seats: Seats, storages: dict[KVLayout, KVStorage], group: TensorParallelGroup
    ) -> None:
        limits, device = stage.limits, seats.latest.device
        self._stage, self._model, self._layout = stage, stage.model, stage.model.attention.layout
        self._seats, self._limits, self._group, self._device = seats, limits, group, device
        self._shape = replace(stage.model.attention, max_verify_tokens=stage.longest_run)
        if stage.attends:
            self._planner = stage.kernels.planner(self._shape, limits.max_seqs, limits.max_tokens, device)
        sizes = limits.max_seqs, limits.max_tokens, stage.longest_run, limits.max_rows
        self._state_planner = StatePlanner(stage.model.state, *sizes, device) if stage.model.state else None
        names = ("tokens", "unread", "positions", "slots", "carried")[: 4 + (not stage.prompts)]
        self._inputs = [
            InputBuffer(device, sampled=(limits.max_rows,), **dict.fromkeys(names, (size,)))
            for size in (_FEW_TOKENS, limits.max_tokens)
        ]
        first = 0 if self._layout.paging.tail else seats.paging.tail + seats.paging.lead
        self._tables, self._device_tables = seats.tables[:, first:], seats.device_tables[:, first:]
        self._capture_stream = seats.capture_stream if stage.attends else None
        self.graphs: Graphs | None = None
        self.steps: Counter[str] = Counter()  # since the pool was made, by how they were launched
        self.use(storages)

    def use(self, storages: dict[KVLayout, KVStorage]) -> None:
        assert self.graphs is None, "graphs hold the old pool's address"
        self.storage, state = storages[self._layout], self._model.state
        self._caches = self.storage.layers + (storages[state.layout].layers if state else ())
        self.steps.clear()

    @torch.inference_mode()
    def capture(self, rehearse: bool) -> None:
        if self._capture_stream is None:
            return
        limits, run = self._limits, self._stage.longest_run
        kinds = {Kind.DECODES: (1, limits.max_seqs)}  # the tokens of one span that makes such a step, and the most
        kinds |= {Kind.MIXED: (run + 1, limits.max_tokens)} if self._stage.prompts else {}
        kinds |= {Kind.RUNS: (2, limits.max_rows)} if run > 1 else {}
        sizes = [
            (size, kind, least)
            for kind, (least, most) in kinds.items()
            for size in graph_sizes(most, kind)
            if size >= least and self._planner.graph_tokens(self._one_span(least))
        ]
        for size, kind, least in sorted(sizes, reverse=True):
            spans, batch = self._one_span(least), Batch(tokens=[0] * least, states=[(0, least, least, -1, 0)])
            self._fill_inputs(spans, batch, size)
            states = self._plan_states(spans, batch, size)
            forward = partial(self._forward, size, self._planner.plan(spans, size), states)
            if self.graphs is None:
                self.graphs = Graphs(self._capture_stream, forward())
            self.graphs.capture(size, kind, forward, rehearse)

    @torch.inference_mode()
    def run(self, batch: Batch, on_layers: OnLayers | None = None, on_scores: OnScores | None = None) -> Tensor | None:
        """The wanted logits, if any are. `on_layers` hears nothing of a step that is small enough for a graph."""
        if batch.new_blocks:
            self._seats.update(batch.new_blocks)
        if batch.unread:
            self._group.broadcast(self._seats.latest)
        seats, starts, counts = np.array(batch.spans).T
        spans = Spans(seats, starts, counts, self._tables)
        kind = (
            Kind.DECODES
            if len(counts) == len(batch.tokens)
            else Kind.RUNS
            if self._shape.is_verify_step(spans)
            else Kind.MIXED
        )
        size = None
        if self.graphs and (needed := self._planner.graph_tokens(spans)):
            size = self.graphs.size_for(needed, kind)
        inputs = self._fill_inputs(spans, batch, size or len(batch.tokens))
        plan = self._planner.plan(spans, size) if self._stage.attends else None
        states = self._plan_states(spans, batch, size)
        self.steps["graph" if size else "eager"] += 1
        if self.graphs and size:
            hidden = self.graphs.replay(size, kind)
        else:
            hidden = self._forward(len(batch.tokens), plan, states, on_layers)
        # Blocks are shipped and reused once the first rank is done. Elsewhere the sum after attention makes that safe.
        if not self._stage.attends:
            self._group.barrier(self._device)
        # No more rows than a step may sample, for that is what the memory was measured with.
        for rows in upload(np.array(batch.scored), self._device).split(self._limits.max_seqs) if batch.scored else ():
            logits = self._model.head(hidden[rows])
            if on_scores:
                on_scores(logits)
            del logits
        if (count := len(batch.sampled)) < len(batch.tokens):
            hidden = hidden.index_select(0, inputs.device["sampled"][:count])
        return self._model.head(hidden[:count]) if count else None

    def _fill_inputs(self, spans: Spans, batch: Batch, size: int) -> InputBuffer:
        inputs, (seats, positions) = self._inputs[size > _FEW_TOKENS], spans.token_coordinates
        host, count, block_size = inputs.host, len(batch.tokens), self._layout.block_size
        blocks = self._tables[seats, positions // block_size]
        for name, values, padding in (
            ("tokens", batch.tokens, 0),
            ("positions", positions, 0),
            ("slots", blocks * block_size + positions % block_size, -1),
        ):
            host[name][:count], host[name][count:size] = values, padding
        host["unread"][:size] = len(self._seats.latest) - 1
        if batch.unread:
            host["unread"][list(batch.unread)] = list(batch.unread.values())
        host["sampled"][: len(batch.sampled)] = batch.sampled
        if "carried" in host:
            host["carried"][: len(batch.carried)] = batch.carried
        inputs.flush()
        return inputs

    def _plan_states(self, spans: Spans, batch: Batch, size: int | None) -> StatePlan | None:
        if self._state_planner is None:
            return None
        short = len(spans.counts) if self._shape.is_verify_step(spans) else spans.num_decodes
        own, accepted = (np.array(rows, np.int32).reshape(-1, 5) for rows in (batch.states, batch.accepted))
        return self._state_planner.plan(own, short, accepted, size)

    def _forward(self, size: int, plan: object, states: StatePlan | None, on_layers: OnLayers | None = None) -> Tensor:
        inputs = {name: tensor[:size] for name, tensor in self._inputs[size > _FEW_TOKENS].device.items()}
        # Of each pair one is 0. This also turns the sampler's NO_TOKEN into a token that exists.
        tokens = torch.maximum(inputs["tokens"], self._seats.latest.index_select(0, inputs["unread"]))
        places = inputs["positions"], inputs["slots"], self._device_tables
        metadata = AttentionMetadata(
            self._layout, *places, plan, hidden_state_rows=inputs.get("carried"), states=states
        )
        if on_layers:
            layers = itertools.count(1)
            metadata = replace(metadata, on_attended=lambda: on_layers(next(layers)))
        return self._model.forward(tokens, metadata, self._caches)

    def _one_span(self, tokens: int) -> Spans:
        return Spans(np.array([0]), np.array([0]), np.array([tokens]), self._tables)
