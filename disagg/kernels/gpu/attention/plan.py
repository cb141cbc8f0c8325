"""Divides a step's attention into the lists of work that the kernels read. This runs on the host."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.tiles import Tiling, decode_tiling, prefill_tiling, verify_tiling
from disagg.kernels.interface import AttentionShape, Ints, Spans
from disagg.kernels.upload import InputBuffer, upload
from disagg.protocol.layout import blocks_for

_SPARE_TILES = 8  # extra tiles in a graph, for prefills that end in the middle of a tile
_MAX_IMBALANCE = 1.04  # how much longer than an equal share the longest partition may be
_EXPANDED_VECTORS = 2**18  # tokens times heads in one chunk of an MLA context


@dataclass(frozen=True, slots=True)
class DecodeSchedule:
    """A step's decode contexts, laid end to end and cut into partitions of equal length, however ragged they are.

        contexts    |------------- a -------------|-- b --|-- c --|
        partitions  |---- 0 ----|---- 1 ----|---- 2 ----|--- 3 ---|

    One program takes one partition. A segment is the part of one context that lies in one partition. If a context has
    several segments, their partial results are merged, as in FlashDecoding. A token and its drafts count as one
    context, or as several if a tile cannot hold all their queries.
    """

    partitions: Tensor  # [partition + 1]: each partition's first segment
    segments: Tensor  # [segment, (token, request index, first key, end key, partial or -1)]
    merges: Tensor  # [merge, (token, first partial, partials)]


@dataclass(frozen=True, slots=True)
class ContextChunk:
    """The part of the prefills' contexts that MLA expands into keys and values at one time."""

    blocks: Tensor
    tiles: Tensor  # [tile, (first token, tokens, first position, first key's row, first key, end key)]


@dataclass(frozen=True, slots=True)
class Plan:
    decode_tiling: Tiling
    prefill_tiling: Tiling
    num_decodes: int  # for a graph, an upper bound
    decodes: dict[int, DecodeSchedule]  # by window
    partials: Tensor  # float32 [partial, head, head_dim]
    partial_lse: Tensor  # float32 [partial, head]: log2 of the softmax's denominator
    tiles: Tensor | None  # GQA: [tile, (first token, tokens, first position, request index)]
    context_chunks: list[ContextChunk]  # MLA
    queries: int  # the most query tokens that a segment has, and so the number of partials that it takes
    query_lens: Tensor  # [token]: the query tokens of the segments that start here. Unused if `queries` is 1
    causal: bool


class _Contexts(NamedTuple):
    """A step's decode contexts, with one entry for each."""

    tokens: Ints  # the first query token
    request_indices: Ints
    counts: Ints  # query tokens
    first_keys: Ints
    units: Ints  # the length, in tiles of keys


