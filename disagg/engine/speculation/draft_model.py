"""`draft_model`: a small model with the same vocabulary."""

from disagg.config.errors import DisaggError
from disagg.engine.forward import Batch, Stage
from disagg.engine.sequence import Chunk, Sequence, Step
from disagg.engine.speculation.proposer import Proposer, Ranks, Target, draft_in_turn
from disagg.models.families import FAMILIES

_MOST_LAG = 16  # tokens


class DraftModel(Proposer):
    """While streams are not drafted for, it falls behind them and catches up in one pass, which costs far less."""

    def __init__(self, target: Target) -> None:
        config, build = target.open_drafter()
        if config.context_limit < target.limits.max_len:
            raise DisaggError(
                f"the drafter {config.files.source} has {config.context_limit} positions, fewer than the "
                f"{target.limits.max_len} of a request: pass --max-model-len {config.context_limit}"
            )
        self.stages = [
            Stage(FAMILIES[config.family](config.values, build), build.kernels, target.limits, longest_run=2)
        ]
        self.digest = target.finish_drafter(config, build)
        self._budget, self._written = target.limits.max_tokens, [0] * target.limits.max_seqs  # by seat

    def propose(self, chunks: list[Chunk], ranks: Ranks) -> None:
        for chunk in chunks:
            self._forget_rejected(chunk)
        # After drafts that were all accepted, two tokens are new.
        self._catch_up([(chunk.sequence, chunk.start - 1) for chunk in chunks], ranks)
        batch = Batch(stage=1)
        for chunk in chunks:
            self._add(batch, chunk.sequence, chunk.start + 1)
            batch.sampled.append(len(batch.tokens) - 1)
            self._written[chunk.sequence.seat] = chunk.start + chunk.room
        draft_in_turn(chunks, batch, ranks)

    def follow(self, step: Step, batch: Batch, ranks: Ranks) -> None:
        others = [chunk for chunk in step if not chunk.room]
        for chunk in others:
            self._forget_rejected(chunk)
        all_due = any(chunk.start - self._written[chunk.sequence.seat] >= _MOST_LAG for chunk in others)
        due = [chunk for chunk in others if all_due or not chunk.is_stream]
        self._catch_up([(c.sequence, min(c.start + c.count, len(c.sequence.tokens))) for c in due], ranks)
        for chunk in step:
            chunk.lags_from = self._written[chunk.sequence.seat]

    def _forget_rejected(self, chunk: Chunk) -> None:
        seat = chunk.sequence.seat
        self._written[seat] = chunk.start if chunk.fresh else min(self._written[seat], chunk.start)

    def _catch_up(self, ends: list[tuple[Sequence, int]], ranks: Ranks) -> None:
        batch = Batch(stage=1)
        for sequence, end in ends:
            while (start := self._written[sequence.seat]) < end:
                self._add(batch, sequence, min(end, start + self._budget - len(batch.tokens)))
                if len(batch.tokens) == self._budget:
                    ranks.run(batch)
                    batch = Batch(stage=1)
        if batch.tokens:
            ranks.run(batch)

    def _add(self, batch: Batch, sequence: Sequence, end: int) -> None:
        start, self._written[sequence.seat] = self._written[sequence.seat], end
        batch.spans.append((sequence.seat, start, end - start))
        batch.tokens += sequence.tokens[start:end]
