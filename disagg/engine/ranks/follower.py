"""A tensor-parallel rank other than the first: `python -m disagg.engine.ranks.follower FD...`."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings
from disagg.engine.forward import Batch
from disagg.engine.ranks.followers import Answer, Call, Pipe, Setup
from disagg.engine.runner import Runner
from disagg.engine.startup.build import start_rank
from disagg.engine.startup.meters import share_cores
from disagg.engine.startup.sizing import HostUse

Handler = Callable[[bytes], Future[bytes]]


def main(make_handler: Callable[[Runner], Handler] | None = None, staging_bytes: int = 0) -> NoReturn:
    """The ranks fork from one process, which has no threads and no GPU context yet, so torch is imported once."""
    ends = [socket.socket(fileno=int(fd)) for fd in sys.argv[1:]]
    for stop in (signal.SIGINT, signal.SIGTERM):  # the first rank decides when they end
        signal.signal(stop, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    rank = next((rank for rank in range(2, len(ends) + 1) if os.fork() == 0), 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    own = ends.pop(rank - 1)
    own.set_inheritable(False)
    for other in ends:
        other.close()
    pipe = Pipe(own, Setup | Batch | Call)
    try:
        _follow(rank, pipe, make_handler, staging_bytes)
    except DisaggError as error:
        pipe.send(Answer(None, error=str(error)))
    except BaseException:
        # A collective also fails when another rank has died. This process then exits during the wait, silently.
        threading.Event().wait(1.0)
        traceback.print_exc()
    pipe.close()
    os._exit(1)


def _follow(rank: int, pipe: Pipe, make_handler: Callable[[Runner], Handler] | None, staging_bytes: int) -> None:
    messages: SimpleQueue[object] = SimpleQueue()
    handler: Future[Handler] = Future()

    def read() -> None:
        # Calls are taken here, so that none waits for a step.
        for message in pipe:
            if isinstance(message, Call):
                handler.result()(message.payload).add_done_callback(partial(_answer, pipe, message.id))
            else:
                messages.put(message)
        os._exit(0)

    threading.Thread(target=read, name="rank-reader", daemon=True).start()
    setup = messages.get()
    assert isinstance(setup, Setup)
    settings = EngineSettings.model_validate_json(setup.settings)
    share_cores(max(setup.sharers, settings.tensor_parallel_size))
    loaded = start_rank(setup.model, settings, setup.sharers, HostUse(staging_bytes), rank, setup.rendezvous)
    runner = loaded.executor.runner
    if make_handler is not None:
        handler.set_result(make_handler(runner))
    while isinstance(batch := messages.get(), Batch):
        runner.forwards[batch.model_pass].run(batch)


def _answer(pipe: Pipe, call: int, result: Future[bytes]) -> None:
    error = result.exception()
    pipe.send(Answer(call, result.result()) if error is None else Answer(call, error=str(error)))


if __name__ == "__main__":
    main()
