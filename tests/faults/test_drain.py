"""A real router and real workers, one of which is told to stop. Its KV moves, so next to nothing is recomputed."""

import signal
import sys
from itertools import islice

import pytest

from tests.support.checkpoints import byte_tokenizer, random_model, random_prompt
from tests.support.cluster import wait_for
from tests.support.faulty import POISON
from tests.support.fleet import Undisturbed, start_fleet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")

LENGTH = 8000  # at which the 144 tokens that a hybrid may recompute are under 2%
PARAMS = {"temperature": 1.0, "seed": 3, "max_tokens": 900, "logit_bias": {POISON: -100}}
FLAGS = "--num-kv-blocks", 1024, "--max-model-len", 9000, "--kv-transport", "tcp", "--drain-timeout", 60


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("llama", marks=pytest.mark.slow)])
def test_a_stream_goes_on_from_its_blocks_and_an_idle_conversation_follows(tmp_path, name):
    random_model(name, max_position_embeddings=9000).save_pretrained(model := str(tmp_path / "model"))
    byte_tokenizer().save_pretrained(model)
    prompt, idle = ([token % POISON for token in random_prompt(length)] for length in (LENGTH, 500))
    with start_fleet(model, tmp_path, ["decode0"], *FLAGS) as fleet:
        fleet.start("decode1")
        fleet.join("decode1")
        old, new = fleet.workers.values()
        fleet.signal("decode1", signal.SIGSTOP)  # so that both conversations begin on the other
        router = fleet.router("--ttft-target", 600)
        wait_for(lambda: router.workers() and router.http.get("/ready").is_success, 60)
        reply = router.tokens(idle, **PARAMS | {"max_tokens": 2})
        with router.stream(prompt, **PARAMS) as (_, stream):
            tokens = list(islice(stream, 150))
            fleet.order("decode0", "sluggish")
            fleet.signal("decode1", signal.SIGCONT)
            fleet.restore(router)
            fleet.signal("decode0", signal.SIGTERM)
            tokens += stream
        assert old.popen.wait(60) == 0
        metrics = new.metrics()
        assert metrics["disagg_prompt_tokens_total{cached}"] == LENGTH
        assert metrics["disagg_prompt_tokens_total{computed}"] == 0
        known, cached = map(int, new.wait_for_log(r"accepted (\d+) tokens, (\d+) of them cached").groups())
        assert LENGTH + 150 <= known < LENGTH + 900 and known - cached <= 0.02 * known
        usage = router.post(idle + reply, max_tokens=1).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 496
        router.assert_at_rest()
    assert tokens == Undisturbed(model, max_model_len=9000)(prompt, **PARAMS)
