"""SmolLM2-135M in float32 on the CPU, beside transformers' `generate`: `python -m benchmarks.cpu`."""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import print_header, print_row
from disagg import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS = 32, 128, 3
TEXT = (
    "Chapter {}. The harbour was quiet that morning, and the boats lay still while the fog came in from the sea. " * 2
)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    llm = LLM(MODEL, device="cpu", dtype="float32", enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    print(f"{torch.get_num_threads()} threads; {PROMPT_TOKENS} tokens in, {OUTPUT_TOKENS} out, prefill included")
    print_header("Batch", "Ours, tokens/s", "transformers, tokens/s", "Ratio")
    for batch in (1, 16):
        prompts = [tokenizer.encode(TEXT.format(index, index))[:PROMPT_TOKENS] for index in range(batch)]

        def ours(prompts: list[list[int]] = prompts) -> list[list[int]]:
            return [result.outputs[0].token_ids for result in llm.generate(prompts, params, use_tqdm=False)]

        def theirs(prompts: list[list[int]] = prompts) -> list[list[int]]:
            ids = torch.tensor(prompts)
            options = {"max_new_tokens": OUTPUT_TOKENS, "do_sample": False, "eos_token_id": None}
            return reference.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT_TOKENS:].tolist()

        if ours() != theirs():
            raise SystemExit("the tokens differ, so their times mean nothing")
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
        rates = [batch * OUTPUT_TOKENS / statistics.median(times) for times in zip(*rounds, strict=True)]
        print_row(batch, f"{rates[0]:.1f}", f"{rates[1]:.1f}", f"{rates[0] / rates[1]:.2f}")


if __name__ == "__main__":
    main()
