"""Keeps the engine stepping, and knows whether it is well.

All decisions are made on the event loop, so none needs a lock. The engine's thread only launches steps and waits
for them, so a long step never delays an answer, and the network never delays a step.
"""

import asyncio
import logging
import secrets
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from disagg.engine.engine import Engine
from disagg.engine.forward import OnLayers
from disagg.engine.sequence import Output, Sequence, Step, work_of
from disagg.engine.timing import StepFit
from disagg.protocol.sampling import SamplingParams
from disagg.text.constraint import Compiler, Constraint
from disagg.worker.feed import BlockFeed
from disagg.worker.tiers import Tiers

logger = logging.getLogger(__name__)

_LEAST_STEP_TIMEOUT_S = 20.0
_REHEARSALS_A_TIMEOUT = 20
_FAILED_SELF_TESTS = 3
_COMPILERS = 8


class StepObserver(Protocol):
    def on_launch(self, step: Step) -> OnLayers | None:
        """What to call as the step's layers complete, if anything."""

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None: ...


class Driver:
    def __init__(
        self, engine: Engine, thread: ThreadPoolExecutor, fit: StepFit, compiler: Compiler, step_timeout_s: float | None
    ) -> None:
        self._fit, engine.scheduler.step_time = fit, fit.first
        self.step_began_at = 0.0  # of the oldest in flight
        self._engine, self._scheduler, self._thread = engine, engine.scheduler, thread
        self._timeout_s = step_timeout_s or max(_LEAST_STEP_TIMEOUT_S, _REHEARSALS_A_TIMEOUT * engine.rehearsal_s)
        self._watcher = ThreadPoolExecutor(1, thread_name_prefix="layers")
        self._compiler, self._compiling = compiler, ThreadPoolExecutor(_COMPILERS, thread_name_prefix="grammars")
        engine.scheduler.compile = self._compile
        self._work = asyncio.Event()
        self._waited_s: float | None = None  # for the step under way
        self._self_test: Sequence | None = None
        self._failed_self_tests = 0
        self.wake = self._work.set  # the scheduler may have something new to run

    @property
    def ailment(self) -> str | None:
        if self._failed_self_tests >= _FAILED_SELF_TESTS:
            return "the engine fails even on a prompt of its own"
        if (self._waited_s or 0) > self._timeout_s:
            return f"a step has not finished in {self._timeout_s:.0f} s"
        return None

    def refresh_step_time(self) -> None:
        self._scheduler.step_time = self._fit.model(time.monotonic())

    def on_tick(self, interval_s: float) -> None:
        """Time is counted in ticks, so that a pause of the whole process is not held against the step."""
        if self._waited_s is not None:
            self._waited_s += interval_s
        self.refresh_step_time()
        self.wake()

    async def run(self, observer: StepObserver, feed: BlockFeed, tiers: Tiers) -> None:
        loop, engine, scheduler = asyncio.get_running_loop(), self._engine, self._scheduler
        while True:
            self._work.clear()
            step = scheduler.schedule()
            tiers.save_some()
            if not scheduler.in_flight:
                await self._work.wait()
                continue
            if step is scheduler.in_flight[0]:
                self.step_began_at = time.monotonic()
            self._waited_s, on_layers = 0.0, self._when_complete(observer.on_launch(step))
            try:
                finished = await loop.run_in_executor(self._thread, engine.execute, step, on_layers)
            except Exception as error:
                if engine.followers:  # the ranks are out of step for good
                    await asyncio.sleep(1.0)  # if one has ended, that is the thing to report
                    raise
                # Not its message, which may quote the prompt.
                logger.error("a step raised %r at\n%s", type(error), "".join(traceback.format_tb(error.__traceback__)))
                await loop.run_in_executor(self._thread, engine.abandon)
                done: Step = []
                ended_at, outputs = time.monotonic(), scheduler.fail()
            else:
                ended_at = time.monotonic()
                done, outputs = (finished[0], scheduler.complete(*finished)) if finished else ([], [])
            self._waited_s = None
            if done:
                self._fit.observe(work_of(done), ended_at - self.step_began_at, ended_at)
                self.step_began_at = ended_at
            feed.on_step(outputs, ended_at)
            observer.on_step(done, self._examine(outputs), ended_at)

    def _compile(self, sequence: Sequence) -> None:
        assert sequence.grammar is not None

        def on_compiled(compiling: asyncio.Future[Constraint]) -> None:
            sequence.constraint = sequence.constraint or (
                Constraint(None) if compiling.exception() else compiling.result()
            )
            self.wake()

        arguments = sequence.grammar, sequence.tokens[sequence.prompt_len :]
        asyncio.wrap_future(self._compiling.submit(self._compiler.compile, *arguments)).add_done_callback(on_compiled)

    def _examine(self, outputs: list[Output]) -> list[Output]:
        """After a failure, see whether the engine is at fault, so that no request can condemn a worker."""
        failed = any(output.finish_reason == "error" for output in outputs)
        if tested := self._self_test and [output for output in outputs if output.sequence is self._self_test]:
            outputs.remove(tested[0])
            self._self_test = None
            self._failed_self_tests = self._failed_self_tests + 1 if tested[0].finish_reason == "error" else 0
        if failed and self._self_test is None and not self.ailment:
            card = self._engine.card
            job = card.job([secrets.randbelow(card.vocab_size)], SamplingParams(max_tokens=1))
            self._self_test = Sequence("self-test", job)
            self._self_test.counted = 1  # it is in no statistics
            self._scheduler.submit(self._self_test)
        return outputs

    def _when_complete(self, on_layers: OnLayers | None) -> OnLayers | None:
        """The engine's thread tells of layers as it launches them. The loop is to hear when they are complete."""
        if on_layers is None:
            return None
        loop = asyncio.get_running_loop()

        def relay(wait: Callable[[], None], layers: int) -> None:
            wait()
            loop.call_soon_threadsafe(on_layers, layers)

        def on_launched(layers: int) -> None:
            self._watcher.submit(relay, self._engine.runner.checkpoint(), layers)

        return on_launched
