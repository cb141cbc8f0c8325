"""`disagg`, with faults on demand: `python -m tests.support.faulty FILE ARGUMENTS...`.

While FILE holds "raise", "hang" or "slow", every step does that. A step with the token POISON in it always raises.
"sluggish" makes each a little late. "boast", "moan" and "babble" falsify the worker's load, and change nothing else.
With "alike", it publishes a fixed step time, as equal workers would if each had a device to itself.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

POISON = 301
PRIVATE_TEXT = "words that must reach no log"

if __name__ == "__main__":
    from disagg.cli.main import main
    from disagg.engine.forward import Forward
    from disagg.engine.startup import build
    from disagg.protocol.step_time import StepTime
    from disagg.worker import worker

    orders, run, read_load = Path(sys.argv.pop(1)), Forward.run, worker.read_load

    def order():
        return orders.read_text() if orders.exists() else ""

    def false_load(*arguments):
        lies = {
            "alike": {"step_time": StepTime(2e-3, 1e-4, 1e-4, 1e-6, 0, 0)},
            "boast": {"step_time": StepTime(1e-6, 0, 0, 0, 0, 0)},
            "moan": {"running": 60, "backlog_s": 100},
            "babble": {"running": float("nan")},
        }
        return replace(read_load(*arguments), **lies.get(order(), {}))

    def faulty_run(self, batch, *listeners):
        prompts = [token for row, token in enumerate(batch.tokens) if row not in batch.sampled and not batch.model_pass]
        if POISON in prompts or order() == "raise":
            raise ValueError(PRIVATE_TEXT)
        while order() == "hang":
            time.sleep(0.05)
        if order() == "slow":
            orders.unlink()
            time.sleep(8)
        if order() == "sluggish":
            time.sleep(0.25)
        return run(self, batch, *listeners)

    def calibrate_first(*arguments, calibrate=build.calibrate):
        """Its made-up prompts may hold any token."""
        timings, Forward.run = calibrate(*arguments), faulty_run
        return timings

    build.calibrate, worker.read_load = calibrate_first, false_load
    main()
