"""Runs the scheduler's steps: it lays each one out for the forward pass on every rank, and samples."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.forward import Batch, Forward, ModelPass, OnLayers, OnScores, SharedInputs
from disagg.engine.launch import Extension, Launch, RequestState, Row, Span
from disagg.engine.sampler import Sampler
from disagg.engine.step import Chunk, Step
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.sequence import TableUpdate
from disagg.kvcache.storage import KVStorage


class Runner:
    """A token that the host has not seen yet is read from the sampler's output, so `launch` need not wait for a GPU."""

    def __init__(
        self,
        passes: list[ModelPass],
        layout: CacheLayout,
        group: TensorParallelGroup,
        device: torch.device,
        extensions: Iterable[Callable[["Runner"], Extension]] = (),
    ) -> None:
        """The first pass is the model's own. Extensions may run the others."""
        self.kernels, self.limits, self.layout, self.device = passes[0].kernels, passes[0].limits, layout, device
        self.storages = [KVStorage(each, 1, device) for each in layout.storages]  # enough to warm up on
        shared = SharedInputs(layout, self.limits, device)
        self.forwards = [Forward(each, shared, self.storages, group) for each in passes]
        self.forward = self.forwards[0]
        self.sampler = Sampler(self.kernels, shared.latest[:-1], self.limits.max_seqs, self.limits.vocab_size)
        self.tell_ranks: Callable[[Batch], None] = lambda batch: None  # while starting, each rank runs its own steps
        # A cycle would keep the pool's memory after its engine is dropped, until the garbage collector next ran.
        self._extensions = [make(weakref.proxy(self)) for make in extensions]
        self._requests: dict[int, RequestState] = {}  # by request index
        self._new_blocks: list[tuple[int, TableUpdate]] = []  # for the next batch to carry
        self._sampled_rows = [0] * self.limits.max_seqs  # the row that each request had in its latest sampling

    def capture(self, warm_up: bool) -> None:
        for forward in self.forwards:
            forward.capture(warm_up)

    def drop_graphs(self) -> None:
        for forward in self.forwards:
            forward.graphs = None

    def allocate(self, sizes: list[int]) -> None:
        """Replace the storages with ones of so many blocks."""
        self.storages = [KVStorage(*own, self.device) for own in zip(self.layout.storages, sizes, strict=True)]
        for forward in self.forwards:
            forward.use(self.storages)

    @torch.inference_mode()
    def launch(self, step: Step, on_layers: OnLayers | None = None) -> Launch:
        # Triton and CUDA graphs launch on the thread's current GPU, which may be another engine's, or never set.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            launch = Launch([], self._extensions)
            launch.spans += map(self._take_in, step)
            for extension in self._extensions:
                extension.before_layout(launch)
            self._lay_out(launch)
            for extension in self._extensions:
                extension.before_forward(launch)
            logits = self.run(launch.batch, on_layers, launch.on_scores)
            launch.shared_keys = self.forward.shared_keys
            if logits is not None:
                for extension in self._extensions:
                    extension.before_sampling(launch)
                launch.drawn = self.sampler.sample(logits, launch.rows, launch.masks)
            for extension in self._extensions:
                extension.after_sampling(launch)
            launch.wait_for_device = self.record_event()
            return launch

    def run(self, batch: Batch, on_layers: OnLayers | None = None, on_scores: OnScores | None = None) -> Tensor | None:
        """Launch one model pass on every rank, and return the logits that the batch asks for."""
        batch.new_blocks, self._new_blocks = self._new_blocks, []
        self.tell_ranks(batch)
        return self.forwards[batch.model_pass].run(batch, on_layers, on_scores)

    def record_event(self) -> Callable[[], None]:
        """Return a call, for any thread, that waits until everything that has been launched so far is complete."""
        if self.device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def _take_in(self, chunk: Chunk) -> Span:
        index, new = chunk.request_index, chunk.new_request
        if new:
            self._requests[index] = RequestState(chunk.request_id, index, new)
        request = self._requests[index]
        request.tokens += chunk.new_tokens
        if new:
            self.sampler.add(request)
        if chunk.new_blocks:
            self._new_blocks += [(index, update) for update in chunk.new_blocks]
        return Span(request, chunk.start, chunk.count, chunk.samples, new is not None, chunk.num_speculative_tokens)

    def _lay_out(self, launch: Launch) -> None:
        batch, rows = launch.batch, launch.rows
        for span in launch.spans:
            request, end = span.request, span.start + span.count
            batch.spans.append((request.index, span.start, span.count + len(span.drafts)))
            if span.is_new:
                batch.new_requests.append(request.index)
            if span.start < len(request.tokens):
                batch.tokens += request.tokens[span.start : end]
            else:
                batch.unread[len(batch.tokens)] = self._sampled_rows[request.index]
                batch.tokens.append(0)
            if span.samples:
                self._sampled_rows[request.index] = len(rows)
                batch.sampled.append(len(batch.tokens) - 1)
                rows.append(Row(request, end, ()))
                for count, draft in enumerate(span.drafts, 1) if span.drafts else ():
                    batch.sampled.append(len(batch.tokens))
                    batch.tokens.append(draft)
                    rows.append(Row(request, end + count, span.drafts[:count]))
