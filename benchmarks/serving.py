"""256 streams over HTTP beside the offline engine, and the time to /ready: `python -m benchmarks.serving`."""

import asyncio
import json
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import aiohttp
import uvloop

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import SHAPES, save_shape
from tests.support.cluster import serve

STREAMS = 256
LOADS = [(1024, 256), (128, 256)]  # prompt and output tokens


def prompts(length: int) -> list[list[int]]:
    rng = random.Random(length)
    return [rng.choices(range(SHAPES["llama-8b"]["vocab_size"]), k=length) for _ in range(STREAMS)]


def offline(folder: str) -> list[float]:
    from disagg import LLM, SamplingParams

    llm, rates = LLM(folder, load_format="dummy"), []
    for length, output in LOADS:
        batch, params = prompts(length), SamplingParams(temperature=0, max_tokens=output, ignore_eos=True)
        began = time.perf_counter()
        results = llm.generate(batch, params, use_tqdm=False)
        rates.append(STREAMS * output / (time.perf_counter() - began))
        assert all(len(result.outputs[0].token_ids) == output for result in results)
    return rates


async def over_http(url: str, length: int, output: int) -> float:
    fields = {"temperature": 0, "max_tokens": output, "ignore_eos": True, "stream": True}
    bodies = [json.dumps({"prompt": prompt, **fields}) for prompt in prompts(length)]

    async def stream(session: aiohttp.ClientSession, body: str) -> bytes:
        async with session.post(f"{url}/v1/completions", data=body, raise_for_status=True) as response:
            return await response.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        replies = await asyncio.gather(*(stream(session, body) for body in bodies))
        elapsed = time.perf_counter() - began
    assert all(reply.count(b'"text":') == output and reply.endswith(b"[DONE]\n\n") for reply in replies)
    return STREAMS * output / elapsed


def main() -> None:
    folder = save_shape("llama-8b", with_tokenizer=True)
    with tempfile.TemporaryDirectory() as kernels:
        for cache in ("cold", "warm"):
            began = time.perf_counter()
            flags = "--prefill", 0, "--load-format", "dummy"
            with serve(folder, *flags, dtype="bfloat16", env={"TRITON_CACHE_DIR": kernels}) as cluster:
                print(f"Ready after {time.perf_counter() - began:.1f} s, the kernel cache being {cache}")
                if cache == "warm":
                    served = [uvloop.run(over_http(cluster.url, *load)) for load in LOADS]
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        baselines = apart.submit(offline, folder).result()
    print_header(f"{STREAMS} streams", "HTTP, tokens/s", "Offline, tokens/s", "Ratio")
    for (length, output), ours, theirs in zip(LOADS, served, baselines, strict=True):
        print_row(f"{length} in, {output} out", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.3f}")


if __name__ == "__main__":
    main()
