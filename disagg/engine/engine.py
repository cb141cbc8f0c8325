"""A scheduler and an executor, stepped in turn on one thread. A worker has a driver in place of this."""

from collections.abc import Callable

from disagg.engine.executor import Executor
from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output


class Engine:
    def __init__(self, executor: Executor, make_scheduler: Callable[[], Scheduler]) -> None:
        self.executor, self.runner, self.card = executor, executor.runner, executor.card
        self.scheduler, self._make_scheduler = make_scheduler(), make_scheduler

    def step(self) -> list[Output]:
        result = self.executor.execute(self.scheduler.schedule())
        return self.scheduler.complete(result) if result else []

    def reset(self) -> None:
        """Forget every sequence and block, whatever state an interruption left them in."""
        self.executor.abandon()
        self.scheduler.cache.reset()
        self.scheduler = self._make_scheduler()
