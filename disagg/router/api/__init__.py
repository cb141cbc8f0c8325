"""The HTTP APIs that clients speak. To add one, write a file that defines a `Dialect`, and list it here."""

from disagg.router.api import chat, completions, models, tokenize

DIALECTS = (chat.DIALECT, completions.DIALECT, models.DIALECT, tokenize.DIALECT)
