"""How transformers' sandbox for chat templates is adjusted here."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

CPU_LIMIT_S = 5.0  # some templates go through all the messages for each message, which can take minutes

_deadline = threading.local()


@contextmanager
def sandboxed(source: str) -> Iterator[None]:
    """Within this, the template stops at its next look-up once this thread has spent too long on it."""
    environment = _compile_jinja_template(source).environment
    if "getitem" not in vars(environment):
        # Kimi's templates keep a queue in a list, which transformers' sandbox forbids. Jinja's ordinary one allows it.
        environment.is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, environment)
        environment.getattr, environment.getitem = _timed(environment.getattr), _timed(environment.getitem)
    _deadline.clock_s, _deadline.cpu_s = time.monotonic() + CPU_LIMIT_S, time.thread_time() + CPU_LIMIT_S
    try:
        yield
    finally:
        del _deadline.clock_s


def _timed(look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def timed(owner: Any, name: Any) -> Any:
        # The clock is far cheaper to read than the thread's own time, which cannot be ahead of it.
        if time.monotonic() > getattr(_deadline, "clock_s", math.inf) and time.thread_time() > _deadline.cpu_s:
            raise TimeoutError(f"it took over {CPU_LIMIT_S:g} s to render them, so send fewer")
        return look_up(owner, name)

    return timed
