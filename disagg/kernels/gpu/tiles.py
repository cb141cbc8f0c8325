"""Tile sizes, from a table that was measured on an H100. A GPU with less shared memory gets smaller ones."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton
from triton.runtime.errors import OutOfResources

from disagg.config.errors import DisaggError
from disagg.config.kv_formats import KVARN_TILE
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.interface import AttentionShape
from disagg.protocol.layout import ELEMENT_BYTES

Side = Literal["rows", "columns", "depth"]

_SHORTEST_SIDE = {"rows": 16, "columns": 16, "depth": 32}
_MOST_FOR_QUERIES = 0.4  # of the shared memory


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int  # queries, or tokens
    columns: int  # keys, or output channels
    warps: int
    stages: int
    depth: int = 0  # of a matrix product's inner step, or the keys that kvarn4 takes at a time
    resident: int = 1  # programs that a multiprocessor should be given at once
    specialised: bool = False  # for the Hopper kernel, whose warps have different jobs

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


_fitted: dict[Hashable, Tiling] = {}


def padded(width: int) -> int:
    """A tile's side is a power of two, and at least 16 for a product."""
    return max(16, triton.next_power_of_2(width))


def launch_largest(launch: Callable[[Tiling], None], tiling: Tiling, variant: Hashable, side: Side = "columns") -> None:
    """Launch a kernel with the table's tile, or else with the largest smaller one that the GPU holds.

    Only the compiler knows how much shared memory a tile takes, and that differs by GPU and by Triton release. So the
    tiles are tried in turn, which happens during the warm-up. `variant` must tell apart all that the need depends on.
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
    """Starting with the tile itself. Its pipeline is shortened to two stages before a side is halved."""
    while True:
        for stages in range(tiling.stages, min(tiling.stages, 2) - 1, -1):
            yield replace(tiling, stages=stages)
        if (length := getattr(tiling, side) // 2) < _SHORTEST_SIDE[side]:
            break
        tiling = replace(tiling, **{side: length})
    yield replace(tiling, stages=1)


def for_element(tiling: Tiling, element_bytes: int, fewest_rows: int = 16) -> Tiling:
    """The table is for 16 bits. Products in float32 use no tensor cores, and only small ones fit in the registers."""
    if element_bytes == 2:
        return tiling
    return replace(tiling, rows=max(fewest_rows, 16), columns=16, depth=32, warps=4, stages=1)


def decode_tiling(shape: AttentionShape, device: torch.device) -> Tiling:
    """Rows are the query heads that one program serves."""
    layout = shape.layout
    group, element_bytes = padded(shape.group), ELEMENT_BYTES[layout.dtype]
    if layout.kind == "mla":
        if (*layout.halves, element_bytes, layout.format) == (512, 64, 2, "plain") and hardware(device).runs_gluon:
            return Tiling(64, 64, 4, 2, specialised=True)
        return for_element(Tiling(16, 32, 4, 3, resident=2), element_bytes)
    if layout.format == "kvarn4":  # whose contexts are cut between its tiles. A program of one warp waits for no other
        warps = 1 if layout.head_dim <= 128 else 2
        tiling = Tiling(group, KVARN_TILE, warps, 2, depth=64, resident=8 // warps)
        return replace(for_element(tiling, element_bytes, group), columns=KVARN_TILE)
    # Half of the stages go to looking blocks up, which leaves two tiles of keys in flight.
    tiling = Tiling(group, 64 if layout.head_dim <= 128 else 32, 4, 5, resident=3 if layout.format == "fp8" else 2)
    return for_element(tiling, element_bytes, group)


def run_tiling(shape: AttentionShape, decode: Tiling) -> tuple[int, Tiling]:
    """How many of a token and its drafts share one reading of their context, and the tile that holds their queries."""
    layout = shape.layout
    if layout.kind == "mla":  # whose heads fill a tile already
        return 1, decode
    most_rows = 64 if layout.head_dim <= 128 and ELEMENT_BYTES[layout.dtype] == 2 else 32
    queries = min(shape.max_verify_tokens, max(most_rows // shape.group, 1))
    rows = padded(queries * shape.group)
    if rows == decode.rows or layout.format == "plain" or ELEMENT_BYTES[layout.dtype] > 2:
        return queries, replace(decode, rows=rows)
    if layout.format == "fp8":  # with 64 rows the warps share the widening of a tile
        return queries, replace(decode, rows=most_rows, resident=2)
    return queries, replace(decode, rows=rows, warps=4, depth=decode.depth * (2 if most_rows == 64 else 1), resident=2)


def prefill_tiling(shape: AttentionShape, device: torch.device) -> Tiling:
    """Rows are tokens times the query heads that share a key head."""
    layout, element_bytes = shape.layout, ELEMENT_BYTES[shape.layout.dtype]
    fewest_rows, query_width = padded(shape.group), padded(layout.head_dim)
    plain_heads = layout.head_dim in (64, 128) and shape.windows == {0} and shape.group <= 128
    if layout.kind == "mla":
        tiling, fewest_rows = Tiling(128, 64, 8, 3), 16
        query_width = padded(shape.qk_nope_head_dim) + padded(layout.rope_head_dim)
    elif layout.format != "plain":  # widening a tile takes registers. 64 rows on 8 warps crash in Triton 3.6
        if layout.head_dim > 128:
            tiling = Tiling(128, 64, 8, 2, depth=64)
        else:
            tiling = Tiling(128, 64, 4, 3) if layout.format == "fp8" else Tiling(128, KVARN_TILE, 8, 3, depth=128)
    elif plain_heads and element_bytes == 2 and hardware(device).runs_gluon:
        return Tiling(128, 128, 4, 2, specialised=True)
    else:
        tiling = Tiling(128, 128, 8, 3) if layout.head_dim <= 128 else Tiling(128, 64, 8, 2)
    # The planner cuts prompts by the rows, so they are settled here, and must leave room for the keys.
    if tiling.rows * query_width * element_bytes > _MOST_FOR_QUERIES * hardware(device).shared_bytes:
        tiling = replace(tiling, rows=tiling.rows // 2, warps=4)
    return for_element(replace(tiling, rows=max(tiling.rows, fewest_rows)), element_bytes, fewest_rows)


def expert_tiling(rows_an_expert: float, element_bytes: int) -> Tiling:
    if rows_an_expert <= 12:
        return for_element(Tiling(16, 64, 4, 3, depth=128), element_bytes)
    if rows_an_expert <= 96:
        return for_element(Tiling(64, 64, 4, 4, depth=64), element_bytes)
    return for_element(Tiling(128, 128, 8, 3, depth=64), element_bytes)
