"""Keeps the executor stepping, and knows whether it is healthy.

All decisions are made on the event loop, so none needs a lock. The executor's thread only launches steps and waits
for them, so a long step never delays an answer, and the network never delays a step.
"""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from disagg.engine.executor import Executor
from disagg.engine.forward import OnLayers
from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output
from disagg.engine.step import Step, work_of
from disagg.engine.timing import StepFit
from disagg.offload.tiers import Tiers
from disagg.worker.feed import BlockFeed
from disagg.worker.grammars import GrammarWork
from disagg.worker.self_test import SelfTest

logger = logging.getLogger(__name__)

_LEAST_STEP_TIMEOUT_S = 20.0
_WARM_UPS_A_TIMEOUT = 20


class StepObserver(Protocol):
    def on_launch(self, step: Step) -> OnLayers | None:
        """Return what to call as the step's layers complete, if anything."""

    def on_step(self, step: Step, outputs: list[Output], now: float) -> None:
        """A step has ended. It gets every output, and acts on those of the sequences that it owns."""


class Driver:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        thread: ThreadPoolExecutor,
        fit: StepFit,
        work: asyncio.Event,
        step_timeout_s: float | None,
    ) -> None:
        """Whoever gives the scheduler something new to run sets `work`."""
        self._executor, self._scheduler, self._thread, self._fit, self._work = executor, scheduler, thread, fit, work
        self._timeout_s = step_timeout_s or max(_LEAST_STEP_TIMEOUT_S, _WARM_UPS_A_TIMEOUT * executor.warm_up_s)
        self._watcher = ThreadPoolExecutor(1, thread_name_prefix="layers")
        self._self_test = SelfTest(scheduler, executor.card)
        self._waited_s: float | None = None  # for the step under way
        self.step_began_at = 0.0  # when the oldest step in flight began

    @property
    def health_error(self) -> str | None:
        if self._self_test.has_failed:
            return "the engine fails even on a prompt of its own"
        if (self._waited_s or 0) > self._timeout_s:
            return f"a step has not finished in {self._timeout_s:.0f} s"
        return None

    def refresh_step_time(self) -> None:
        self._fit.refresh(time.monotonic())

    def on_tick(self, interval_s: float) -> None:
        """Time is counted in ticks, so that a pause of the whole process is not held against the step."""
        if self._waited_s is not None:
            self._waited_s += interval_s
        self.refresh_step_time()
        self._work.set()

    async def run(self, observer: StepObserver, feed: BlockFeed, tiers: Tiers, grammars: GrammarWork) -> None:
        loop, executor, scheduler = asyncio.get_running_loop(), self._executor, self._scheduler
        while True:
            self._work.clear()
            step = scheduler.schedule()
            tiers.save_some()
            if not scheduler.in_flight:
                await self._work.wait()
                continue
            if step is (oldest := scheduler.in_flight[0].step):
                self.step_began_at = time.monotonic()
            self._waited_s, on_layers = 0.0, self._when_complete(observer.on_launch(step))
            try:
                result = await loop.run_in_executor(self._thread, executor.execute, step, on_layers)
            except Exception as error:
                if executor.followers:  # the ranks are out of step for good
                    await asyncio.sleep(1.0)  # if a rank has ended, its own error is the one to report
                    raise
                # The error's message is left out, since it may quote the prompt.
                logger.error("a step raised %r at\n%s", type(error), "".join(traceback.format_tb(error.__traceback__)))
                await loop.run_in_executor(self._thread, executor.abandon)
                result, ended_at, outputs = None, time.monotonic(), scheduler.fail()
            else:
                ended_at, outputs = time.monotonic(), scheduler.complete(result) if result else []
            self._waited_s = None
            if result:
                self._fit.observe(work_of(oldest, result.shared_keys), ended_at - self.step_began_at, ended_at)
                self.step_began_at = ended_at
            feed.on_step(outputs, ended_at)
            grammars.on_step(outputs)
            self._self_test.observe(outputs)
            observer.on_step(oldest if result else (), outputs, ended_at)

    def _when_complete(self, on_layers: OnLayers | None) -> OnLayers | None:
        """The executor's thread reports layers as it launches them. Have the loop told when they are complete."""
        if on_layers is None:
            return None
        loop = asyncio.get_running_loop()

        def relay(wait: Callable[[], None], layers: int) -> None:
            wait()
            loop.call_soon_threadsafe(on_layers, layers)

        def on_launched(layers: int) -> None:
            self._watcher.submit(relay, self._executor.runner.record_event(), layers)

        return on_launched
