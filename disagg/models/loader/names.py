"""The prefixes that a tensor's name may have or lack."""

# A bare backbone's checkpoint lacks the prefix that the language model adds. A multimodal model's prefix is longer.
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "transformer.", "")


def short_name(name: str) -> str:
    return next(name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix))


def spellings(name: str) -> list[str]:
    """Every name by which a config may refer to a layer. A layer outside the backbone has only one."""
    bare = short_name(name)
    return [name] if bare == name else [prefix + bare for prefix in _PREFIXES]
