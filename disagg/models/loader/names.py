"""The prefixes that a tensor's name may have or lack."""

# Checkpoints of a bare backbone lack the prefix that its language model adds. Beside a vision tower it is longer.
_PREFIXES = ("model.language_model.", "model.", "transformer.", "")


def short(name: str) -> str:
    return next(name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix))


def spellings(name: str) -> list[str]:
    """Every way in which a config may name this layer of the backbone. Layers outside it have but one."""
    bare = short(name)
    return [name] if bare == name else [prefix + bare for prefix in _PREFIXES]