def _partition_starts(ends: Ints, partitions: int) -> Ints:
    """Cut the contexts into equal partitions, or between contexts if that is nearly as even and so needs no merge."""
    even = np.arange(partitions + 1) * -(-ends[-1] // partitions)
    edges = np.append(0, ends)
    whole = edges[np.searchsorted(edges, np.linspace(0, ends[-1], partitions + 1))]
    return whole if np.diff(whole).max() <= _MAX_IMBALANCE * even[1] else even


def _split_spans(spans: Spans, first: int, size: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Split the spans from index `first` on into parts of at most `size` tokens.

    It returns each part's first token, number of tokens, first position and span.
    """
    per_span = (spans.counts[first:] + (size - 1)) // size
    span = np.arange(first, len(spans.counts)).repeat(per_span)
    within = (np.arange(len(span)) - (per_span.cumsum() - per_span).repeat(per_span)) * size
    return (
        spans.offsets[span] + within,
        np.minimum(spans.counts[span] - within, size),
        spans.starts[span] + within,
        span,
    )


class Planner:
    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._decode, self._prefill = decode_tiling(shape, device), prefill_tiling(shape, device)
        layout = shape.layout
        self._mla = layout.kind == "mla"
        programs_per_partition = -(-shape.query_heads // self._decode.rows) if self._mla else len(layout.own_heads)
        self._tile_tokens = self._prefill.rows // (1 if self._mla else shape.gqa_ratio)
        self._queries, self._verify = verify_tiling(shape, self._decode)
        multiprocessors = hardware(device).multiprocessors
        self._decode_partitions, self._verify_partitions = [
            max(1, each.resident * multiprocessors // programs_per_partition) for each in (self._decode, self._verify)
        ]
        partitions = max(self._decode_partitions, self._verify_partitions)
        merges = max(self._decode_partitions, self._verify_partitions * self._queries)
        max_decodes = min(max_seqs * shape.max_verify_tokens, max_tokens)
        lists = {"partitions": (partitions + 1,), "segments": (partitions + max_decodes, 5), "merges": (merges, 3)}
        self._buffer = InputBuffer(
            device,
            query_lens=(max_decodes if self._queries > 1 else 1,),
            tiles=(max_tokens // self._tile_tokens + max(max_seqs, _SPARE_TILES), 4),
            **{f"{name}{window}": size for window in shape.windows for name, size in lists.items()},
        )
        self._divided: dict[int, tuple[list[object], Ints]] = {}  # by window: what the lists were last made from
        self._partials = torch.empty(2 * merges, shape.query_heads, layout.latent_dim, device=device)
        self._partial_lse = torch.empty(self._partials.shape[:2], device=device)

    def graph_tokens(self, spans: Spans) -> int | None:
        if spans.max_query_len <= self._shape.max_verify_tokens:
            return spans.tokens
        if self._mla:
            return None  # the number and the sizes of the chunks depend on the contexts
        tiles = int((-(-spans.counts[spans.num_decodes :] // self._tile_tokens)).sum())
        return max(spans.tokens, (tiles - _SPARE_TILES) * self._tile_tokens)

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Plan:
        device = self._buffer.device
        is_verify_step = self._shape.is_verify_step(spans)
        has_prefills = not is_verify_step and spans.num_decodes < len(spans.counts)
        queries = self._queries if is_verify_step else 1
        num_decodes = graph_tokens or (spans.tokens if is_verify_step else spans.num_decodes)
        decodes = {}
        for window in self._shape.windows if num_decodes else ():
            self._plan_decodes(spans, window, is_verify_step)
            partitions, merges = device[f"partitions{window}"], device[f"merges{window}"]
            partitions = partitions[: self._num_partitions(is_verify_step) + 1]
            decodes[window] = DecodeSchedule(partitions, device[f"segments{window}"], merges[:num_decodes])
        tiles = None
        if has_prefills and not self._mla:
            count = self._plan_tiles(spans)
            tiles = device["tiles"][: graph_tokens // self._tile_tokens + _SPARE_TILES if graph_tokens else count]
        self._buffer.flush()
        context_chunks = self._plan_context_chunks(spans) if has_prefills and self._mla else []
        return Plan(
            self._verify if is_verify_step else self._decode, self._prefill, num_decodes, decodes, self._partials,
            self._partial_lse, tiles, context_chunks, queries, device["query_lens"], self._shape.causal,
        )  # fmt: skip

    def _num_partitions(self, is_verify_step: bool) -> int:
        return self._verify_partitions if is_verify_step else self._decode_partitions

    def _plan_decodes(self, spans: Spans, window: int, is_verify_step: bool) -> None:
        count = len(spans.counts) if is_verify_step else spans.num_decodes
        if spans.max_query_len > self._queries and is_verify_step:
            tokens, counts, positions, span = _split_spans(spans, 0, self._queries)
            request_indices, span_ends = spans.request_indices[span], (spans.starts + spans.counts)[span]
        else:
            tokens, counts, positions, request_indices = (
                x[:count] for x in (spans.offsets, spans.counts, spans.starts, spans.request_indices)
            )
            span_ends = positions + counts
        end_keys = positions + counts if self._shape.causal or window else span_ends
        unit = (self._verify if is_verify_step else self._decode).columns
        first_keys = np.maximum(positions + (1 - window), 0) if window else 0 * positions
        contexts = _Contexts(tokens, request_indices, counts, first_keys, (end_keys - first_keys + (unit - 1)) // unit)
        # In a verify step the device waits for this, so the lists are reused while the contexts grow only within their
        # last tiles, which is most of the time.
        key: list[object] = [is_verify_step, *(each.tolist() for each in contexts)]
        if window not in self._divided or self._divided[window][0] != key:
            self._divided[window] = key, self._divide(window, is_verify_step, unit, contexts)
        self._buffer.host[f"segments{window}"][self._divided[window][1], 3] = end_keys

    def _divide(self, window: int, is_verify_step: bool, unit: int, contexts: _Contexts) -> Ints:
        """Fill in the lists as if each context were whole tiles of `unit` keys, and return each one's last segment."""
        tokens, request_indices, counts, first_keys, units = contexts
        partitions, segments, merges = (
            self._buffer.host[f"{name}{window}"] for name in ("partitions", "segments", "merges")
        )
        partitions[:] = merges[:] = 0
        if not len(units):
            return units
        if (queries := self._queries if is_verify_step else 1) > 1:
            self._buffer.host["query_lens"][tokens] = counts
        ends = units.cumsum()
        partition_starts = _partition_starts(ends, self._num_partitions(is_verify_step))
        cuts = np.union1d(ends, partition_starts[partition_starts < ends[-1]])
        owner = ends.searchsorted(cuts[:-1], side="right")
        origin, num_segments = (first_keys - (ends - units) * unit)[owner], np.bincount(owner)
        split = num_segments[owner] > 1
        partitions[: len(partition_starts)] = cuts[:-1].searchsorted(partition_starts)
        partials = np.where(split, (split.cumsum() - 1) * queries, -1)
        segments[: len(owner)].T[:] = (
            tokens[owner],
            request_indices[owner],
            origin + cuts[:-1] * unit,
            origin + cuts[1:] * unit,
            partials,
        )
        last = num_segments.cumsum() - 1
        merged, query = (np.arange(queries) < np.where(num_segments > 1, counts, 0)[:, None]).nonzero()
        merges[: len(merged)].T[:] = (
            tokens[merged] + query,
            partials[last + 1 - num_segments][merged] + query,
            num_segments[merged],
        )
        return last

    def _query_tiles(self, spans: Spans) -> tuple[Ints, Ints]:
        """The prefills' tiles as (first token, tokens, first position), longest context first, and each one's span."""
        *columns, span = _split_spans(spans, spans.num_decodes, self._tile_tokens)
        tiles = np.stack(columns, axis=1)
        order = np.argsort(-tiles[:, 2], kind="stable")
        return tiles[order], span[order]

    def _plan_tiles(self, spans: Spans) -> int:
        tiles, span = self._query_tiles(spans)
        host = self._buffer.host["tiles"]
        host[: len(tiles)] = np.column_stack([tiles, spans.request_indices[span]])
        host[len(tiles) :] = 0
        return len(tiles)

    def _plan_context_chunks(self, spans: Spans) -> list[ContextChunk]:
        size = self._shape.layout.block_size
        tiles, span = self._query_tiles(spans)
        prefills = range(spans.num_decodes, len(spans.counts))
        tables = [
            spans.block_tables[spans.request_indices[i], : blocks_for(spans.starts[i] + spans.counts[i], size)]
            for i in prefills
        ]
        blocks = np.concatenate(tables)
        # Where each tile's context starts, with all the contexts laid end to end.
        base = np.cumsum([0, *map(len, tables)])[span - prefills.start] * size
        step = max(1, _EXPANDED_VECTORS // self._shape.query_heads // size)
        chunks = []
        for low, high in pairwise([*range(0, len(blocks), step), len(blocks)]):
            first_key = np.maximum(low * size - base, 0)
            end_key = np.minimum(high * size - base, tiles[:, 2] + tiles[:, 1])
            rows = np.column_stack([tiles, base + first_key - low * size, first_key, end_key]).astype(np.int32)
            rows = rows[first_key < end_key]
            chunks.append(ContextChunk(upload(blocks[low:high], self._device), upload(rows, self._device)))
        return chunks
