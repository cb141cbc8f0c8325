"""Plans a step of sparse attention. This runs on the host.

Every token has its own picks, so each is planned as a decode, whether it belongs to a prompt, a reply or a draft. How
many picks it has follows from its position, so the host need not know which they are.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.kernels.gpu.attention import plan as dense
from disagg.kernels.gpu.attention.decode_plan import Contexts, DecodeLists
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.gpu.tiles import decode_tiling
from disagg.kernels.interface import AttentionShape, SharedPrefix, Spans
from disagg.kernels.upload import FEW_TOKENS, InputBuffer


@dataclass(frozen=True, slots=True)
class SparsePlan:
    attention: dense.Plan  # a segment's request index is its token, and its keys count that token's picks
    requests: Tensor  # [token]: its request index, or -1 for a graph's padding
    # [token, pick]: `block * block_rows + offset`. For plain MLA, that is the entry's row from the layer's first.
    picks: Tensor
    block_rows: int
    has_runs: bool  # whether a request may have several tokens, which should then share a read of the index


class SparsePlanner:
    reads_block_tables = True

    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        assert shape.index is not None
        layout, self._index, self._tiling = shape.layout, shape.index, decode_tiling(shape, device)
        if max_tokens > (most := 2**31 // (shape.query_heads * layout.latent_dim)):  # queries have 32-bit offsets
            raise DisaggError(f"this model's sparse attention takes a --max-num-batched-tokens of at most {most}")
        programs = len(layout.own_heads) * -(-shape.gqa_ratio // self._tiling.rows)
        self._partitions = max(1, self._tiling.resident * hardware(device).multiprocessors // programs)
        buffers = [
            InputBuffer(device, requests=(size,), **DecodeLists.shapes("", self._partitions, size))
            for size in (FEW_TOKENS, max_tokens)
        ]
        self._lists = [(buffer, DecodeLists(buffer, "")) for buffer in buffers]
        self._partials = torch.empty(2 * self._partitions, shape.query_heads, layout.latent_dim, device=device)
        self._partial_lse = torch.empty(self._partials.shape[:2], device=device)
        width = -(-(self._index.budget + self._index.pooled - 1) // 16) * 16
        self._picks = torch.zeros(max_tokens, width, dtype=torch.int32, device=device)
        self._block_rows = layout.layers * layout.block_size

    def find_shared_prefixes(self, spans: Spans) -> list[SharedPrefix]:
        return []

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> SparsePlan:
        size, count, (requests, positions) = graph_tokens or spans.tokens, spans.tokens, spans.token_coordinates
        (buffer, lists), unit = self._lists[size > FEW_TOKENS], self._tiling.columns
        buffer.host["requests"][:count], buffer.host["requests"][count:size] = requests, -1
        ungrouped = (positions + 1) % self._index.pooled
        picked = np.minimum(positions + 1 - ungrouped, self._index.budget) + ungrouped
        tokens, zeros = np.arange(count), np.zeros(count, int)
        contexts = Contexts(tokens, tokens, zeros + 1, zeros, -(-picked // unit), zeros)
        schedule = lists.plan(contexts, picked, unit, self._partitions, 1)
        buffer.flush()
        on_device = buffer.device["requests"][:size]
        attention = dense.Plan(
            self._tiling, self._tiling, size, {0: schedule}, self._partials, self._partial_lse, None, [], 1, on_device,
            True,
        )  # fmt: skip
        return SparsePlan(attention, on_device, self._picks, self._block_rows, spans.max_query_len > 1)
