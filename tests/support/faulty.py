"""`disagg`, with faults on demand: `python -m tests.support.faulty FILE ARGUMENTS...`.

While FILE holds "raise", "hang" or "slow", every step does that. A step with the token POISON in it always raises.
"sluggish" makes each a little late. "boast", "moan" and "babble" falsify the worker's load, and change nothing else.
With "alike", it publishes a fixed step time, as equal workers would if each had a device to itself.
With "flaky", its copies from peers are slow, and one in eight fails. A name from `PLANTS` in the variable PLANT puts a
bug into the code, which a test must then catch.
"""

import os
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

POISON = 301
PRIVATE_TEXT = "words that must reach no log"


def use_failed_copies():
    from disagg.decode.fetches import Fetches

    on_copied = Fetches._on_copied
    Fetches._on_copied = lambda self, fetch, succeeded: on_copied(self, fetch, True)


def let_lent_blocks_be_evicted():
    from disagg.prefill.loans import Loans

    offer = Loans._offer
    Loans._offer = lambda self, loan, hashes: (offer(self, loan, hashes), self._give_back(loan))


def leave_before_peers_have_fetched():
    from disagg.worker import worker

    worker._LINGER_S = 0


def ship_no_index_keys():
    from disagg.kvcache.shipment import Incoming

    def without_index(self, *arguments, copies=Incoming.copies):
        indices = {policy.group.storage for policy in self._policies if policy.group.layout.kind == "index"}
        return [copy for copy in copies(self, *arguments) if copy.storage not in indices]

    Incoming.copies = without_index


CACHE_PLANTS = use_failed_copies, let_lent_blocks_be_evicted, leave_before_peers_have_fetched  # which any model shows
PLANTS = {plant.__name__: plant for plant in (*CACHE_PLANTS, ship_no_index_keys)}

if __name__ == "__main__":
    from disagg.cli.main import main
    from disagg.engine.forward import Forward
    from disagg.engine.startup import build
    from disagg.protocol.step_time import StepTime
    from disagg.transfer import tcp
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

    def flaky_pull(self, channel, grant, *rows, pull=tcp._TcpLink._pull):
        if order() == "flaky" and grant != b"probe":
            time.sleep(random.random() / 2)
            if random.random() < 1 / 8:
                raise tcp.TransferError("a piece failed on purpose")
        return pull(self, channel, grant, *rows)

    tcp._TcpLink._pull = flaky_pull
    PLANTS.get(os.environ.get("PLANT"), lambda: None)()
    build.calibrate, worker.read_load = calibrate_first, false_load
    main()
