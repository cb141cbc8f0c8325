"""Compiling a client's grammar in a separate process, to find out whether it is safe to give to a worker.

Some grammars overflow llguidance's stack, and some take minutes. This file is also the separate process's program, so
it imports nothing from the package. That process reads a tokenizer, and then answers each grammar with its error, or
with an empty string. Every message is one line of JSON.
"""

import asyncio
import json
import re
import signal
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

CPU_LIMIT_S = 5.0
_STACK_BYTES = 2**20  # less than any thread of a worker has
_PROCESSES, _PROCESSES_A_TENANT, _REMEMBERED = 6, 4, 4096


class GrammarTrials:
    """A small pool of processes that try grammars, and a memory of the grammars that passed."""

    def __init__(self, describe_tokenizer: Callable[[], str]) -> None:
        self._setup = lambda: _line(describe_tokenizer())
        self._idle: list[asyncio.subprocess.Process] = []
        self._process_limit = asyncio.Semaphore(_PROCESSES)
        self._tenant_limits = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_PROCESSES_A_TENANT))
        self._passed: OrderedDict[bytes, None] = OrderedDict()

    async def problem(self, grammar: str, tenant: str = "") -> str | None:
        """Why a grammar cannot be used, or None if it can."""
        if (key := sha256(grammar.encode()).digest()) not in self._passed:
            async with self._tenant_limits[tenant], self._process_limit:
                if key not in self._passed and (problem := await self._try(grammar)):
                    return problem
        self._passed[key] = None
        self._passed.move_to_end(key)
        if len(self._passed) > _REMEMBERED:
            self._passed.popitem(last=False)
        return None

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().communicate(b"")

    async def _try(self, grammar: str) -> str:
        self._idle = [process for process in self._idle if process.returncode is None]
        process, answer = self._idle.pop() if self._idle else await self._start(), b""
        assert process.stdin and process.stdout
        try:
            process.stdin.write(_line(grammar))
            answer = await process.stdout.readline()
        finally:
            if answer:
                self._idle.append(process)
            else:
                with suppress(ProcessLookupError):
                    process.kill()
        return (
            json.loads(answer) if answer else f"it is nested too deeply, or takes over {CPU_LIMIT_S:.0f} s to compile"
        )

    async def _start(self) -> asyncio.subprocess.Process:
        setup, pipe = await asyncio.to_thread(self._setup), asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, "-P", __file__, stdin=pipe, stdout=pipe)
        assert process.stdin
        process.stdin.write(setup)
        return process


def reason_of(error: str) -> str:
    """llguidance's error as one short line, without its dump of the parser's state."""
    reason = error.partition("\n<state>")[0].replace("NoExtensionBias", "no text matches it")
    return re.sub(r"\s+", " ", reason[:400])


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _answer_all() -> None:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer(json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)  # the timer's signal ends the process
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0)
        matcher.compute_bitmask()
        error = reason_of(matcher.get_error())
        del matcher
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_all).start()
