from collections import Counter

import pytest

from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Missing, Origin, Refused, Start, Token, Tokens
from disagg.protocol.sampling import Sample, SamplingParams
from disagg.router import dispatch
from disagg.router.dispatch import Dispatcher, Request
from tests.support.workers import CARD, worker_view


class Bench:
    def __init__(self, *workers, remote_prefill="auto"):
        self.starts, self.received = [], []
        self.dispatcher = Dispatcher(remote_prefill, 60.0, self._send, self)
        for worker in workers:
            self.dispatcher.add_worker(worker)

    def _send(self, worker, message):
        if isinstance(message, Start):
            self.starts.append((worker, message.prefill and message.prefill.id, message))

    def placed(self, *_):
        pass

    resumed = placed

    def submit(self, *names, length=5):
        for name in names:
            self.dispatcher.submit(Request(name, CARD.job([1] * length, SamplingParams()), self.received.append, 0.0))

    def hear(self, *messages):
        for message in messages:
            self.dispatcher.on_message(message, 0.0)

    def scrape(self, name, **load):
        worker = self.dispatcher.workers[name]
        self.dispatcher.on_scrape(worker, Load(**load), list(worker.unseen))

    @property
    def attempts(self):
        return [start.attempt for _, _, start in self.starts]


def test_scraped_load_decides_and_a_burst_does_not_herd():
    decoders = [worker_view("busy", "decode", requests=6), worker_view("a", "decode"), worker_view("b", "decode")]
    bench = Bench(*decoders, worker_view("p", "prefill", backlog_tokens=30), worker_view("q", "prefill"))
    bench.submit(*map(str, range(18)))
    assert Counter(decode for decode, _, _ in bench.starts) == {"busy": 2, "a": 8, "b": 8}
    assert Counter(prefill for _, prefill, _ in bench.starts) == {"p": 6, "q": 12}


@pytest.mark.parametrize(
    ("mode", "streams", "backlog", "weights", "expected"),
    [
        ("auto", 0, 0, "w", "p"),
        ("auto", 0, 150, "w", None),
        ("auto", 3, 150, "w", "p"),
        ("always", 0, 150, "w", "p"),
        ("always", 0, 0, "other", None),
        ("never", 3, 0, "w", None),
    ],
)
def test_where_a_prompt_is_computed(mode, streams, backlog, weights, expected):
    workers = worker_view("d", "decode", requests=streams), worker_view("p", "prefill", weights, backlog_tokens=backlog)
    bench = Bench(*workers, remote_prefill=mode)
    bench.submit("r")
    assert bench.starts[0][1] == expected


def test_waiting_happens_in_the_router():
    bench = Bench(worker_view("d", "decode"))
    bench.submit(*"abcdefgh", length=40)
    assert len(bench.starts) == 5
    bench.scrape("d", requests=5, backlog_tokens=0)
    assert bench.attempts == [f"{name}/1" for name in "abcdefgh"]


def test_nothing_passes_a_request_that_was_refused():
    bench = Bench(worker_view("d", "decode"))
    bench.submit("long")
    bench.hear(Refused("long/1"))
    bench.submit("short")
    bench.scrape("d")
    bench.hear(Refused("long/2"))
    bench.scrape("d")
    assert bench.attempts == ["long/1", "long/2", "long/3"]
    bench.hear(Accepted("long/3"))
    assert bench.attempts[-1] == "short/1"


def test_a_stream_resumes_only_on_the_same_weights_and_gives_up_in_the_end():
    bench = Bench(worker_view("first", "decode"), worker_view("upgraded", "decode", "other"))
    bench.submit("r")
    bench.hear(Tokens([Token("r/1", 0, Sample(7), None, Origin(None, 0))]))
    bench.dispatcher.remove_worker("first", 0.0)
    bench.submit("new")
    assert bench.attempts == ["r/1", "new/1"]
    bench.dispatcher.add_worker(worker_view("second", "decode"))
    assert (bench.starts[-1][0], bench.starts[-1][2].job.output) == ("second", [7])
    bench.dispatcher.remove_worker("second", 0.0)
    bench.dispatcher.on_tick(61.0)
    assert bench.received[-1].status == 503


def test_a_request_that_never_gives_a_token_is_not_tried_for_ever():
    bench = Bench(worker_view("d", "decode"))
    bench.submit("r")
    bench.hear(*(Missing([f"r/{attempt}"]) for attempt in range(1, 9)))
    assert len(bench.starts) == dispatch.MAX_FRUITLESS_ATTEMPTS + 1
    assert [failure.status for failure in bench.received] == [500]
