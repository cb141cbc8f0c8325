"""A simulated cluster that keeps a number of conversations going."""

from collections import Counter
from functools import partial
from statistics import fmean
from typing import Any

from disagg.bench.load.conversations import Agent, Conversations, Replay
from disagg.bench.load.outcomes import GOOD_SHARE, STILL_WAITING, summarise_turns
from disagg.bench.sim.policies import RoutingPolicy
from disagg.bench.sim.simulation import Setting, Simulation

_LEAST_WARM_UP_S = 60.0
_CHECKS = 10  # of whether the run is lost already
_UNLUCKY = 40  # misses that one bad moment may cause


class ClosedLoop(Simulation):
    """The caches start with every conversation's last turn, as far as they hold them.

    By default the run then warms up for the longest think time, by which every conversation has come back once.
    """

    def __init__(
        self,
        setting: Setting,
        policy: RoutingPolicy,
        split: tuple[int, int],
        trace: Conversations,
        at_once: int,
        warm_up_s: float | None = None,
    ) -> None:
        turns = trace.turns
        longest = max(turn.prompt_tokens + turn.output_tokens for turn in turns)
        super().__init__(setting, policy, fmean(turn.prompt_tokens for turn in turns), longest)
        self.resize("prefill", split[0])
        self.resize("decode", split[1])
        self.warm_up_s = max(*(turn.think_s for turn in turns), _LEAST_WARM_UP_S) if warm_up_s is None else warm_up_s
        self._replay, self._ideal = Replay(trace, at_once), dict[int, int]()  # by the outcome's id
        decoders, loads = [w for w in self.workers.values() if w.info.role == "decode"], Counter[str]()
        for agent, ended_s in sorted(self._replay.openings, key=lambda opening: opening.ended_s):
            worker = min(decoders, key=lambda worker: loads[worker.info.id])
            worker.preload(agent.path)
            loads[worker.info.id] += agent.turn.prompt_tokens
            self._follow(agent, ended_s)
        for worker in decoders:
            self.on_cache_changed(worker)

    def measure(self, seconds: float, may_give_up: bool = False) -> dict[str, Any] | None:
        """Report on the turns that are due in so many seconds after the warm-up, or that wait through all of them.

        With `may_give_up`, return None as soon as far too many of them miss their targets.
        """
        start_s, end_s, targets = self.warm_up_s, self.warm_up_s + seconds, self._setting.targets
        for check in range(1, _CHECKS + 1):
            self._run_until(end_s * check / _CHECKS)
            if may_give_up and (self._misses_far_more(0.0, 3) or self._misses_far_more(start_s, 1.5)):
                return None
        measured = [
            each for each in self.outcomes if each.due_s < end_s and (each.due_s >= start_s or not each.first_s)
        ]
        waiting = sum(not outcome.first_s and outcome.due_s < end_s - targets.ttft_s for outcome in measured)
        finished = sum(start_s < outcome.last_s < end_s for outcome in self.outcomes)  # it is 0 for an unfinished turn
        # The load goes on until each of them has ended, or has surely missed.
        self._run_until(end_s + targets.ttft_s)
        while any(outcome.first_s and not outcome.last_s for outcome in measured):
            self._run_until(self.clock.now + targets.ttft_s)
        for outcome in measured:
            outcome.error = outcome.error or (None if outcome.last_s else STILL_WAITING)
        ideal = [self._ideal.get(id(outcome), 0) for outcome in measured]
        placed = max(self.reasons.total(), 1)
        shares = {"remote_share": self.remote_prefills / placed, "fetch_share": self.fetches / placed}
        counts = {"turns_per_s": finished / seconds, "waiting": waiting}
        return summarise_turns(measured, ideal, seconds, targets) | shares | counts

    def _misses_far_more(self, since_s: float, times: float) -> bool:
        """Whether the turns since then miss their targets so many times as often as they may."""
        targets = self._setting.targets
        due = [outcome for outcome in self.outcomes if since_s <= outcome.due_s < self.clock.now - targets.ttft_s]
        late = sum(not outcome.first_s or bool(outcome.last_s and not outcome.meets(targets)) for outcome in due)
        return late > _UNLUCKY + times * (1 - GOOD_SHARE) * len(due)

    def _run_until(self, time: float) -> None:
        clock = self.clock
        while clock.now < time:
            clock.advance()

    def _follow(self, agent: Agent, now: float | None = None) -> None:
        for each in self._replay.after(agent, self.clock.now if now is None else now):
            path = each.path
            outcome = self.send(max(each.due_s, 0.0), path, each.turn.output_tokens, partial(self._follow, each))
            self._ideal[id(outcome)] = self._replay.ideal.compute(path)
