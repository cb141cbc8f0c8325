"""Closed-loop load on an OpenAI endpoint: each turn of a conversation follows the last reply, after its think time."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from disagg.bench.load.client import Endpoint, Run, connect, find_model, make_body, send
from disagg.bench.load.conversations import Agent, Conversations, Replay
from disagg.bench.load.outcomes import STILL_WAITING, Outcome
from disagg.bench.load.prompts import make_messages, make_turn_prompt
from disagg.config.errors import DisaggError

_OPENINGS_AT_ONCE = 4
_AFTER_FAILURE_S = 1.0  # so that a server which refuses everything is not flooded


@dataclass
class TurnsRun(Run):
    ideal_tokens: list[int] = field(default_factory=list)  # for each outcome


async def converse(
    endpoint: Endpoint, trace: Conversations, at_once: int, seconds: float, ttft_s: float, on_done: Callable[[], None]
) -> TurnsRun:
    """Send each conversation's last turn, so that it is cached, and then measure the turns that are due in `seconds`.

    A turn that has no token `ttft_s` after the end is given up.
    """
    replay, run, salt = Replay(trace, at_once), TurnsRun([]), secrets.token_hex(8)
    async with connect(endpoint) as http:
        (model, _), began, running = await find_model(http, endpoint), 0.0, dict[asyncio.Task[None], Outcome]()

        def clock() -> float:
            return time.perf_counter() - began

        def body(agent: Agent, max_tokens: int) -> bytes:
            if "chat" in endpoint.path:
                return make_body(endpoint, model, make_messages(agent, salt), max_tokens)
            return make_body(endpoint, model, make_turn_prompt(agent.path, salt, endpoint.token_ids), max_tokens)

        async def open_next() -> None:
            for (agent, _), outcome in openings:
                await send(http, endpoint, body(agent, 1), outcome, Run([]), clock)
                on_done()

        async def take_turn(agent: Agent, outcome: Outcome) -> None:
            await asyncio.sleep(outcome.due_s - clock())
            run.most_lag_s = max(run.most_lag_s, clock() - outcome.due_s)
            await send(http, endpoint, body(agent, agent.turn.output_tokens), outcome, run, clock)
            follow(agent, clock() + (_AFTER_FAILURE_S if outcome.error else 0))

        def follow(agent: Agent, now: float) -> None:
            for each in replay.after(agent, now):
                if each.due_s < seconds:
                    run.outcomes.append(outcome := Outcome(max(each.due_s, 0.0), each.turn.prompt_tokens))
                    run.ideal_tokens.append(replay.ideal.compute(each.path))
                    running[tasks.create_task(take_turn(each, outcome))] = outcome

        opened = [Outcome(0.0, 0) for _ in replay.openings]
        openings = zip(sorted(replay.openings, key=lambda opening: opening.ended_s), opened, strict=True)
        await asyncio.gather(*(open_next() for _ in range(_OPENINGS_AT_ONCE)))
        if all(outcome.error for outcome in opened):
            raise DisaggError(f"every request failed, the first with {opened[0].error}")
        began = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for agent, ended_s in replay.openings:
                follow(agent, ended_s)
            while clock() < seconds:
                await asyncio.sleep(min(seconds - clock(), 1))
                on_done()
            if running:
                await asyncio.wait(running, timeout=ttft_s)
            for task, outcome in running.items():
                if not (task.done() or outcome.first_s):
                    outcome.error = STILL_WAITING
                    task.cancel()
    return run
