"""A step's forward pass on one rank."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.graphs import Graphs, Hooks, StepKind, graph_sizes
from disagg.engine.recurrent import RecurrentInputs
from disagg.kernels import stripes
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Ints, Kernels, Planner, Spans
from disagg.kernels.recurrence import StatePlan, StatePlanner
from disagg.kernels.upload import FEW_TOKENS, InputBuffer, upload
from disagg.kvcache.layout import CacheGroup, CacheLayout
from disagg.kvcache.sequence import NO_BLOCK, TableUpdate
from disagg.kvcache.storage import KVStorage
from disagg.models.interface import Model

OnLayers = Callable[[int], None]  # is told for how many layers the KV writes have been launched
OnScores = Callable[[Tensor], None]  # is given the logits of a batch's `scored` tokens, some rows at a time

_MOST_ROWS_WITH_DRAFTS = 256


@dataclass(frozen=True, slots=True)
class Limits:
    max_seqs: int
    max_tokens: int  # in a step
    max_len: int
    vocab_size: int
    max_verify_tokens: int = 1  # a token and its drafts
    is_eager: bool = False  # no graphs are captured

    @property
    def max_rows(self) -> int:
        """The most tokens that a step samples. Past a few hundred, drafts gain nothing."""
        with_drafts = min(self.max_seqs * self.max_verify_tokens, _MOST_ROWS_WITH_DRAFTS)
        return min(max(self.max_seqs, with_drafts), self.max_tokens)


@dataclass(frozen=True)
class ModelPass:
    """A model, and the kinds of batch that it is run on. Each pass has graphs of its own."""

    model: Model
    kernels: Kernels
    limits: Limits
    max_verify_tokens: int = 1
    takes_prompts: bool = True
    attends: bool = True  # or else it only writes KV


def cache_layout(target: Model, drafter_passes: Sequence[ModelPass] = ()) -> CacheLayout:
    others = target.attention.layouts[1:]
    others += drafter_passes[0].model.attention.layouts if drafter_passes else []  # a drafter's passes share one KV
    others += [target.state.layout] if target.state else []
    return CacheLayout.of(target.attention.layout, *others, windows=target.windows)


class Batch(msgspec.Struct, tag=True):
    """One model pass as plain numbers, which is all that the other ranks learn of a step."""

    spans: list[tuple[int, int, int]] = []  # request index, start, count
    tokens: list[int] = []
    unread: dict[int, int] = {}  # for each token that the host has not seen, its row in the latest sampling
    sampled: list[int] = []  # the tokens whose logits are returned
    scored: list[int] = []  # the tokens whose logits go to `on_scores`
    new_blocks: list[tuple[int, TableUpdate]] = []  # with their request index
    new_requests: list[int] = []  # the request indices that have a new occupant
    num_drafts: dict[int, int] = {}  # by request index: how many of its span's last tokens may yet be rejected
    model_pass: int = 0  # the target's, or one of a proposer's
    hidden_state_rows: list[int] = []  # for a drafter: the hidden state that goes with each token


class SharedInputs:
    """What all of a rank's passes read: each cache group's block tables, and the latest sampled tokens."""

    def __init__(self, layout: CacheLayout, limits: Limits, device: torch.device) -> None:
        self.groups = layout.groups
        lengths = [stripes.table_width(limits.max_len, group.layout) for group in layout.groups]
        self.tables = [np.zeros((limits.max_seqs, length), np.int32) for length in lengths]
        self.device_tables = [torch.from_numpy(table).to(device) for table in self.tables]  # on a CPU, the same memory
        # The sampler writes here, and the next batch reads here. The extra last entry stays 0.
        self.latest = torch.zeros(limits.max_rows + 1, dtype=torch.int32, device=device)
        self.capture_stream = torch.cuda.Stream(device) if device.type == "cuda" and not limits.is_eager else None

    def update(self, new_blocks: list[tuple[int, TableUpdate]]) -> None:
        cells: dict[int, list[Ints]] = {}
        for index, (group, start, blocks) in new_blocks:
            skipped = blocks.count(NO_BLOCK)  # these come before a window
            own = np.empty((3, len(blocks) - skipped), np.int32)
            own[0], own[1], own[2] = index, np.arange(start + skipped, start + len(blocks)), blocks[skipped:]
            cells.setdefault(group, []).append(own)
        for group, parts in cells.items():
            update = np.concatenate(parts, axis=1)
            update[1] = stripes.table_columns(update[1], self.groups[group].layout)
            self.tables[group][update[0], update[1]] = update[2]
            rows, columns, values = upload(update, self.latest.device)
            self.device_tables[group][rows, columns] = values


class _Plans(NamedTuple):
    attention: list[object]  # for each of the pass's kinds of attention
    states: StatePlan | None


class Forward:
    def __init__(
        self, model_pass: ModelPass, shared: SharedInputs, storages: list[KVStorage], group: TensorParallelGroup
    ) -> None:
        limits, device, model = model_pass.limits, shared.latest.device, model_pass.model
        self._pass, self._model, self._shared, self._limits = model_pass, model, shared, limits
        self._ranks, self._device = group, device
        self._shape = replace(model.attention, max_verify_tokens=model_pass.max_verify_tokens)
        self._all_groups = [own for own in shared.groups if own.layout.owner == model.attention.layout.owner]
        attending = [own for own in self._all_groups if own.layout.kind in ("gqa", "mla")]
        # Each kind of attention has its own plan. It is a cache group, or those of its layers that have one shape.
        self._kinds = [(own, shape) for own in attending for shape in self._shapes_of(own, len(attending))]
        self._groups = [own for own, _ in self._kinds]
        self._planners = self._make_planners() if model_pass.attends else []
        self._recurrent = None
        if model.state:
            sizes = limits.max_seqs, limits.max_tokens, model_pass.max_verify_tokens, limits.max_rows
            self._recurrent = RecurrentInputs(StatePlanner(model.state, *sizes, device), shared.tables[-1])
        names = ["tokens", "unread", "positions", *(f"slots{own.id}" for own in self._groups)]
        names += [] if model_pass.takes_prompts else ["hidden_state_rows"]
        self._inputs = [
            InputBuffer(device, sampled=(limits.max_rows,), **dict.fromkeys(names, (size,)))
            for size in (FEW_TOKENS, limits.max_tokens)
        ]
        self._capture_stream = shared.capture_stream if model_pass.attends else None
        self.graphs: Graphs | None = None
        self.steps: Counter[str] = Counter()  # since the pool was made, by how they were launched
        self.shared_keys = 0  # in the latest step, as in `StepResult`
        self.use(storages)

    def use(self, storages: list[KVStorage]) -> None:
        assert self.graphs is None, "graphs hold the old pool's address"
        indices = [own for own in self._all_groups if own.layout.kind == "index"]
        self._index_caches = [cache for own in indices for cache in storages[own.storage].layers]
        others = [own for own in self._all_groups if own not in indices]
        places = sorted((layer, own.id, row) for own in others for row, layer in enumerate(own.layers))
        self._group_of_layer = [group for _, group, _ in places]
        self._caches = [storages[self._shared.groups[group].storage].layers[row] for _, group, row in places]
        self.steps.clear()

    @torch.inference_mode()
    def capture(self, warm_up: bool) -> None:
        if self._capture_stream is None:
            return
        limits, verify = self._limits, self._pass.max_verify_tokens
        # For each kind of step: the tokens of a single span that makes such a step, and the most tokens.
        kinds = {StepKind.DECODE: (1, limits.max_seqs)}
        kinds |= {StepKind.MIXED: (verify + 1, limits.max_tokens)} if self._pass.takes_prompts else {}
        kinds |= {StepKind.VERIFY: (2, limits.max_rows)} if verify > 1 else {}
        sizes = [(size, kind, least) for kind, (least, most) in kinds.items() for size in graph_sizes(most, kind)]
        sizes, graphs = (
            sorted((each for each in sizes if each[0] >= each[2]), reverse=True),
            Graphs(self._capture_stream),
        )
        for size, kind, least in sizes if warm_up else ():
            # A step of any size between two powers of two runs the kernels of one or the other.
            if size.bit_count() == 1 or size == kinds[kind][1]:
                graphs.warm_up(self._made_up_forward(size, least))
        for size, kind, least in sizes:
            graphs.capture(size, kind, self._made_up_forward(size, least))
        self.graphs = graphs

    def _made_up_forward(self, size: int, tokens: int) -> Callable[[Hooks], Tensor]:
        batch = Batch([(0, 0, tokens)], [0] * tokens)
        self._fill_inputs(spans := self._spans(batch), batch, size)
        return partial(self._forward, size, self._plan(spans, batch, size))

    @torch.inference_mode()
    def run(self, batch: Batch, on_layers: OnLayers | None = None, on_scores: OnScores | None = None) -> Tensor | None:
        """Return the logits that the batch asks for. `on_layers` is not called for a small step's graph."""
        if batch.new_blocks:
            self._shared.update(batch.new_blocks)
        spans = self._with_shared_prefixes(self._spans(batch))
        if len(batch.spans) == len(batch.tokens) and not any(own.shared_prefixes for own in spans):
            kind = StepKind.DECODE
        else:
            kind = StepKind.VERIFY if self._shape.is_verify_step(spans[0]) else StepKind.MIXED
        size = self.graphs.size_for(len(batch.tokens), kind) if self.graphs else None
        inputs = self._fill_inputs(spans, batch, size or len(batch.tokens))
        plans, layers = self._plan(spans, batch, size), itertools.count(1)
        on_attended = (lambda: on_layers(next(layers))) if on_layers else lambda: None
        self.steps["graph" if size else "eager"] += 1
        if self.graphs and size:
            hidden = self.graphs.replay(size, kind, on_attended)
        else:
            hidden = self._forward(len(batch.tokens), plans, Hooks(on_attended))
        # Blocks are shipped and reused as soon as rank 0 has finished. The all-reduce after each attention means that
        # every rank has written its KV by then, but a pass that does not attend has no all-reduce.
        if not self._pass.attends:
            self._ranks.barrier(self._device)
        # The head gets no more rows at once than a step may sample, since the memory was measured with that many.
        for rows in upload(np.array(batch.scored), self._device).split(self._limits.max_seqs) if batch.scored else ():
            logits = self._model.head(hidden[rows])
            if on_scores:
                on_scores(logits)
            del logits
        if (count := len(batch.sampled)) < len(batch.tokens):
            hidden = hidden.index_select(0, inputs.device["sampled"][:count])
        return self._model.head(hidden[:count]) if count else None

    def _shapes_of(self, group: CacheGroup, num_groups: int) -> list[AttentionShape]:
        windows = frozenset({group.window}) if num_groups > 1 else self._shape.windows
        shapes = [shape for window, shape in self._model.shapes.items() if window in windows]
        shapes = shapes or [replace(self._shape, layout=group.layout, windows=windows)]
        return [replace(shape, max_verify_tokens=self._shape.max_verify_tokens) for shape in shapes]

    def _make_planners(self) -> list[Planner]:
        """The planner of each kind of attention. Gemma 4's nine windowed groups can all share one."""
        planners, latest = list[Planner](), dict[AttentionShape, Planner]()
        for _, shape in self._kinds:
            if shape not in latest or latest[shape].reads_block_tables:
                sizes = self._limits.max_seqs, self._limits.max_tokens
                latest[shape] = self._pass.kernels.planner(shape, *sizes, self._device)
            planners.append(latest[shape])
        return planners

    def _spans(self, batch: Batch) -> list[Spans]:
        """The batch's spans, with the block tables of each cache group in turn."""
        indices, starts, counts = np.array(batch.spans).T
        return [Spans(indices, starts, counts, self._shared.tables[group.id]) for group in self._groups]

    def _with_shared_prefixes(self, spans: list[Spans]) -> list[Spans]:
        if not (self._pass.takes_prompts and self._pass.attends):  # it has no graphs with the prefill kernel
            return spans
        found = [planner.find_shared_prefixes(own) for planner, own in zip(self._planners, spans, strict=True)]
        self.shared_keys = max(sum((len(p.spans) - 1) * (p.end_key - p.first_key) for p in each) for each in found)
        return [replace(own, shared_prefixes=each) if each else own for own, each in zip(spans, found, strict=True)]

    def _fill_inputs(self, spans: list[Spans], batch: Batch, size: int) -> InputBuffer:
        inputs, (_, positions) = self._input_buffer(size), spans[0].token_coordinates
        host, count = inputs.host, len(batch.tokens)
        for name, values in (("tokens", batch.tokens), ("positions", positions)):
            host[name][:count], host[name][count:size] = values, 0
        for group, own in zip(self._groups, spans, strict=True):
            slots = host[f"slots{group.id}"]
            slots[:count], slots[count:size] = stripes.slots(own, group.layout), stripes.PADDING
        host["unread"][:size] = len(self._shared.latest) - 1
        if batch.unread:
            host["unread"][list(batch.unread)] = list(batch.unread.values())
        host["sampled"][: len(batch.sampled)] = batch.sampled
        if "hidden_state_rows" in host:
            host["hidden_state_rows"][: len(batch.hidden_state_rows)] = batch.hidden_state_rows
        inputs.flush()
        return inputs

    def _input_buffer(self, size: int) -> InputBuffer:
        return self._inputs[0] if size <= FEW_TOKENS else self._inputs[1]

    def _plan(self, spans: list[Spans], batch: Batch, size: int | None) -> _Plans:
        distinct = dict(zip(self._planners, spans, strict=False))
        plans = {planner: planner.plan(own, size) for planner, own in distinct.items()}
        attention = [plans[planner] for planner in self._planners]
        states = None
        if self._recurrent:
            short = len(batch.spans) if self._shape.is_verify_step(spans[0]) else spans[0].num_decodes
            states = self._recurrent.plan(spans[0], short, batch.num_drafts, batch.new_requests, size)
        return _Plans(attention or [None] * len(spans), states)

    def _forward(self, size: int, plans: _Plans, hooks: Hooks) -> Tensor:
        inputs = {name: tensor[:size] for name, tensor in self._input_buffer(size).device.items()}
        self._ranks.broadcast(self._shared.latest)
        # One of each pair is 0. Taking the larger also turns the sampler's NO_TOKEN into a token that exists.
        tokens = torch.maximum(inputs["tokens"], self._shared.latest.index_select(0, inputs["unread"]))
        by_group_and_window = {
            (group.id, window): AttentionMetadata(
                shape.layout, inputs["positions"], inputs[f"slots{group.id}"], self._shared.device_tables[group.id],
                plan, *hooks, inputs.get("hidden_state_rows"), plans.states, self._index_caches,
            )
            for (group, shape), plan in zip(self._kinds, plans.attention, strict=True)
            for window in shape.windows
        }  # fmt: skip
        metadata = next(iter(by_group_and_window.values()))
        if len(self._kinds) > 1:
            keys = zip(self._group_of_layer, self._model.windows, strict=True)
            metadata = replace(metadata, by_layer=[by_group_and_window[key] for key in keys])
        return self._model.forward(tokens, metadata, self._caches)
