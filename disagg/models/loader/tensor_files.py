"""Finding, fetching and opening the files that hold a checkpoint's tensors."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.models.loader.config import ModelFiles

logger = logging.getLogger(__name__)

Readers = dict[str, Callable[[], Tensor]]  # for each tensor's name, a function that maps it into memory


def open_tensors(files: ModelFiles) -> tuple[Readers, Readers]:
    """Open the model's tensors, which must all be used, and those of any added files, which need not be."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if path := files.find(single):
            tensors = _open(path)
            return tensors, _open_additions(files, single, tensors)
        if index := _read_index(files, single):
            shards = _fetch(files, index.values())
            if lost := [name for name, shard in shards.items() if shard is None]:
                raise DisaggError(f"{files.source} lacks {', '.join(lost)}, which its index names: fetch it again")
            return _open_all(shards.values()), {}
    raise DisaggError(
        f"{files.source} has no model.safetensors, pytorch_model.bin or index of either. "
        "To serve made-up weights, pass --load-format dummy"
    )


def _open_additions(files: ModelFiles, single: str, tensors: Readers) -> Readers:
    """Open the further files that an index beside an unsharded file names, such as `model_mtp.safetensors`.

    llm-compressor writes such files. But the index may also be left over from a sharded copy of the model. It then
    lists the unsharded file's own tensors elsewhere, and is ignored.
    """
    try:
        index = _read_index(files, single)
    except DisaggError as error:
        logger.warning("Only %s is loaded, since the index beside it is unusable: %s", single, error)
        return {}
    if any(index.get(name, single) != single for name in tensors):
        return {}
    added = _open_all(_fetch(files, set(index.values()) - {single}).values())
    return {name: read for name, read in added.items() if name not in tensors}


def _read_index(files: ModelFiles, single: str) -> dict[str, str]:
    """The name of each tensor's file. It is empty if there is no index."""
    if (index := files.read_json(name := f"{single}.index.json")) is None:
        return {}
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file_name, str) for file_name in weight_map.values()):
        raise DisaggError(f"the {name} of {files.source} has no weight_map from tensors to files: fetch it again")
    return weight_map


def _fetch(files: ModelFiles, names: Iterable[str]) -> dict[str, Path | None]:
    distinct = sorted(set(names))
    with ThreadPoolExecutor(8) as downloads:
        return dict(zip(distinct, downloads.map(files.find, distinct), strict=True))


def _open_all(paths: Iterable[Path | None]) -> Readers:
    return {name: read for path in paths if path for name, read in _open(path).items()}


def _open(path: Path) -> Readers:
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="pt")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        with path.open("rb") as stream:
            zipped = stream.read(2) == b"PK"  # the format of before torch 1.6 cannot be mapped
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        return {name: tensor.detach for name, tensor in tensors.items()}
    except Exception as error:  # each reader raises its own types
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise DisaggError(
            f"cannot read {path} ({reason}): it may be cut short, be a Git LFS pointer, or hold more than tensors"
        ) from None
