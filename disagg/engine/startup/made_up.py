"""Made-up steps, for warming up and for timing."""

from collections import Counter

from msgspec.structs import replace

from disagg.engine.runner import Runner
from disagg.engine.step import Chunk, NewRequest
from disagg.kvcache.sequence import TableUpdate
from disagg.protocol.sampling import Job, SamplingParams

PLAIN = SamplingParams(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, seed=0)


class MadeUpStep:
    """Each of its sequences has blocks of its own for as long as the storages have enough."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.chunks = runner, list[Chunk]()
        self.blocks_taken: Counter[int] = Counter()  # by storage

    def add(self, job: Job, start: int, count: int, room: int = 0) -> None:
        """Add a chunk that samples, of a new sequence whose blocks have `room` for so many tokens after it."""
        updates, length = [], start + count + room
        for group in self._runner.layout.groups:
            first, size = self.blocks_taken[group.storage], self._runner.storages[group.storage].num_blocks
            self.blocks_taken[group.storage] = end = first + group.layout.table_length(length)
            updates.append(TableUpdate(group.id, 0, tuple(block % size for block in range(first, end))))
        news = NewRequest(job, length + 2), (*job.prompt, *job.output), tuple(updates)
        self.chunks.append(Chunk("made-up", len(self.chunks), start, count, True, *news))


def again(chunk: Chunk, **changes: int) -> Chunk:
    """The same chunk, for a runner that has seen its sequence."""
    return replace(chunk, new_request=None, new_tokens=(), new_blocks=(), **changes)
