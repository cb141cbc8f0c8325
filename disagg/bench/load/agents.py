"""Reading conversations in the format of kv-cache-tester's traces, from a file, a folder or an archive."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path as File
from pathlib import PurePath
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from disagg.bench.load.conversations import Conversation, Turn
from disagg.bench.load.segments import Path, cut
from disagg.bench.load.tables import decode_text
from disagg.config.errors import DisaggError

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_UNREADABLE = OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error
_SNIFFED_BYTES = 2**16


class _Request(msgspec.Struct):
    """A request to the model or, if it has requests of its own, a sub-agent."""

    prompt_tokens: _Count | None = msgspec.field(name="in", default=None)
    output_tokens: _Count | None = msgspec.field(name="out", default=None)
    hash_ids: list[_Id] | None = None
    t: float | None = None
    api_time: float | None = None
    think_time: float | None = None
    requests: "list[_Request] | None" = None
    subagent_type: str | None = None
    tool_tokens: _Count | None = None
    system_tokens: _Count | None = None


class _File(_Request):
    block_size: Annotated[int, msgspec.Meta(gt=0, lt=2**31)] = 64


def holds_conversations(path: File) -> bool:
    """Whether a trace has conversations, and not rows of independent requests."""
    try:
        if path.is_dir() or zipfile.is_zipfile(path) or tarfile.is_tarfile(path):
            return path.is_dir() or next(_documents(path), None) is not None
        return '"requests"' in decode_text(next(_documents(path))[1][:_SNIFFED_BYTES])
    except _UNREADABLE:
        return ".tar" in path.suffixes  # its reader will say what is wrong


def read_conversations(path: File, limit: int | None = None) -> list[Conversation]:
    """The first so many conversations, in the order of their files' names."""
    shared: dict[str | None, int] = {None: -1}  # the segment of each kind of agent's tools and system prompt
    try:
        files = {name: _read(f"{path}: {name}" if name else str(path), data, shared) for name, data in _documents(path)}
    except _UNREADABLE as error:
        raise DisaggError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not (conversations := list(islice((own for name in sorted(files) for own in files[name]), limit))):
        raise DisaggError(f"{path} has no conversations: expected JSON files that each have a list of requests")
    return conversations


def _documents(path: File) -> Iterator[tuple[str, bytes]]:
    def is_wanted(name: PurePath) -> bool:
        return name.name.lower().endswith((".json", ".json.gz")) and not name.name.startswith(".")

    def unzipped(data: bytes) -> bytes:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data

    if path.is_dir():
        files = [file for file in path.rglob("*") if is_wanted(file) and file.is_file()]
        yield from ((str(file.relative_to(path)), unzipped(file.read_bytes())) for file in files)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            yield from ((name, unzipped(zipped.read(name))) for name in zipped.namelist() if is_wanted(PurePath(name)))
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and is_wanted(PurePath(member.name)) and (content := archive.extractfile(member)):
                    yield member.name, unzipped(content.read())
    else:
        yield "", unzipped(path.read_bytes())


def _read(name: str, data: bytes, shared: dict[str | None, int]) -> list[Conversation]:
    try:
        found = msgspec.json.decode(decode_text(data), type=_File | list[_File])
        files = found if isinstance(found, list) else [found]
        return [_Reader(file.block_size, shared).conversation(file) for file in files]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DisaggError(f"{name} is not a conversation: {error}") from None


class _Reader:
    """Turns one file's block ids, which mean nothing outside it, into paths."""

    def __init__(self, block_size: int, shared: dict[str | None, int]) -> None:
        self._block_size, self._shared, self._segments = block_size, shared, count()
        self._lines: list[tuple[NDArray[np.int64], Path]] = []  # each prompt that began a segment, and its path

    def conversation(self, agent: _Request) -> Conversation:
        """The turns are read from the last, so that the main line is one segment and what it abandons branches off."""
        if agent.requests is None:
            raise ValueError("it has no `requests`")
        if first := next((request for request in agent.requests if request.requests is None), None):
            tokens = min((agent.tool_tokens or 0) + (agent.system_tokens or 0), first.prompt_tokens or 0)
            if ids := (first.hash_ids or [])[: tokens // self._block_size]:
                segment = self._shared.setdefault(agent.subagent_type, -1 - len(self._shared))
                self._lines.append((np.array(ids, np.int64), ((segment, len(ids) * self._block_size),)))
        turns = list[Turn]()
        for index, request in reversed(list(enumerate(agent.requests))):
            if request.requests is not None:
                subagent = self.conversation(request)
                later = turns.pop() if turns else Turn(0.0, 0, ((0, 0),))
                turns.append(replace(later, subagents=(subagent, *later.subagents)))
            elif request.prompt_tokens is None or request.output_tokens is None:
                raise ValueError(f"request {index + 1} lacks `in` or `out`")
            else:
                earlier = next((each for each in reversed(agent.requests[:index]) if each.requests is None), None)
                path = self._path(request.prompt_tokens, np.array(request.hash_ids or (), np.int64))
                turns.append(Turn(_think_s(request, earlier), request.output_tokens, path))
        return tuple(reversed(turns))

    def _path(self, tokens: int, ids: NDArray[np.int64]) -> Path:
        if len(ids) > tokens // self._block_size + 1:
            raise ValueError(f"{len(ids)} hash_ids for {tokens} tokens, but each must stand for {self._block_size}")
        longest, path = 0, Path()
        for line, own in self._lines:
            most = min(len(line), len(ids))
            differing = np.flatnonzero(line[:most] != ids[:most])
            blocks = int(differing[0]) if len(differing) else most
            # No id covers a prompt's last few tokens. If a later prompt has all its blocks, it has those too.
            common = min(tokens if blocks == len(ids) > 0 else blocks * self._block_size, tokens, own[-1][1])
            if common > longest:
                longest, path = common, cut(own, common)
        if longest < tokens or not path:
            self._lines.append((ids, path := (*path, (next(self._segments), tokens))))
        return path


def _think_s(request: _Request, earlier: _Request | None) -> float:
    if request.think_time is not None:
        return max(request.think_time, 0.0)
    if earlier is None or earlier.t is None or request.t is None:
        return 0.0
    return max(request.t - earlier.t - (earlier.api_time or 0), 0.0)
