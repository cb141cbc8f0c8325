"""Divides a step's attention into the lists of work that the kernels read. This runs on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.gpu.attention.decode_plan import Contexts, DecodeLists, DecodeSchedule
from disagg.kernels.gpu.attention.mla_plan import ContextChunk, plan_context_chunks, plan_tiled_chunks
from disagg.kernels.gpu.attention.prefill_plan import Parts, PrefillLists, PrefillSchedule
from disagg.kernels.gpu.attention.shared_prefixes import find_shared_prefixes
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.tiles import Tiling, decode_tiling, prefill_tiling, verify_tiling
from disagg.kernels.interface import AttentionShape, Ints, SharedPrefix, Spans
from disagg.kernels.upload import InputBuffer

# A step of MLA with at most so many tiles of queries runs its prompts as it would drafts. Reading their contexts that
# often is quicker than expanding them once, and needs no pause in a graph.
_MAX_ABSORBED_TILES = 64


@dataclass(frozen=True, slots=True)
class Plan:
    decode_tiling: Tiling
    prefill_tiling: Tiling
    num_decodes: int  # for a graph, an upper bound
    decodes: dict[int, DecodeSchedule]  # by window
    partials: Tensor  # float32 [partial, head, head_dim]
    partial_lse: Tensor  # float32 [partial, head]: log2 of the softmax's denominator
    prefills: PrefillSchedule | None  # GQA
    context_chunks: list[ContextChunk]  # MLA. Every step's plan has the same list, so that a graph can find it
    queries: int  # the most query tokens that a segment has, and so the number of partials that it takes
    query_lens: Tensor  # [token]: the query tokens of the segments that start here. Unused if `queries` is 1
    causal: bool
    # The rest is for context parallelism.
    lse: Tensor | None = None  # float32 [token, head]: as `partial_lse`, for the results
    own_positions: Tensor | None = None  # [token]: for a segment's first query, its position among this rank's keys


class Planner:
    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        self._shape, self._device, layout = shape, device, shape.layout
        self._decode, self._prefill = decode_tiling(shape, device), prefill_tiling(shape, device)
        self._queries, self._verify = verify_tiling(shape, self._decode)
        is_mla = layout.kind == "mla"
        self.reads_block_tables = is_mla or shape.windows == {0}  # for MLA's context chunks, or for shared prefixes
        programs_per_partition = -(-shape.query_heads // self._decode.rows) if is_mla else len(layout.own_heads)
        multiprocessors = hardware(device).multiprocessors
        self._decode_partitions, self._verify_partitions = [
            max(1, each.resident * multiprocessors // programs_per_partition) for each in (self._decode, self._verify)
        ]
        partitions = max(self._decode_partitions, self._verify_partitions)
        self._max_absorbed = _MAX_ABSORBED_TILES * self._queries if is_mla else 0
        self._max_decodes = min(max(max_seqs * shape.max_verify_tokens, self._max_absorbed), max_tokens)
        shapes = {"query_lens": (self._max_decodes if self._queries > 1 else 1,)}
        for window in shape.windows:
            shapes |= DecodeLists.shapes(window, partitions, self._max_decodes)  # type: ignore[arg-type]
        self._buffer = InputBuffer(device, **shapes)
        self._decode_lists = {window: DecodeLists(self._buffer, window) for window in shape.windows}
        self._prefill_lists = None if is_mla else PrefillLists(shape, self._prefill, max_seqs, max_tokens, device)
        self._had_tiles, self._context_chunks = False, list[ContextChunk]()
        partials = 2 * max(self._decode_partitions, self._verify_partitions * self._queries)
        partials += self._prefill_lists.max_partials + max_seqs if self._prefill_lists else 0
        self._partials = torch.empty(partials, shape.query_heads, layout.latent_dim, device=device)
        self._partial_lse = torch.empty(self._partials.shape[:2], device=device)

    def find_shared_prefixes(self, spans: Spans) -> Sequence[SharedPrefix]:
        if not self._prefill_lists or self._shape.windows != {0} or self._shape.is_verify_step(spans):
            return ()
        # A prefill tile is bound by arithmetic, and takes as long as so many reads of its keys.
        reads = {"plain": 1, "fp8": 2, "kvarn4": 3}[self._shape.layout.format] * (1 if self._prefill.specialized else 2)
        return find_shared_prefixes(spans, self._shape.layout, self._prefill_lists.tile_tokens, reads)

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Plan:
        is_absorbed = spans.max_query_len > 1 and (graph_tokens or spans.tokens) <= self._max_absorbed
        is_verify_step = is_absorbed or self._shape.is_verify_step(spans)
        has_prefills = not is_verify_step and spans.num_decodes < len(spans.counts)
        num_decodes = min(graph_tokens or (spans.tokens if is_verify_step else spans.num_decodes), self._max_decodes)
        lists, has_tiles = self._prefill_lists, has_prefills or bool(spans.shared_prefixes)
        # A graph with the prefill kernel may replay a step that has no tiles, so stale ones must be cleared.
        tiles = lists.cut(spans) if lists and not is_verify_step and (has_tiles or self._had_tiles) else None
        earlier = lists.decode_partials(spans, tiles) if lists and tiles and spans.shared_prefixes else None
        decodes = {window: self._plan_decodes(spans, window, is_verify_step, earlier) for window in self._shape.windows}
        self._buffer.flush()
        prefills = None
        if lists and tiles:
            first_partials = self._decode_lists[min(self._shape.windows)].first_partials
            prefills, self._had_tiles = lists.plan(spans, tiles, first_partials), has_tiles
        self._context_chunks.clear()
        if has_prefills and not lists:
            plan_chunks = plan_tiled_chunks if self._shape.layout.format == "kvarn4" else plan_context_chunks
            self._context_chunks += plan_chunks(spans, self._shape, self._prefill, self._device)
        return Plan(
            self._verify if is_verify_step else self._decode, self._prefill, num_decodes, decodes, self._partials,
            self._partial_lse, prefills if has_tiles else None, self._context_chunks,
            self._queries if is_verify_step else 1, self._buffer.device["query_lens"], self._shape.causal,
        )  # fmt: skip

    def _plan_decodes(self, spans: Spans, window: int, is_verify_step: bool, earlier: Ints | None) -> DecodeSchedule:
        count = len(spans.counts) if is_verify_step else spans.num_decodes
        if spans.max_query_len > self._queries and is_verify_step:
            tokens, counts, positions, span = Parts.of(spans, 0).cut(self._queries)
            request_indices, span_ends = spans.request_indices[span], (spans.starts + spans.counts)[span]
        else:
            tokens, counts, positions, request_indices = (
                x[:count] for x in (spans.offsets, spans.counts, spans.starts, spans.request_indices)
            )
            span_ends = positions + counts
        end_keys = positions + counts if self._shape.causal or window else span_ends
        first_keys = np.maximum(positions + (1 - window), 0) if window else 0 * positions
        for prefix in spans.shared_prefixes:
            first_keys[prefix.spans] = prefix.end_key
        if is_verify_step:
            unit, partitions, queries = self._verify.columns, self._verify_partitions, self._queries
        else:
            unit, partitions, queries = self._decode.columns, self._decode_partitions, 1
        if queries > 1:
            self._buffer.host["query_lens"][tokens] = counts
        units = (end_keys - first_keys + (unit - 1)) // unit
        contexts = Contexts(
            tokens, request_indices, counts, first_keys, units, 0 * units if earlier is None else earlier
        )
        return self._decode_lists[window].plan(contexts, end_keys, unit, partitions, queries)
