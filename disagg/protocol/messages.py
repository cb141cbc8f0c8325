"""Control messages, as MessagePack. Within a protocol version they only gain optional fields.

    router                 decode worker                prefill worker
      | -- Introduce --------> | -- Hello ------------------> |   once a pair
      | <- Introduction ------ | <- Welcome ----------------- |
      | -- Start ------------> |                              |
      | <- Accepted, Refused - | -- Prefill ----------------> |
      |                        | <- Offer ------------------- |   as layers are done; blocks go by a transport
      |                        | -- Confirm ----------------> |
      | <- Tokens ------------ | <- Confirmed --------------- |
      | -- Release ----------> | -- Release ----------------> |
      | -- Heartbeat --------> | -- Heartbeat --------------> |
      | <- Missing ----------- | <- Missing ----------------- |

A router also sends `Subscribe` to workers of both roles, and then hears their `BlockEvents`.

One id names an attempt at a request on all three, and on the prefill worker it names the lease too.
"""

from typing import Annotated

import msgspec

from disagg.protocol.identity import Identity, WorkerInfo
from disagg.protocol.layout import KVLayout
from disagg.protocol.sampling import FinishReason, Job, Sample

HEARTBEAT_INTERVAL_S = 0.5
SILENCE_LIMIT_S = 6.0  # a peer that says nothing for this long is taken for gone


Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Peer(msgspec.Struct, frozen=True):
    """Where to find a prefill worker."""

    id: str
    host: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9:][A-Za-z0-9_.:%-]*\Z")]
    control_port: Annotated[int, msgspec.Meta(gt=0, lt=2**16)]


class Introduce(_Message, frozen=True):
    pass


class Introduction(_Message, frozen=True):
    info: WorkerInfo


class Draining(_Message, frozen=True):
    """Sent with each answer to a heartbeat by a worker that takes no more work."""


class Subscribe(_Message, frozen=True):
    """Asks for a snapshot of the prefix cache, and for its changes while the sender's heartbeats last."""


class BlockEvents(_Message, frozen=True):
    number: int  # one more than that of the last events. A snapshot repeats the last number
    added: list[int]  # shortened block hashes
    removed: list[int]
    snapshot: bool = False  # if so, `added` and `offloaded` list everything that the worker holds
    offloaded: list[int] = msgspec.field(default=[], name="shelved")  # in the host tier, and not in the pool


class Start(_Message, frozen=True):
    attempt: str
    job: Job
    prefill: Peer | None
    itl_target_s: Seconds = 0.0  # steps in which it decodes take only as much prompt as fits in this; 0 for no limit


class Accepted(_Message, frozen=True):
    attempt: str


class Refused(_Message, frozen=True):
    """The worker has no room for the attempt now."""

    attempt: str


class Origin(msgspec.Struct, frozen=True):
    """Where an attempt's KV came from."""

    prefill_worker: str | None
    cached_tokens: int
    handoff_s: Seconds = 0.0  # from the end of the remote prefill until the commit


class Token(msgspec.Struct, frozen=True, array_like=True, gc=False):
    attempt: str
    position: int  # in the output
    sample: Sample
    finish_reason: FinishReason | None
    origin: Origin | None = None  # on an attempt's first token
    grammar_error: str | None = None  # with an error that is the request's own, and that another attempt would repeat


class Tokens(_Message, frozen=True):
    tokens: list[Token]


class Release(_Message, frozen=True):
    attempt: str


class Heartbeat(_Message, frozen=True):
    """Every attempt that the sender still wants. The receiver releases its others."""

    attempts: list[str]


class Missing(_Message, frozen=True):
    """The answer to a heartbeat: those of its attempts that the receiver does not have.

    An answer follows all that was sent before it on the same socket, so no attempt is missing merely for being new.
    """

    attempts: list[str]


class Hello(_Message, frozen=True):
    identity: Identity


class Export(msgspec.Struct, frozen=True):
    """How to read one storage of one rank, and a row of it with which to test a transport."""

    layout: KVLayout
    addresses: dict[str, bytes]  # by transport
    probe_row: int
    probe_digest: int


class Welcome(_Message, frozen=True):
    worker: str
    identity: Identity
    exports: list[Export]  # for each storage, one for each rank


class Prefill(_Message, frozen=True):
    attempt: str
    job: Job
    first_block: Count  # the decode worker holds those before it


class Offer(_Message, frozen=True):
    """The blocks that are computed so far, from `first_block` on. It repeats earlier offers, which may be lost."""

    attempt: str
    blocks: list[Count]
    complete: Count  # the number of leading blocks that have every layer
    layers: Count  # the number of layers that the other blocks have
    slot: Count | None = None  # the block of a recurrent state, once all the others are complete
    other_blocks: list[list[Count]] = []  # for each of the target's cache groups after the first
    computed_tokens: Count = 0  # which shows progress even while no block is ready


class Confirm(_Message, frozen=True):
    """Asks, once every block has been copied, whether the lease held throughout."""

    attempt: str
    link_s: Seconds = 0.0  # how long the copies took


class Confirmed(_Message, frozen=True):
    """Says that the lease held, and carries the first token. If it did not hold, the answer is `Missing`."""

    attempt: str
    sample: Sample
    cached_tokens: int
    held_s: float  # from the end of the prefill until `Confirm` came. It is negative if `Confirm` came first


Message = (
    Introduce
    | Introduction
    | Draining
    | Subscribe
    | BlockEvents
    | Start
    | Accepted
    | Refused
    | Tokens
    | Release
    | Heartbeat
    | Missing
    | Hello
    | Welcome
    | Prefill
    | Offer
    | Confirm
    | Confirmed
)

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode
