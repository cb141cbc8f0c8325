"""Conversations, and the order in which a closed loop replays their turns. Plain Python, with no I/O or clock."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from disagg.bench.load.segments import Path, UnboundedCache
from disagg.config.errors import DisaggError

_TOKEN_S = 0.03  # a rough time between tokens, which only decides where the first conversations begin
_REPLAY_STRIDE = 2**20  # no conversation has this many segments


@dataclass(frozen=True, slots=True)
class Turn:
    think_s: float  # from the end of the last reply
    output_tokens: int
    path: Path  # segments below 0 are shared between conversations
    subagents: tuple[tuple["Turn", ...], ...] = ()  # they start at the last reply's end, and this turn waits for them

    @property
    def prompt_tokens(self) -> int:
        return self.path[-1][1]


Conversation = tuple[Turn, ...]


@dataclass(frozen=True, slots=True)
class Conversations:
    conversations: list[Conversation]
    max_think_s: float
    too_long: int = 0  # turns that were left out as too long
    empty: int = 0  # and as having no prompt or no output

    @classmethod
    def select(cls, read: list[Conversation], max_len: int | None, max_think_s: float) -> "Conversations":
        turns = [turn for conversation in read for turn in all_turns(conversation)]
        real = [turn for turn in turns if turn.prompt_tokens and turn.output_tokens]
        kept = [own for conversation in read if (own := _select(conversation, max_len, max_think_s))]
        if not kept:
            cause = f"all are longer than {max_len} tokens: raise --max-model-len" if real else "all are empty"
            raise DisaggError(f"none of the {len(turns)} turns is left, as {cause}")
        num_kept = sum(len(all_turns(conversation)) for conversation in kept)
        return cls(kept, max_think_s, len(real) - num_kept, len(turns) - len(real))

    @property
    def turns(self) -> list[Turn]:
        return [turn for conversation in self.conversations for turn in all_turns(conversation)]


def all_turns(conversation: Conversation) -> list[Turn]:
    """A conversation's turns and those of its sub-agents."""
    return [each for turn in conversation for own in (*map(all_turns, turn.subagents), [turn]) for each in own]


def _select(conversation: Conversation, max_len: int | None, max_think_s: float) -> Conversation:
    kept, subagents = list[Turn](), list[Conversation]()
    for turn in conversation:
        subagents += filter(None, (_select(subagent, max_len, max_think_s) for subagent in turn.subagents))
        fits = max_len is None or turn.prompt_tokens + turn.output_tokens <= max_len
        if turn.prompt_tokens and turn.output_tokens and fits:
            kept.append(replace(turn, think_s=min(turn.think_s, max_think_s), subagents=tuple(subagents)))
            subagents = []
    return (*kept, *(turn for subagent in subagents for turn in subagent))


@dataclass(slots=True, eq=False)
class Agent:
    """A conversation or a sub-agent that is being replayed."""

    turns: Conversation
    replay: int  # every replay of a conversation has a number, and so tokens, of its own
    index: int = 0  # of the turn that is due or running
    parent: "Agent | None" = None
    num_awaited: int = 0  # its sub-agents that are still running
    due_s: float = 0.0

    @property
    def turn(self) -> Turn:
        return self.turns[self.index]

    @property
    def path(self) -> Path:
        own = (self.replay + 1) * _REPLAY_STRIDE
        return tuple([(segment if segment < 0 else own + segment, end) for segment, end in self.turn.path])


class Opening(NamedTuple):
    """A conversation as a run finds it. The agent's turn was sent before the run, and is only there to be cached."""

    agent: Agent
    ended_s: float  # when that turn's reply ended, counted from the start of the run


class Replay:
    """Keeps a number of conversations going. When one ends, the next of a shuffled deck takes its place.

    The first ones begin part-way, as they would be found at a random moment, so the load is steady from the start.
    """

    def __init__(self, trace: Conversations, at_once: int) -> None:
        self._conversations, self._replays = trace.conversations, count()
        self._deck, self.ideal = self._deal(), UnboundedCache()
        # Even strides through the time of all the turns give long conversations and long pauses their due weight.
        spans = [(own, i, _seconds(own, i)) for own in self._conversations for i in range(len(own))]
        stride_s, rng = sum(seconds for _, _, seconds in spans) / at_once, random.Random(0)
        self.openings, left_s = list[Opening](), stride_s / 2
        for conversation, index, seconds in spans:
            while left_s < seconds:
                agent = Agent(conversation, next(self._replays), index)
                self.openings.append(Opening(agent, conversation[index].output_tokens * _TOKEN_S - left_s))
                self.ideal.compute(agent.path)
                left_s += stride_s
            left_s -= seconds
        rng.shuffle(self.openings)

    def after(self, agent: Agent, now: float) -> list[Agent]:
        """The agent's reply has ended. Return the agents that have a turn to send next, each at its `due_s`."""
        if agent.index + 1 < len(agent.turns):
            agent.index += 1
            return self._prepare(agent, now)
        if (parent := agent.parent) is None:
            return self._prepare(Agent(next(self._deck), next(self._replays)), now)
        parent.num_awaited, parent.due_s = parent.num_awaited - 1, max(parent.due_s, now)
        return [] if parent.num_awaited else [parent]

    def _prepare(self, agent: Agent, now: float) -> list[Agent]:
        agent.due_s, agent.num_awaited = now + agent.turn.think_s, len(agent.turn.subagents)
        subagents = [Agent(turns, agent.replay, parent=agent) for turns in agent.turn.subagents]
        return [each for subagent in subagents for each in self._prepare(subagent, now)] or [agent]

    def _deal(self) -> Iterator[Conversation]:
        rng = random.Random(1)
        while True:
            yield from rng.sample(self._conversations, len(self._conversations))


def _seconds(conversation: Conversation, index: int) -> float:
    """Roughly the time from this turn until the next."""
    think_s = conversation[index + 1].think_s if index + 1 < len(conversation) else 0.0
    return conversation[index].output_tokens * _TOKEN_S + think_s
