"""Moving streams and idle conversations off workers that are stopping."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from disagg.protocol.messages import Adopt, Message, Prefetch
from disagg.protocol.sampling import Job
from disagg.router.cluster.views import InFlightLoad, WorkerView
from disagg.router.scheduling.placement import Placement

_LEAST_PATIENCE_S = 2.0  # for a copy, whose answer may be lost


@dataclass(slots=True)
class _Move:
    target: WorkerView
    switch_at: float


class Moves:
    """A stream's blocks are copied to its next worker while it still runs, so that it pauses only for the last few."""

    def __init__(self, send: Callable[[str, Message], None]) -> None:
        self._send = send
        self._moves: dict[str, _Move] = {}  # by the attempt that still runs

    def __contains__(self, attempt: str) -> bool:
        return attempt in self._moves

    def begin(self, attempt: str, job: Job, origin: WorkerView, placement: Placement, now: float) -> None:
        target, tokens = placement.decode, len(job.prompt) + len(job.output)
        self._moves[attempt] = _Move(target, now + _LEAST_PATIENCE_S + 2 * placement.estimate.prefix.load_s)
        # No scrape is ever taken to include it, so its room is kept and a whole batch does not move to one worker.
        target.on_started(_copy_name(attempt), InFlightLoad(1, tokens, tokens), now)
        self._send(target.id, Prefetch(_copy_name(attempt), job, origin.peer))

    def on_copied(self, name: str, now: float) -> bool:
        if move := self._moves.get(name.removesuffix(_copy_name(""))):
            move.switch_at = now
        return move is not None

    def is_due(self, attempt: str, now: float) -> bool:
        return self._moves[attempt].switch_at <= now

    def end(self, attempt: str) -> WorkerView | None:
        """Forget an attempt's move, and return where it was going."""
        if (move := self._moves.pop(attempt, None)) is None:
            return None
        move.target.on_ended(_copy_name(attempt))
        return move.target

    def offer_idle(self, stopping: WorkerView, workers: Collection[WorkerView]) -> None:
        """Have the other decode workers take a stopping worker's idle conversations."""
        for worker in workers:
            is_peer = worker.info.fetches and worker.handoff_key == stopping.handoff_key
            if is_peer and worker.role == "decode" and not worker.draining:
                self._send(worker.id, Adopt(stopping.peer))


def _copy_name(attempt: str) -> str:
    return f"{attempt}/move"
