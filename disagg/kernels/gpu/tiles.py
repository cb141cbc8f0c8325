"""Tile sizes, from a table: nothing is tuned while serving. They were measured on an H100."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import triton

from disagg.kernels.interface import AttentionShape
from disagg.protocol.layout import ELEMENT_BYTES, KVARN_TILE

_ROOMY_SHARED_BYTES = 200 * 1024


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


def padded(width: int) -> int:
    """A tile's side is a power of two, and at least 16 for a product."""
    return max(16, triton.next_power_of_2(width))


@cache
def _properties(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return 8, _ROOMY_SHARED_BYTES  # Triton's interpreter
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin  # type: ignore[attr-defined]


def multiprocessors(device: torch.device) -> int:
    return _properties(device)[0]


def runs_gluon(device: torch.device) -> bool:
    """Gluon is experimental, and changes between releases: it is used only with the one that it was tested on."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and triton.__version__.startswith("3.6.")


def launch_early(device: torch.device) -> dict[str, bool]:
    """Arguments by which a kernel may start before the one ahead of it ends. It must then call `gdc_wait`."""
    return {"EARLY": True, "launch_pdl": True} if _is_hopper_or_later(device) else {"EARLY": False}


@cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _fit(tiling: Tiling, element_bytes: int, device: torch.device, fewest_rows: int = 16) -> Tiling:
    """The table is for 16 bits on an H100. Anything else gets small tiles that any GPU's shared memory holds."""
    if element_bytes == 2 and _properties(device)[1] >= _ROOMY_SHARED_BYTES:
        return tiling
    rows = max(fewest_rows, min(tiling.rows, 64 // element_bytes))
    return replace(tiling, rows=rows, columns=64 // element_bytes, depth=32, warps=4, stages=1 + (element_bytes == 2))


def decode_tiling(shape: AttentionShape, device: torch.device) -> Tiling:
    """Rows are the query heads that one program serves."""
    layout = shape.layout
    group = padded(shape.group)
    if layout.kind == "mla":
        if (*layout.halves, ELEMENT_BYTES[layout.dtype], layout.format) == (512, 64, 2, "plain") and runs_gluon(device):
            return Tiling(64, 64, 4, 2, specialised=True)
        tiling = Tiling(16, 32, 4, 3, resident=2)
        return _fit(tiling, ELEMENT_BYTES[layout.dtype], device)
    if layout.format == "kvarn4":  # whose contexts are cut between its tiles. A program of one warp waits for no other
        warps = 1 if layout.width <= 128 else 2
        tiling = Tiling(group, KVARN_TILE, warps, 2, depth=64, resident=8 // warps)
        return replace(_fit(tiling, ELEMENT_BYTES[layout.dtype], device, group), columns=KVARN_TILE)
    # Half of the stages go to looking blocks up, which leaves two tiles of keys in flight.
    tiling = Tiling(group, 64 if layout.width <= 128 else 32, 4, 5, resident=3 if layout.format == "fp8" else 2)
    return _fit(tiling, ELEMENT_BYTES[layout.dtype], device, group)


def run_tiling(shape: AttentionShape, decode: Tiling) -> tuple[int, Tiling]:
    """How many of a token and its drafts share one reading of their context, and the tile that holds their queries."""
    layout = shape.layout
    if layout.kind == "mla":  # whose heads fill a tile already
        return 1, decode
    most_rows = 64 if layout.width <= 128 and ELEMENT_BYTES[layout.dtype] == 2 else 32
    queries = min(shape.longest_run, max(most_rows // shape.group, 1))
    rows = padded(queries * shape.group)
    if rows == decode.rows or layout.format == "plain" or ELEMENT_BYTES[layout.dtype] > 2:
        return queries, replace(decode, rows=rows)
    if layout.format == "fp8":  # with 64 rows the warps share the widening of a tile
        return queries, replace(decode, rows=most_rows, resident=2)
    return queries, replace(decode, rows=rows, warps=4, depth=decode.depth * (2 if most_rows == 64 else 1), resident=2)


def prefill_tiling(shape: AttentionShape, device: torch.device) -> Tiling:
    """Rows are tokens times the query heads that share a key head."""
    layout = shape.layout
    if layout.kind == "mla":
        return _fit(Tiling(128, 64, 8, 3), ELEMENT_BYTES[layout.dtype], device)
    if layout.format != "plain":  # widening a tile takes registers. 64 rows on 8 warps crash in Triton 3.6
        if layout.width > 128:
            tiling = Tiling(128, 64, 8, 2, depth=64)
        else:
            tiling = Tiling(128, 64, 4, 3) if layout.format == "fp8" else Tiling(128, KVARN_TILE, 8, 3, depth=128)
        return _fit(tiling, ELEMENT_BYTES[layout.dtype], device, padded(shape.group))
    plain_heads = layout.width in (64, 128) and shape.windows == {0} and shape.group <= 128
    if plain_heads and ELEMENT_BYTES[layout.dtype] == 2 and runs_gluon(device):
        return Tiling(128, 128, 4, 2, specialised=True)
    tiling = Tiling(128, 128, 8, 3) if layout.width <= 128 else Tiling(128, 64, 8, 2)
    return _fit(tiling, ELEMENT_BYTES[layout.dtype], device, padded(shape.group))


def expert_tiling(rows_an_expert: float, element_bytes: int, device: torch.device) -> Tiling:
    if rows_an_expert <= 12:
        return _fit(Tiling(16, 64, 4, 3, depth=128), element_bytes, device)
    if rows_an_expert <= 96:
        return _fit(Tiling(64, 64, 4, 4, depth=64), element_bytes, device)
    return _fit(Tiling(128, 128, 8, 3, depth=64), element_bytes, device)
