"""`disagg`, with faults on demand: `python -m tests.support.faulty FILE ARGUMENTS...`.

While FILE holds "raise", "hang" or "slow", every step does that. A step with the token POISON in it always raises.
"""

import sys
import time
from pathlib import Path

POISON = 301
PRIVATE_TEXT = "words that must reach no log"

if __name__ == "__main__":
    from disagg.cli.main import main
    from disagg.engine.forward import Forward

    orders, run = Path(sys.argv.pop(1)), Forward.run

    def faulty_run(self, batch, on_layers=None):
        def order():
            return orders.read_text() if orders.exists() else ""

        if POISON in batch.tokens[:-1] or order() == "raise":
            raise ValueError(PRIVATE_TEXT)
        while order() == "hang":
            time.sleep(0.05)
        if order() == "slow":
            orders.unlink()
            time.sleep(8)
        return run(self, batch, on_layers)

    Forward.run = faulty_run
    main()
