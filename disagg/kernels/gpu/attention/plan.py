"""The host's division of a step's attention into the lists of work that the kernels read."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.tiles import Tiling, decode_tiling, prefill_tiling, run_tiling
from disagg.kernels.interface import AttentionShape, Ints, Spans
from disagg.kernels.upload import InputBuffer, upload
from disagg.protocol.layout import blocks_for

_SPARE_TILES = 8  # in a graph, for prompts that end inside a tile
_UNCUT_SLACK = 1.04  # how much longer than an equal share the longest lane may be
_EXPANDED_VECTORS = 2**18  # tokens times heads in one piece of an MLA context


@dataclass(frozen=True, slots=True)
class DecodeWork:
    """All the contexts, laid end to end and cut into lanes of equal length, however ragged they are.

        contexts  |------------- a -------------|-- b --|-- c --|
        lanes     |---- 0 ----|---- 1 ----|---- 2 ----|--- 3 ---|

    A segment is the part of one context in one lane. A context with several has their partial results merged.
    A token and its drafts are one context, or several if a tile cannot hold all their queries.
    """

    lanes: Tensor  # [lane + 1]: each lane's first segment
    segments: Tensor  # [segment, (token, seat, first key, end key, partial or -1)]
    merges: Tensor  # [merge, (token, first partial, partials)]


@dataclass(frozen=True, slots=True)
class Piece:
    """As much of the prompts' contexts as MLA expands at once."""

    blocks: Tensor
    tiles: Tensor  # [tile, (first token, tokens, first position, first key's row, first key, end key)]


@dataclass(frozen=True, slots=True)
class Plan:
    decode_tiling: Tiling
    prefill_tiling: Tiling
    num_decodes: int  # at most, for a graph
    decodes: dict[int, DecodeWork]  # by window
    partials: Tensor  # float32 [partial, head, width]
    partial_weights: Tensor  # float32 [partial, head]: log2 of the softmax's denominator
    tiles: Tensor | None  # GQA: [tile, (first token, tokens, first position, seat)]
    pieces: list[Piece]  # MLA
    queries: int  # that a segment has at most. It takes as many partials
    run_lengths: Tensor  # [token]: if that is more than 1, how many the segments have that start at this token
    causal: bool


def _lane_starts(ends: Ints, lanes: int) -> Ints:
    """Equal lanes, or lanes of whole contexts where those are nearly equal, since they leave nothing to merge."""
    even = np.arange(lanes + 1) * -(-ends[-1] // lanes)
    edges = np.append(0, ends)
    whole = edges[np.searchsorted(edges, np.linspace(0, ends[-1], lanes + 1))]
    return whole if np.diff(whole).max() <= _UNCUT_SLACK * even[1] else even


def _cut(spans: Spans, first: int, size: int) -> tuple[Ints, Ints, Ints, Ints]:
    """The spans from the `first` on, in parts of at most `size`: each one's first token, tokens, position and span."""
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
        programs_a_lane = -(-shape.query_heads // self._decode.rows) if self._mla else len(layout.own_heads)
        self._tile_tokens = self._prefill.rows // (1 if self._mla else shape.group)
        self._queries, self._runs = run_tiling(shape, self._decode)
        multiprocessors = hardware(device).multiprocessors
        self._lanes = [  # without drafts, and with them
            max(1, each.resident * multiprocessors // programs_a_lane) for each in (self._decode, self._runs)
        ]
        lanes, merges = max(self._lanes), max(self._lanes[0], self._lanes[1] * self._queries)
        longest = min(max_seqs * shape.max_verify_tokens, max_tokens)
        lists = {"lanes": (lanes + 1,), "segments": (lanes + longest, 5), "merges": (merges, 3)}
        self._buffer = InputBuffer(
            device,
            run_lengths=(longest if self._queries > 1 else 1,),
            tiles=(max_tokens // self._tile_tokens + max(max_seqs, _SPARE_TILES), 4),
            **{f"{name}{window}": size for window in shape.windows for name, size in lists.items()},
        )
        self._divided: dict[int, tuple[list[object], Ints]] = {}  # by window: what the lists were last made from
        self._partials = torch.empty(2 * merges, shape.query_heads, layout.latent_dim, device=device)
        self._partial_weights = torch.empty(self._partials.shape[:2], device=device)

    def graph_tokens(self, spans: Spans) -> int | None:
        if spans.max_query_len <= self._shape.max_verify_tokens:
            return spans.tokens
        if self._mla:
            return None  # the number of pieces, and their sizes, follow the contexts
        tiles = int((-(-spans.counts[spans.num_decodes :] // self._tile_tokens)).sum())
        return max(spans.tokens, (tiles - _SPARE_TILES) * self._tile_tokens)

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Plan:
        device = self._buffer.device
        is_verify_step = self._shape.is_verify_step(spans)
        has_prompts, queries = (
            not is_verify_step and spans.num_decodes < len(spans.counts),
            self._queries if is_verify_step else 1,
        )
        num_decodes = graph_tokens or (spans.tokens if is_verify_step else spans.num_decodes)
        decodes = {}
        for window in self._shape.windows if num_decodes else ():
            self._plan_decodes(spans, window, is_verify_step)
            lanes, merges = device[f"lanes{window}"], device[f"merges{window}"]
            lanes = lanes[: self._lanes[is_verify_step] + 1]
            decodes[window] = DecodeWork(lanes, device[f"segments{window}"], merges[:num_decodes])
        tiles = None
        if has_prompts and not self._mla:
            count = self._plan_tiles(spans)
            tiles = device["tiles"][: graph_tokens // self._tile_tokens + _SPARE_TILES if graph_tokens else count]
        self._buffer.flush()
        pieces = self._plan_pieces(spans) if has_prompts and self._mla else []
        return Plan(
            self._runs if is_verify_step else self._decode, self._prefill, num_decodes, decodes, self._partials,
            self._partial_weights, tiles, pieces, queries, device["run_lengths"], self._shape.causal,
        )  # fmt: skip

    def _plan_decodes(self, spans: Spans, window: int, is_verify_step: bool) -> None:
        count = len(spans.counts) if is_verify_step else spans.num_decodes
        if spans.max_query_len > self._queries and is_verify_step:
            tokens, counts, positions, span = _cut(spans, 0, self._queries)
            request_indices, run_ends = spans.request_indices[span], (spans.starts + spans.counts)[span]
        else:
            tokens, counts, positions, request_indices = (
                x[:count] for x in (spans.offsets, spans.counts, spans.starts, spans.request_indices)
            )
            run_ends = positions + counts
        end_keys = positions + counts if self._shape.causal or window else run_ends
        unit = (self._runs if is_verify_step else self._decode).columns
        first_keys = np.maximum(positions + (1 - window), 0) if window else 0 * positions
        contexts = tokens, request_indices, counts, first_keys, (end_keys - first_keys + (unit - 1)) // unit
        # The device waits for this in a step with drafts. Mostly the contexts have only grown within their last units.
        key: list[object] = [is_verify_step, *(each.tolist() for each in contexts)]
        if window not in self._divided or self._divided[window][0] != key:
            self._divided[window] = key, self._divide(window, is_verify_step, unit, *contexts)
        self._buffer.host[f"segments{window}"][self._divided[window][1], 3] = end_keys

    def _divide(
        self,
        window: int,
        is_verify_step: bool,
        unit: int,
        tokens: Ints,
        request_indices: Ints,
        counts: Ints,
        first_keys: Ints,
        units: Ints,
    ) -> Ints:
        """Fills in the lists as if each context had whole units, and gives each one's last segment."""
        lanes, segments, merges = (self._buffer.host[f"{name}{window}"] for name in ("lanes", "segments", "merges"))
        lanes[:] = merges[:] = 0
        if not len(units):
            return units
        if (queries := self._queries if is_verify_step else 1) > 1:
            self._buffer.host["run_lengths"][tokens] = counts
        ends = units.cumsum()
        lane_starts = _lane_starts(ends, self._lanes[is_verify_step])
        cuts = np.union1d(ends, lane_starts[lane_starts < ends[-1]])
        owner = ends.searchsorted(cuts[:-1], side="right")
        origin, shares = (first_keys - (ends - units) * unit)[owner], np.bincount(owner)
        split = shares[owner] > 1
        lanes[: len(lane_starts)] = cuts[:-1].searchsorted(lane_starts)
        partials = np.where(split, (split.cumsum() - 1) * queries, -1)
        segments[: len(owner)].T[:] = (
            tokens[owner],
            request_indices[owner],
            origin + cuts[:-1] * unit,
            origin + cuts[1:] * unit,
            partials,
        )
        last = shares.cumsum() - 1
        merged, query = (np.arange(queries) < (counts * (shares > 1))[:, None]).nonzero()
        merges[: len(merged)].T[:] = tokens[merged] + query, partials[last + 1 - shares][merged] + query, shares[merged]
        return last

    def _query_tiles(self, spans: Spans) -> tuple[Ints, Ints]:
        """The prompts' tiles as (first token, tokens, first position), longest context first, and each one's span."""
        *columns, span = _cut(spans, spans.num_decodes, self._tile_tokens)
        tiles = np.stack(columns, axis=1)
        order = np.argsort(-tiles[:, 2], kind="stable")
        return tiles[order], span[order]

    def _plan_tiles(self, spans: Spans) -> int:
        tiles, span = self._query_tiles(spans)
        host = self._buffer.host["tiles"]
        host[: len(tiles)] = np.column_stack([tiles, spans.request_indices[span]])
        host[len(tiles) :] = 0
        return len(tiles)

    def _plan_pieces(self, spans: Spans) -> list[Piece]:
        size = self._shape.layout.block_size
        tiles, span = self._query_tiles(spans)
        prompts = range(spans.num_decodes, len(spans.counts))
        tables = [
            spans.block_tables[spans.request_indices[i], : blocks_for(spans.starts[i] + spans.counts[i], size)]
            for i in prompts
        ]
        blocks = np.concatenate(tables)
        # Where each tile's context starts, with all the contexts laid end to end.
        base = np.cumsum([0, *map(len, tables)])[span - prompts.start] * size
        step = max(1, _EXPANDED_VECTORS // self._shape.query_heads // size)
        pieces = []
        for low, high in pairwise([*range(0, len(blocks), step), len(blocks)]):
            first_key = np.maximum(low * size - base, 0)
            end_key = np.minimum(high * size - base, tiles[:, 2] + tiles[:, 1])
            work = np.column_stack([tiles, base + first_key - low * size, first_key, end_key])[first_key < end_key]
            pieces.append(Piece(upload(blocks[low:high], self._device), upload(work.astype(np.int32), self._device)))
        return pieces
