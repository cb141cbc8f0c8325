"""Tile sizes, from a table that was measured on an H100. A GPU with less shared memory gets smaller ones."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton
from triton.runtime.errors import OutOfResources

from disagg.config.errors import DisaggError
from disagg.config.kv_formats import KVARN_LATENT_GROUP, KVARN_TILE
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.interface import AttentionShape
from disagg.protocol.layout import ELEMENT_BYTES

Side = Literal["rows", "columns", "depth"]

_SHORTEST_SIDE = {"rows": 16, "columns": 16, "depth": 32}
_MAX_QUERY_SHARE = 0.4  # of the shared memory


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int  # queries, or tokens
    columns: int  # keys, or output channels
    warps: int
    stages: int
    depth: int = 0  # a matmul's inner step, or the keys that kvarn4 takes at a time
    resident: int = 1  # programs that a multiprocessor should be given at once
    specialized: bool = False  # for the Hopper kernel, whose warps have different jobs

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


_fitted: dict[Hashable, Tiling] = {}


def padded(width: int) -> int:
    """Round a tile's side up to a power of two, and to the 16 that a matmul needs."""
    return max(16, triton.next_power_of_2(width))


def launch_largest(launch: Callable[[Tiling], None], tiling: Tiling, variant: Hashable, side: Side = "columns") -> None:
    """Launch a kernel with the table's tile, or else with the largest smaller one that the GPU holds.

    Only the compiler knows how much shared memory a tile takes, and that differs by GPU and by Triton release. So the
    tiles are tried in turn, which happens during the warm-up. `variant` must hold all else that the need depends on.
    """
    key = launch.__code__, tiling, variant
    if (known := _fitted.get(key)) is not None:
        launch(known)
        return
    for candidate in _smaller_tiles(tiling, side):
        try:
            launch(candidate)
        except OutOfResources as error:  # Triton raises it before anything is launched
            shortage = error
        else:
            _fitted[key] = candidate
            return
    raise DisaggError(
        f"even the smallest tile of a kernel needs {shortage.required} of {shortage.name}, and this GPU has "
        f"{shortage.limit}: use a 16-bit --dtype, or a larger GPU"
    )


