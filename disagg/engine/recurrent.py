"""Laying out a step for a model's recurrent layers."""

import numpy as np

from disagg.kernels.interface import Ints, Spans
from disagg.kernels.recurrence import StatePlan, StatePlanner


class RecurrentInputs:
    """Drafts leave a state unchanged. The next step, which a request with drafts is always in, adds those accepted."""

    def __init__(self, planner: StatePlanner, tables: Ints) -> None:
        self._planner, self._tables = planner, tables  # for each request, the state to read and the one to write
        self._drafted: dict[int, tuple[int, int]] = {}  # by request index: the row and position of its first draft

    def plan(
        self,
        spans: Spans,
        num_short: int,
        num_drafts: dict[int, int],
        new_requests: list[int],
        graph_tokens: int | None,
    ) -> StatePlan:
        drafted = {index: first for index, first in self._drafted.items() if index not in new_requests}
        (reads, writes), kept = self._tables[spans.request_indices].T, spans.counts.copy()
        self._drafted, accepted = {}, []
        for span, index in enumerate(spans.request_indices.tolist() if drafted or num_drafts else ()):
            start = int(spans.starts[span])
            row, position = drafted.get(index, (0, start))
            if count := start - position:
                accepted.append((row, count, count, reads[span], reads[span]))
            if index in num_drafts:
                kept[span] -= num_drafts[index]
                self._drafted[index] = int(spans.offsets[span]) + 1, start + 1
        own = np.column_stack([spans.offsets, spans.counts, kept, np.where(spans.starts > 0, reads, -1), writes])
        return self._planner.plan(own, num_short, np.array(accepted, np.int32).reshape(-1, 5), graph_tokens)
