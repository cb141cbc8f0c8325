"""Conversations that go to another worker at every turn, while those workers are killed, frozen and drained.

It stands in for the router, which would seldom choose to fetch from workers this small.
"""

import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from disagg.protocol.messages import Adopt, Subscribe, encode
from tests.support.checkpoints import random_prompt
from tests.support.faulty import POISON
from tests.support.fleet import Undisturbed
from tests.support.workers_live import NotServed, Worker, ids

# A pool holds two conversations, a host tier five, and a disk about fifteen.
FLAGS = "--port", 0, "--device", "cpu", "--kv-transport", "tcp", "--num-kv-blocks", 40, "--max-model-len", 400
FLAGS += "--max-num-batched-tokens", 128, "--max-num-seqs", 4, "--kv-host-cache-bytes", 90 * 8192, "--drain-timeout", 20
PARAMS = {"temperature": 1.0, "seed": 1, "max_tokens": 10, "logit_bias": {POISON: -100}}
TURNS = 5


class Roaming:
    def __init__(self, stack: ExitStack, model, folder, plant=""):
        self._stack, self._model, self._folder, self._plant = stack, model, folder, plant
        self.seen, self.replies, self._expected = Counter(), [], Undisturbed(model)
        (folder / "orders").write_text("flaky")
        self.workers = [worker.wait_until_ready() for worker in [self._start() for _ in range(3)]]
        self._everyone = list(self.workers)

    def _start(self):
        disk = "--kv-disk-cache", self._folder / "kv", "--kv-disk-cache-bytes", 300 * 8192
        command = sys.executable, "-m", "tests.support.faulty", self._folder / "orders"
        options = {"env": {"OMP_NUM_THREADS": "1", "PLANT": self._plant}, "cwd": Path(__file__).parents[2]}
        return self._stack.enter_context(Worker("decode", self._model, *FLAGS, *disk, command=command, **options))

    def _replace(self, index):
        self.workers[index].popen.wait(60)
        self.workers[index] = self._start().wait_until_ready()
        self._everyone.append(self.workers[index])

    def _turn(self, rng, prompt, last, choices=None):
        while True:
            worker = rng.choice(choices or [worker for worker in self.workers if worker is not last])
            try:
                tokens = worker.generate(prompt, None, "salt", source=last and last.peer, **PARAMS)
            except NotServed:
                time.sleep(0.02)
                continue
            self.replies.append((prompt, ids(tokens)))
            self.seen.update(tokens[0].origin.cached_by_tier.keys())
            return worker, tokens

    def converse(self, seed):
        rng, prompt, last = random.Random(seed), random_prompt(130, seed), None
        for turn in range(TURNS):
            last, tokens = self._turn(rng, prompt, last)
            prompt = prompt + ids(tokens) + random_prompt(rng.randint(1, 30), turn)

    def strike(self, index, fault):
        worker = self.workers[index]
        if fault == "freeze":
            worker.popen.send_signal(signal.SIGSTOP)
            time.sleep(3)
            worker.popen.send_signal(signal.SIGCONT)
            return
        self._drain(index) if fault == "drain" else worker.popen.kill()
        self._replace(index)

    def _drain(self, index):
        """Stop a worker, and have the others take its conversations, as a router that is a little late would."""
        worker = self.workers[index]
        with ExitStack() as stack:
            (router := stack.enter_context(worker.dial())).send(encode(Subscribe(1)))
            assert router.poll(30_000)
            worker.popen.terminate()
            time.sleep(0.7)
            for other in [other for other in self.workers if other is not worker]:
                stack.enter_context(other.dial()).send(encode(Adopt(worker.peer)))
            worker.popen.wait(60)

    def run(self, conversations, faults):
        with ThreadPoolExecutor(10) as clients:
            for wave, fault in enumerate(faults):
                seeds = range(wave * conversations // len(faults), (wave + 1) * conversations // len(faults))
                running = [clients.submit(self.converse, seed) for seed in seeds]
                time.sleep(1.5)
                self.strike(wave % 3, fault)
                for each in running:
                    each.result()
        expected = self._expected.many([(prompt, PARAMS) for prompt, _ in self.replies])
        assert [reply for _, reply in self.replies] == expected, "a reply is wrong"
        assert not any("Traceback" in worker.log for worker in self._everyone)

    def check_that_a_conversation_follows_a_drain(self):
        (self._folder / "orders").write_text("")
        rng, prompt = random.Random(0), random_prompt(200, -1)
        self._turn(rng, prompt, None, self.workers[:1])
        self._drain(0)
        hits = [self._turn(rng, prompt, None, [other])[1][0].origin.cached_tokens for other in self.workers[1:]]
        assert max(hits) == 192, "a conversation was lost"
