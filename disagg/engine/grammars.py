"""Masking the tokens that a request's grammar forbids.

Most masks take well under a millisecond, but a client can write a grammar whose masks take minutes. So masks are
computed on other threads, and a step waits for them only briefly. A sequence whose masks are slow is *set aside*: it
samples nothing, and its owner starts it again with its masks computed between steps.
"""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from disagg.engine.launch import Extension, Launch, Span
from disagg.engine.runner import Runner
from disagg.engine.step import Fault
from disagg.text.constraint import NOTHING, Constraint

MOST_WAIT_S = 0.1  # for all of a step's masks
# A sequence is set aside once its masks have overrun the first of these by the second, in all.
_FREE_S, _MOST_DEBT_S = 0.002, 0.25
_SPANS_A_THREAD = 16
_SET_ASIDE = Fault("its masks are too slow for a shared step", is_final=False)

# A thread that is stuck in a mask cannot be stopped, so there must always be another. They are made only when needed.
_threads = ThreadPoolExecutor(1024, thread_name_prefix="masks")


class _Wanted(NamedTuple):
    span: Span
    row: int  # the first of its rows in the sampler's input
    constraint: Constraint
    output: list[int]


class GrammarMasks(Extension):
    """A mask needs the request's last token, so the host waits for that while the next forward pass is running."""

    def __init__(self, runner: Runner) -> None:
        self._mask_bytes = -(-runner.limits.vocab_size // 8)
        self._previous: Launch | None = None
        self._debts_s = WeakKeyDictionary[Constraint, float]()

    def before_sampling(self, launch: Launch) -> None:
        if not (wanted := self._wanted(launch)):
            return
        found, rows = self._compute(wanted), list[int]()
        allowed = np.zeros((sum(1 + len(each.span.drafts) for each in wanted), self._mask_bytes), np.uint8)
        for span, row, constraint, _ in wanted:
            if row not in found or constraint.error:
                span.fault = Fault(constraint.error, is_final=True) if row in found and constraint.error else _SET_ASIDE
            for depth, mask in enumerate(found.get(row) or [NOTHING] * (1 + len(span.drafts))):
                if mask:
                    allowed[len(rows)] = np.frombuffer(mask, np.uint8, self._mask_bytes)
                rows.append(row + depth)
        launch.masks = np.array(rows), allowed

    def after_sampling(self, launch: Launch) -> None:
        self._previous = launch

    def _wanted(self, launch: Launch) -> list[_Wanted]:
        wanted, row, latest = [], 0, None
        for span in launch.spans:
            if span.samples and (constraint := span.request.constraint):
                output = span.request.tokens[span.request.prompt_len :]
                if (unread := launch.batch.unread.get(launch.batch.sampled[row])) is not None:
                    latest = latest or self._latest_tokens()
                    output.append(latest[unread])
                wanted.append(_Wanted(span, row, constraint, output))
            row += 1 + len(span.drafts) if span.samples else 0
        return wanted

    def _latest_tokens(self) -> list[int]:
        assert self._previous and self._previous.drawn
        self._previous.wait_for_device()
        return self._previous.drawn.tokens.tolist()

    def _compute(self, wanted: list[_Wanted]) -> dict[int, list[bytes]]:
        """The masks that are ready in time, by their span's first row."""
        found: dict[int, list[bytes]] = {}
        by_grammar: dict[int, list[_Wanted]] = defaultdict(list)  # a slow mask holds up only others of its grammar
        is_late = threading.Event()

        def compute(batch: list[_Wanted]) -> None:
            for span, row, constraint, output in batch:
                if not is_late.is_set():
                    found[row] = constraint.masks(output, span.drafts)

        for each in [each for each in wanted if self._debts_s.get(each.constraint, 0.0) <= _MOST_DEBT_S]:
            if each.constraint.has_mask(each.output) and not each.span.drafts:
                compute([each])
            else:
                by_grammar[hash(each.span.request.job.grammar)].append(each)
        batches = [
            own[i : i + _SPANS_A_THREAD] for own in by_grammar.values() for i in range(0, len(own), _SPANS_A_THREAD)
        ]
        running = {_threads.submit(compute, batch): batch for batch in batches}
        done, _ = wait(running, MOST_WAIT_S)
        is_late.set()
        for future, batch in running.items():
            if future in done:
                future.result()
            for constraint in (each.constraint for each in batch):
                overrun_s = constraint.last_cpu_s - _FREE_S if future in done else float("inf")
                self._debts_s[constraint] = max(self._debts_s.get(constraint, 0.0) + overrun_s, 0.0)
        return dict(found)
