"""Where a model's constructor takes its tensors from: a checkpoint, or made-up values."""

import math
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from disagg.kernels.noise import uniform
from disagg.models.config import ModelFiles
from disagg.models.group import Dimension, Group, own_part, own_size, whole_size
from disagg.protocol.errors import DisaggError

# Checkpoints of a bare backbone lack the prefix that its language model adds. Beside a vision tower it is longer.
_BACKBONE_PREFIX = re.compile(r"^(model\.language_model|model|transformer)\.")
# Buffers that older releases of transformers saved, and that follow from the config.
_KNOWN_EXTRAS = (r".*\.rotary_emb\.inv_freq", r"h\.\d+\.attn\.(masked_)?bias", r"decoder\.version")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Weights(ABC):
    """A shape may have `Share`s in it, and only that part of the tensor is then loaded."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self.group = dtype, device, Group()
        self._allowed_bytes = math.inf
        self._taken_bytes = 0

    def prepare(self, group: Group, allowed_bytes: int) -> None:
        """Loading stops with an error past `allowed_bytes`. A CPU would go on until the process was killed."""
        self.group, self._allowed_bytes = group, allowed_bytes

    def empty(self, *shape: Dimension, dtype: torch.dtype | None = None) -> Tensor:
        sizes = [own_size(dimension) for dimension in shape]
        self._taken_bytes += math.prod(sizes) * (dtype or self.dtype).itemsize
        if self._taken_bytes > self._allowed_bytes:
            raise DisaggError(
                f"too little memory: the weights in {self.dtype} take more than the {self._allowed_bytes / 2**30:.1f} "
                f"GiB free on {self.device}: use a 16-bit --dtype, fewer workers on the device, or a smaller model"
            )
        return torch.empty(sizes, dtype=dtype or self.dtype, device=self.device)

    def take(self, name: str, *shape: Dimension, dtype: torch.dtype | None = None) -> Tensor:
        self.fill(tensor := self.empty(*shape, dtype=dtype), name, *shape)
        return tensor

    def fill(self, out: Tensor, name: str, *shape: Dimension) -> None:
        """Read a tensor straight into its place: temporaries on a GPU would leave holes that the pool cannot use."""
        out.copy_(own_part(self._read(name, tuple(map(whole_size, shape)), out), *shape))

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], out: Tensor) -> Tensor:
        """The whole tensor. It may be `out` itself."""

    def has(self, name: str) -> bool:
        """For tensors that a checkpoint may or may not hold."""
        return False

    def ignore(self, pattern: str) -> None:  # noqa: B027
        """Names that match are known extras."""

    @abstractmethod
    def finish(self) -> str:
        """Check that nothing is left over, and return a digest of what was taken."""


class DummyWeights(Weights):
    """Each tensor follows from its name alone, bit for bit on any device, so all workers hold the same model."""

    _PIECE = 2**22
    _SPREAD = 0.02 * 12**0.5  # uniform, with the standard deviation that transformers initialises with

    def _read(self, name: str, shape: tuple[int, ...], out: Tensor) -> Tensor:
        tensor = out if out.shape == shape else out.new_empty(shape)
        keys = struct.unpack("<2i", xxhash.xxh3_64_digest(name.encode()))
        centre = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0  # a norm's gain
        for index, piece in enumerate(tensor.view(-1).split(self._PIECE)):
            counters = torch.arange(len(piece), dtype=torch.int32, device=self.device)
            piece.copy_(uniform(counters, keys[0], keys[1] ^ index).sub_(0.5).mul_(self._SPREAD).add_(centre))
        return tensor

    def finish(self) -> str:
        return "dummy"


class CheckpointWeights(Weights):
    def __init__(self, files: ModelFiles, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._source = files.source
        self._unread: dict[str, tuple[str, Callable[[], Tensor]]] = {}
        self._count = self._digest = 0
        self._extras = list(_KNOWN_EXTRAS)
        for path in _weight_files(files):
            for name, read in _open(path).items():
                self._unread[_short(name)] = name, read

    def has(self, name: str) -> bool:
        return _short(name) in self._unread

    def ignore(self, pattern: str) -> None:
        self._extras.append(pattern)

    def _read(self, name: str, shape: tuple[int, ...], out: Tensor) -> Tensor:
        if not self.has(name):
            raise DisaggError(f"{self._source} lacks the tensor {name}, which its config calls for")
        tensor = self._unread.pop(_short(name))[1]()  # mapped, so only what is used of it is read
        if tensor.shape != shape:
            raise DisaggError(f"{self._source} has {name} as {tuple(tensor.shape)}, but its config calls for {shape}")
        if out.is_floating_point() and tensor.dtype not in _FLOATS:
            raise DisaggError(f"{self._source} has {name} in {tensor.dtype}: quantised weights are not supported")
        # Ranks take turns to digest whole tensors, so the sum is the same for any number of ranks.
        self._count += 1
        if self._count % self.group.size == self.group.rank:
            content = tensor.contiguous().view(torch.uint8).numpy().data
            self._digest += xxhash.xxh3_64_intdigest(content, xxhash.xxh3_64_intdigest(_short(name).encode()))
        return tensor

    def finish(self) -> str:
        known = re.compile("|".join(self._extras))
        if left := sorted(name for short, (name, _) in self._unread.items() if not known.fullmatch(short)):
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise DisaggError(f"{self._source} holds unexpected tensors: {', '.join(left[:5])}{more}")
        self._unread.clear()  # which unmaps the files
        return f"{sum(self.group.exchange(self._digest % 2**63, self.device)) % 2**63:016x}"


def _short(name: str) -> str:
    return _BACKBONE_PREFIX.sub("", name)


def _weight_files(files: ModelFiles) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if path := files.find(single):
            return [path]
        if index := files.read_json(f"{single}.index.json"):
            names = sorted(set(index.get("weight_map", {}).values()))
            with ThreadPoolExecutor(8) as downloads:
                shards = dict(zip(names, downloads.map(files.find, names), strict=True))
            if lost := [name for name, shard in shards.items() if shard is None]:
                raise DisaggError(f"{files.source} lacks {', '.join(lost)}, which its index names: fetch it again")
            return [shard for shard in shards.values() if shard]
    raise DisaggError(
        f"{files.source} has no model.safetensors, pytorch_model.bin or index of either. "
        "To serve made-up weights, pass --load-format dummy"
    )


def _open(path: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="pt")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        with path.open("rb") as stream:
            zipped = stream.read(2) == b"PK"  # the format of before torch 1.6 cannot be mapped
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        return {name: tensor.detach for name, tensor in tensors.items()}
    except Exception as error:  # each reader has its own kinds
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise DisaggError(
            f"cannot read {path} ({reason}): it may be cut short, be a Git LFS pointer, or hold more than tensors"
        ) from None