def _smaller_tiles(tiling: Tiling, side: Side) -> Iterator[Tiling]:
    """The tilings to try, from the given one down. The pipeline is cut to two stages before a side is halved."""
    while True:
        for stages in range(tiling.stages, min(tiling.stages, 2) - 1, -1):
            yield replace(tiling, stages=stages)
        if (length := getattr(tiling, side) // 2) < _SHORTEST_SIDE[side]:
            break
        tiling = replace(tiling, **{side: length})
    yield replace(tiling, stages=1)


def for_element_size(tiling: Tiling, element_bytes: int, min_rows: int = 16) -> Tiling:
    """Shrink a 16-bit tiling for float32, whose matmuls use no tensor cores and fit in registers only if small."""
    if element_bytes == 2:
        return tiling
    return replace(tiling, rows=max(min_rows, 16), columns=16, depth=32, warps=4, stages=1)


def decode_tiling(shape: AttentionShape, device: torch.device) -> Tiling:
    """The tiling for decode attention. Its rows are the query heads that one program serves."""
    layout = shape.layout
    heads, element_bytes = padded(shape.gqa_ratio), ELEMENT_BYTES[layout.dtype]
    if layout.kind == "mla":
        if (*layout.halves, element_bytes) == (512, 64, 2) and hardware(device).runs_gluon:
            return Tiling(64, KVARN_TILE if layout.format == "kvarn4" else 64, 4, 2, specialized=True)
        if layout.format == "kvarn4":  # a warp for each group of channels
            warps = -(-layout.latent_dim // KVARN_LATENT_GROUP)
            tiling = for_element_size(Tiling(16, KVARN_TILE, warps, 3, depth=64, resident=2), element_bytes)
            return replace(tiling, columns=KVARN_TILE)
        return for_element_size(Tiling(16, 32, 4, 3, resident=2), element_bytes)
    if layout.format == "kvarn4":  # contexts are cut only between its tiles. A program of one warp never waits
        warps = 1 if layout.head_dim <= 128 else 2
        tiling = Tiling(heads, KVARN_TILE, warps, 2, depth=64, resident=8 // warps)
        return replace(for_element_size(tiling, element_bytes, heads), columns=KVARN_TILE)
    if layout.head_dim > 256:
        tiling = Tiling(heads, 32, 4, 3, resident=2 if layout.format == "fp8" else 1)
    elif layout.format == "fp8":
        tiling = Tiling(heads, 64 if layout.head_dim <= 128 else 32, 2, 3, resident=4)
    elif layout.head_dim <= 64:  # it takes twice the keys to keep the memory busy
        tiling = Tiling(heads, 128, 4, 4, resident=2)
    else:
        tiling = Tiling(heads, 64, 4, 4, resident=2) if layout.head_dim <= 128 else Tiling(heads, 32, 4, 3, resident=2)
    return for_element_size(tiling, element_bytes, heads)


def verify_tiling(shape: AttentionShape, decode: Tiling) -> tuple[int, Tiling]:
    """How many of a request's tokens in a verify step share one read of its context, and the tiling for them."""
    layout = shape.layout
    if layout.kind == "mla":
        # Only the Hopper kernel has rows to spare. With kvarn4, two tokens may differ in which keys they see quantised.
        shares_reads = decode.specialized and layout.format != "kvarn4"
        return max(decode.rows // shape.gqa_ratio, 1) if shares_reads else 1, decode
    max_rows = 64 if layout.head_dim <= 128 and ELEMENT_BYTES[layout.dtype] == 2 else 32
    max_rows = 16 if layout.head_dim > 256 else max_rows
    queries = min(shape.max_verify_tokens, max(max_rows // shape.gqa_ratio, 1))
    rows = padded(queries * shape.gqa_ratio)
    if rows == decode.rows or layout.format == "plain" or ELEMENT_BYTES[layout.dtype] > 2:
        return queries, replace(
            decode, rows=rows, stages=min(decode.stages, 3) if rows > decode.rows else decode.stages
        )
    if layout.format == "fp8":  # with 64 rows, the warps share the work of dequantising a tile
        return queries, replace(decode, rows=max_rows, warps=4, resident=2)
    return queries, replace(decode, rows=rows, warps=4, depth=decode.depth * (2 if max_rows == 64 else 1), resident=2)


def prefill_tiling(shape: AttentionShape, device: torch.device) -> Tiling:
    """The tiling for prefill attention. Its rows are tokens times the query heads that share a KV head."""
    layout, element_bytes = shape.layout, ELEMENT_BYTES[shape.layout.dtype]
    min_rows, query_dim = padded(shape.gqa_ratio), padded(layout.head_dim)
    plain_heads = layout.head_dim in (64, 128, 256) and shape.gqa_ratio <= 128
    wide_heads = layout.head_dim == 512 and shape.gqa_ratio <= 64 and layout.format != "kvarn4"
    if layout.kind == "mla":
        tiling, min_rows = Tiling(128, 64, 8, 3), 16
        query_dim = padded(shape.qk_nope_head_dim) + padded(layout.rope_head_dim)
    elif (plain_heads or wide_heads) and element_bytes == 2 and hardware(device).runs_gluon:
        stages = 2 if wide_heads or (layout.head_dim > 128 and layout.format != "plain") else 3
        keys = {256: 64, 512: 32}.get(layout.head_dim, 128)
        return Tiling(64 if wide_heads else 128, keys, 4, stages, specialized=True)
    elif layout.head_dim > 256:
        tiling = Tiling(64, 32, 4, 5)
    elif layout.format != "plain":  # dequantising takes registers. 64 rows on 8 warps crash in Triton 3.6
        if layout.head_dim > 128:
            tiling = Tiling(128, 64, 8, 2, depth=64)
        else:
            tiling = (
                Tiling(128, 64, 4, 3, resident=2)
                if layout.format == "fp8"
                else Tiling(128, KVARN_TILE, 8, 3, depth=128)
            )
    else:
        tiling = Tiling(128, 128, 8, 3) if layout.head_dim <= 128 else Tiling(128, 64, 8, 2)
    # The planner cuts prefills by the number of rows, so it cannot shrink later and must leave room for the keys.
    if tiling.rows * query_dim * element_bytes > _MAX_QUERY_SHARE * hardware(device).shared_bytes:
        tiling = replace(tiling, rows=tiling.rows // 2, warps=4)
    return for_element_size(replace(tiling, rows=max(tiling.rows, min_rows)), element_bytes, min_rows)


def expert_tiling(rows_per_expert: float, element_bytes: int) -> Tiling:
    if rows_per_expert <= 12:
        return for_element_size(Tiling(16, 64, 4, 3, depth=128), element_bytes)
    if rows_per_expert <= 96:
        return for_element_size(Tiling(64, 64, 4, 4, depth=64), element_bytes)
    return for_element_size(Tiling(128, 128, 8, 3, depth=64), element_bytes)
