"""Bodies at and past each limit, for every route: a real router answers each, within a cap on its memory."""

import cProfile
import json
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from disagg.config.errors import InvalidRequest
from disagg.router.api import json_limits
from disagg.router.model import ServedModel
from disagg.text.chat import ChatTemplate
from disagg.text.tokenizer import Tokenizer
from tests.support.bodies import (
    PARSERS,
    SHAPES,
    MemoryWatch,
    allowed_growth,
    prepare,
)
from tests.support.workers import CARD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads a process's peak memory from /proc")


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def router(start_router):
    router = start_router()
    yield router
    assert "Traceback" not in router.process.log


def answer(router, shape, size):
    """The error's message, which is empty if the request was served."""
    body, memory = shape.body(size), MemoryWatch(router.process.popen.pid)
    response = router.http.post(shape.path, content=body)
    assert memory.growth() <= allowed_growth(len(body))
    assert response.status_code in (200, 400, 404, 413) and (response.is_success or len(response.content) < 10_000)
    return "" if response.is_success else response.json()["error"]["message"]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_limit_refuses_a_body_that_is_past_it_and_not_one_that_is_at_it(router, shape):
    assert shape.refusal not in answer(router, shape, shape.within)
    assert shape.refusal in answer(router, shape, shape.past)


@seeded(60)
@given(shape=st.sampled_from([shape for shape in SHAPES if shape.past < 2**20]), factor=st.floats(0, 4))
def test_a_body_of_any_size_is_answered_within_the_cap_on_memory(router, shape, factor):
    message = answer(router, shape, size := int(factor * shape.past))
    assert message if size >= shape.past else size > shape.within or shape.refusal not in message


@pytest.fixture(scope="module")
def model(checkpoints):
    tokenizer, card = Tokenizer(checkpoints("llama")), replace(CARD, vocab_size=320, max_model_len=2**20)
    return ServedModel("m", card, tokenizer, ChatTemplate(tokenizer), frozenset({("", 16)}), follows_grammars=True)


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape.path in PARSERS], ids=str)
def test_work_and_memory_grow_linearly_up_to_ten_times_the_usual_size(model, shape):
    """Work is counted in calls, which do not depend on the machine. `benchmarks.isolation` measures the time."""

    def cost(size):
        body, profile = shape.body(size), cProfile.Profile()
        tracemalloc.start()
        with profile:
            prepare(model, shape, body)
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        return sum(entry.callcount for entry in profile.getstats()), peak

    cost(1)  # for what is done only once
    (calls, peak), (more_calls, more_peak) = cost(shape.usual), cost(10 * shape.usual)
    assert more_calls <= 12 * calls and more_peak <= 12 * peak


_TEXT = st.text('",[{:\\ 0é', max_size=8)
_JSON = st.recursive(
    st.none() | st.integers(-99, 99) | _TEXT,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(_TEXT, inner, min_size=1),
)


@seeded(300)
@given(value=_JSON, slice_bytes=st.integers(1, 40))
def test_values_are_counted_exactly_wherever_the_text_is_sliced(value, slice_bytes):
    def members(value):
        inner = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
        return len(inner) + sum(map(members, inner))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
        assert json_limits._count(json.dumps(value).encode(), 10**9) == members(value)


def test_a_batch_with_more_token_ids_than_a_body_may_have_other_values_is_decoded_whole():
    fields = {"stop": ["a", "é"], "prompt": [*([*range(i, i + 3000)] for i in range(100)), "text"], "top_p": 0.5}
    assert json_limits.decode_object(json.dumps(fields).encode(), "prompt") == fields
    with pytest.raises(InvalidRequest, match="262144 JSON values"):
        json_limits.decode_object(json.dumps(fields).encode(), "stop")
