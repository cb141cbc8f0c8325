"""Records what drafters propose.

As a program it is `disagg`, which appends that to the file that it is given first. Its other ranks are late ones.
"""

import json
import sys
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

from disagg.engine.runner import Runner


@contextmanager
def recording(keep):
    """`keep` gets a sequence's tokens, its drafts, and the logits of each."""
    draft, draw, logits_of = Runner._draft, Runner.draw, defaultdict(list)

    def recorded_draw(self, logits, rows):
        for (chunk, _), row in zip(rows, logits.tolist(), strict=True):
            logits_of[chunk.sequence].append(row)
        draw(self, logits, rows)

    def recorded_draft(self, proposer, chunks):
        draft(self, proposer, chunks)
        for chunk in chunks:
            if chunk.drafts and chunk.sequence.id != "rehearsal":
                keep((list(chunk.sequence.tokens), list(chunk.drafts), logits_of[chunk.sequence]))
        logits_of.clear()

    with patch.object(Runner, "_draft", recorded_draft), patch.object(Runner, "draw", recorded_draw):
        yield


if __name__ == "__main__":
    from disagg.cli.main import main
    from disagg.worker import worker

    def with_late_ranks(*arguments, start=worker.start_engine, **options):
        return start(*arguments, **options | {"follower_module": "tests.support.late_rank"})

    worker.start_engine = with_late_ranks
    with open(sys.argv.pop(1), "a") as file, recording(lambda entry: print(json.dumps(entry), file=file, flush=True)):
        main()
