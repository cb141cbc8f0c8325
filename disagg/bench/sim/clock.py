"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any

HOP_S = 0.0004  # for a control message, from one event loop to another


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def advance(self) -> None:
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)


class Link:
    """A connection or a bus, which carries one copy after another."""

    def __init__(self, bytes_a_second: float) -> None:
        self.bytes_a_second, self._free_at = bytes_a_second, 0.0

    def carry(self, size: float, now: float) -> float:
        """Queue a copy, and return when it will have ended."""
        self._free_at = max(self._free_at, now) + size / self.bytes_a_second
        return self._free_at
