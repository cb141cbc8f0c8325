"""The error that ends a request. Each API dialect gives it a shape of its own."""

from disagg.config.errors import ContextOverflow


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status, self.message, self.param, self.code = status, message, param, code


class OverflowApiError(ApiError):
    """A context overflow. Agents compact their history when they recognise one, so each dialect has a form for it."""

    def __init__(self, overflow: ContextOverflow) -> None:
        super().__init__(400, str(overflow), overflow.param, "context_length_exceeded")
        self.prompt_tokens, self.max_model_len = overflow.prompt_tokens, overflow.max_model_len
