"""The work on grammars that no step waits for: compiling them, and the masks of sequences that were set aside."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from disagg.engine.sequence import Output, Sequence, State
from disagg.text.constraint import Compiler, Constraint

T = TypeVar("T")

_THREADS, _THREADS_A_GRAMMAR = 8, 2
FREE_MASK_S, BUDGET_S = 0.01, 5.0  # a request's masks may overrun the first by the second in all
_OVER_BUDGET = (
    f"finding the allowed tokens takes over {1e3 * FREE_MASK_S:.0f} ms for each token, and has overrun that by "
    f"{BUDGET_S:.0f} s: make the grammar less ambiguous"
)


@dataclass
class _Budget:
    """What all the choices of one request have overrun."""

    overrun_s: float = 0.0


class GrammarWork:
    def __init__(self, compiler: Compiler, wake: Callable[[], None]) -> None:
        self._compiler, self._wake = compiler, wake
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammars")
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()  # by grammar, so that none takes every thread
        self._budgets = WeakValueDictionary[str, _Budget]()  # by request
        self._budget_of = WeakKeyDictionary[Sequence, _Budget]()  # which keeps them alive

    def on_admit(self, sequence: Sequence) -> None:
        if sequence.grammar and not sequence.constraint:
            self._spawn(self._compile(sequence))

    def on_step(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.sequence.is_paced and not output.finish_reason:
                self._spawn(self._next_mask(output.sequence))

    async def _compile(self, sequence: Sequence) -> None:
        grammar, output = sequence.grammar, sequence.tokens[sequence.prompt_len :]
        assert grammar is not None
        try:
            constraint = await self._in_turn(sequence, lambda: self._compiler.compile(grammar, output))
        except Exception:  # it then fails as if this worker could not follow grammars
            constraint = Constraint(None)
        if not sequence.constraint:  # it may have been preempted and admitted again meanwhile
            sequence.constraint = constraint
            self._let_run(sequence)

    async def _next_mask(self, sequence: Sequence) -> None:
        constraint, output = sequence.constraint, sequence.tokens[sequence.prompt_len :]
        assert constraint is not None
        self._budget_of[sequence] = budget = self._budgets.setdefault(sequence.job.family or sequence.id, _Budget())
        await self._in_turn(sequence, lambda: constraint.masks(output))
        budget.overrun_s = max(budget.overrun_s + constraint.last_cpu_s - FREE_MASK_S, 0.0)
        if budget.overrun_s > BUDGET_S:
            constraint.give_up(_OVER_BUDGET)
        self._let_run(sequence)

    async def _in_turn(self, sequence: Sequence, work: Callable[[], T]) -> T | None:
        """Do some work on a thread, unless the sequence has ended by the time that its turn comes."""
        assert sequence.grammar is not None
        turns = self._turns.setdefault(sequence.grammar.text, asyncio.Semaphore(_THREADS_A_GRAMMAR))
        async with turns:
            return None if sequence.state is State.ENDED else await asyncio.wrap_future(self._threads.submit(work))

    def _let_run(self, sequence: Sequence) -> None:
        if sequence.is_paced:
            sequence.paced_until = len(sequence.tokens)
        self._wake()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
