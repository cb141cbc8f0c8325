"""Qwen3.6-27B's shape in AWQ, with kvarn4 and MTP, through the hand-off: `python -m benchmarks.hybrid`.

Made-up weights give wrong drafts, so the speed is that of a worker which has mostly turned them off.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import SHAPES, save_shape
from tests.support.cluster import Endpoint, serve

SHAPE, STREAMS, SHORT, LONG, OUTPUT = "qwen3.6-27b", 8, 1024, 32768, 256
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["in_proj_a", "in_proj_b", "mtp"]}


def reply(cluster: Endpoint, length: int, seed: int) -> tuple[float, float]:
    """The seconds to its first token, and its tokens a second after that."""
    prompt, began = random.Random(seed).choices(range(SHAPES[SHAPE]["vocab_size"]), k=length), time.perf_counter()
    with cluster.stream(prompt, max_tokens=OUTPUT) as (response, tokens):
        times = [time.perf_counter() for _ in tokens]
    assert len(times) == OUTPUT and "x-disagg-prefill" in response.headers
    return times[0] - began, (OUTPUT - 1) / (times[-1] - times[0])


def main() -> None:
    flags = "--load-format", "dummy", "--kv-cache-dtype", "kvarn4", "--max-model-len", -1, "--remote-prefill", "always"
    drafting = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}'
    with serve(save_shape(SHAPE, True, AWQ), *flags, *drafting, dtype="bfloat16") as cluster:
        print(cluster.process.log)  # which has each worker's capacity
        print_header("Load", "First token, s", "Tokens/s of each")
        for name, lengths, seed in [
            ("One stream", [SHORT], 0),
            (f"{STREAMS} streams", [SHORT] * STREAMS, 100),
            ("A long prompt", [LONG], 200),
            ("The same again", [LONG], 200),
            (f"{STREAMS} streams and a long prompt", [*[SHORT] * STREAMS, LONG], 300),
        ]:
            with ThreadPoolExecutor(len(lengths)) as threads:
                replies = [threads.submit(reply, cluster, length, seed + i) for i, length in enumerate(lengths)]
            first_s, rates = zip(*(each.result() for each in replies), strict=True)
            print_row(name, f"{max(first_s):.2f}", f"{statistics.median(rates):.1f}")
        cluster.assert_at_rest()
        assert cluster.metrics("decode")["disagg_prompt_tokens_total{computed}"] == 0
        assert cluster.metrics("prefill")["disagg_prompt_tokens_total{cached}"] > 0


if __name__ == "__main__":
    main()
