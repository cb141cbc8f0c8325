"""What the Responses and Messages APIs share: a reply is a list of blocks, and each opens, grows and closes in turn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import msgspec

from disagg.router.errors import ApiError
from disagg.router.events import CallArguments, CallStart, Delta, End, Reasoning, Text, Usage
from disagg.router.model import PreparedRequest
from disagg.text.calls import Json


@dataclass
class Block:
    """A run of reasoning, a run of text, or one call."""

    first: Reasoning | Text | CallStart  # the event that opened it
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # the reply ended inside it, so a client must not run it if it is a call

    @property
    def text(self) -> str:
        """Its text, or for a call, its arguments."""
        return "".join(self.pieces)


class BlockRenderer(ABC):
    """Renders a reply of one choice as named server-sent events. A whole reply is built by the same steps."""

    def __init__(self, prepared: PreparedRequest, reply_id: str) -> None:
        self.id, self._prepared = reply_id, prepared
        self._usage = Usage(len(prepared.prompts[0].job.prompt), 0, 0)
        self._end: End | None = None
        self._block: Block | None = None
        self._has_begun, self._unsent = False, list[bytes]()

    def whole(self, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self.take(delta)
        return msgspec.json.encode(self.reply())

    def chunk(self, delta: Delta) -> bytes:
        self.take(delta)
        return self._flush()

    def ending(self, error: ApiError | None) -> bytes:
        self._on_ending(error)
        return self._flush()

    @abstractmethod
    def reply(self) -> Json:
        """The reply as it stands."""

    @abstractmethod
    def _on_begin(self) -> None: ...

    @abstractmethod
    def _on_open(self, block: Block) -> None: ...

    @abstractmethod
    def _on_grow(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _on_close(self, block: Block) -> None: ...

    @abstractmethod
    def _on_ending(self, error: ApiError | None) -> None: ...

    def _emit(self, name: str, /, **fields: object) -> None:
        if self._prepared.request.stream:
            self._unsent.append(
                b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name} | fields))
            )

    def take(self, delta: Delta) -> None:
        """Add a token to the reply."""
        for event in delta.events:
            match event:
                case Usage():
                    self._usage = event
                    self._begin()
                case CallStart():
                    self._open(event)
                case Text(piece) | Reasoning(piece):
                    if self._block is None or type(self._block.first) is not type(event):
                        self._open(event)
                    self._grow(piece)
                case CallArguments(piece):
                    self._grow(piece)
                case End():
                    self._end = event
                    if block := self._block:
                        block.is_cut = event.cut_call if isinstance(block.first, CallStart) else event.reason != "stop"
                    self._close()

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._on_begin()

    def _open(self, first: Reasoning | Text | CallStart) -> None:
        self._close()
        self._block = Block(first)
        self._on_open(self._block)

    def _grow(self, piece: str) -> None:
        assert self._block is not None
        self._block.pieces.append(piece)
        self._on_grow(self._block, piece)

    def _close(self) -> None:
        if self._block:
            self._on_close(self._block)
        self._block = None

    def _flush(self) -> bytes:
        data, self._unsent = b"".join(self._unsent), []
        return data
