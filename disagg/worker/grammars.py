"""Compiling requests' grammars in the background, so that only their own sequences wait."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from disagg.engine.sequence import Sequence
from disagg.text.constraint import Compiler, Constraint

_THREADS = 8


class GrammarCompiler:
    def __init__(self, compiler: Compiler, wake: Callable[[], None]) -> None:
        self._compiler, self._wake = compiler, wake
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammars")

    def on_admit(self, sequence: Sequence) -> None:
        def on_compiled(compiling: asyncio.Future[Constraint]) -> None:
            constraint = Constraint(None) if compiling.exception() else compiling.result()
            sequence.constraint = sequence.constraint or constraint
            self._wake()

        if sequence.grammar and not sequence.constraint:
            arguments = sequence.grammar, sequence.tokens[sequence.prompt_len :]
            asyncio.wrap_future(self._threads.submit(self._compiler.compile, *arguments)).add_done_callback(on_compiled)
