"""The opaque form in which a client carries a thought to its next request, since routers keep nothing.

It stands where OpenAI has `encrypted_content` and Anthropic has `signature`. It is only encoded, and hides nothing.
"""

from base64 import b64decode, b64encode

_VERSION = "disagg1:"


def pack_thought(thought: str) -> str:
    return _VERSION + b64encode(thought.encode()).decode()


def unpack_thought(packed: str) -> str:
    """The thought, or an empty string if another server packed it. Raises `ValueError` if it is damaged."""
    if not packed.startswith(_VERSION):
        return ""
    try:
        return b64decode(packed.removeprefix(_VERSION), validate=True).decode()
    except ValueError:
        raise ValueError("it has been altered: send it back as it came") from None
