"""Plans a step's attention over one rank's own blocks, under context parallelism. This runs on the host.

Every step runs the decode kernel. A prompt is cut into tiles of queries that do not cross the edge of a block, so that
either each query of a tile sees one more of this rank's keys than the last, or they all see the same keys.
"""

from dataclasses import replace

import numpy as np
import torch

from disagg.config.errors import DisaggError
from disagg.kernels import stripes
from disagg.kernels.gpu.attention.decode_plan import Contexts, DecodeLists
from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.prefill_plan import Parts
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.tiles import decode_tiling, verify_tiling
from disagg.kernels.interface import AttentionShape, SharedPrefix, Spans
from disagg.kernels.upload import FEW_TOKENS, InputBuffer


class PartialPlanner:
    reads_block_tables = True

    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        layout = self._layout = shape.layout
        heads = shape.query_heads * layout.context_ranks
        if max_tokens > (most := 2**31 // (heads * layout.latent_dim)):  # queries have 32-bit offsets
            raise DisaggError(f"context parallelism of this size takes a --max-num-batched-tokens of at most {most}")
        shape = replace(shape, query_heads=heads, max_verify_tokens=layout.block_size)
        decode = decode_tiling(shape, device)
        # For steps of single tokens and for all others: the queries in a tile, the tiling, and the partitions.
        self._modes = [
            (queries, tiling, max(tiling.resident * hardware(device).multiprocessors // -(-heads // tiling.rows), 1))
            for queries, tiling in ((1, decode), verify_tiling(shape, decode))
        ]
        partitions = max(partitions for _, _, partitions in self._modes)
        buffers = [
            InputBuffer(device, query_lens=(size,), positions=(size,), **DecodeLists.shapes("", partitions, size))
            for size in (FEW_TOKENS, max_tokens)
        ]
        self._lists = [(buffer, DecodeLists(buffer, "")) for buffer in buffers]
        partials = 2 * max(queries * partitions for queries, _, partitions in self._modes)
        self._partials = torch.empty(partials, heads, layout.latent_dim, device=device)
        self._partial_lse, self._lse = (torch.empty(rows, heads, device=device) for rows in (partials, max_tokens))

    def find_shared_prefixes(self, spans: Spans) -> list[SharedPrefix]:
        return []

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Plan:
        layout, size, parts = self._layout, graph_tokens or spans.tokens, Parts.of(spans, 0)
        (buffer, lists), (queries, tiling, partitions) = (
            self._lists[size > FEW_TOKENS],
            self._modes[spans.max_query_len > 1],
        )
        if spans.max_query_len > 1:
            parts = parts.cut(layout.block_size, aligned=True).cut(queries)
        first_key, end_keys = stripes.first_key(layout), stripes.own_keys(parts.positions + parts.counts, layout)
        tokens, counts, positions, span, end_keys = (each[end_keys > first_key] for each in (*parts, end_keys))
        buffer.host["query_lens"][tokens] = counts
        buffer.host["positions"][tokens] = end_keys - np.where(stripes.is_own(positions, layout), counts, 0)
        units, zeros = -((first_key - end_keys) // tiling.columns), 0 * tokens
        contexts = Contexts(tokens, spans.request_indices[span], counts, zeros + first_key, units, zeros)
        schedule = lists.plan(contexts, end_keys, tiling.columns, partitions, queries)
        buffer.flush()
        return Plan(
            tiling, tiling, size, {0: schedule}, self._partials, self._partial_lse, None, [], queries,
            buffer.device["query_lens"], True, self._lse[:size], buffer.device["positions"],
        )  # fmt: skip
