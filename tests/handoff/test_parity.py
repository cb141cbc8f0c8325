"""Through real processes and the hand-off, replies are transformers'. `make parity` runs this for any model."""

import pytest
from transformers import AutoConfig, AutoTokenizer

from tests.support.checkpoints import FAMILIES, SMOL, assert_greedy_matches, byte_tokenizer, random_prompt
from tests.support.cluster import SMALL, serve

TEXTS = [
    "The",
    "The capital of France is",
    "def fibonacci(n):\n",
    "A block of the cache holds sixteen tokens, and a long prompt spans many such blocks. " * 6 + "In short,",
]


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        named = metafunc.config.getoption("checkpoint")
        metafunc.parametrize(
            "model", [named] if named else [SMOL, pytest.param("openai-community/gpt2", marks=pytest.mark.slow)]
        )


def token_bytes(source):
    """From the config alone. For MLA it is the latent and the rotary key, with no factor for heads."""
    config = AutoConfig.from_pretrained(source).get_text_config()
    layers = config.num_hidden_layers - recurrent_layers(config)
    indexers = layers - (getattr(config, "indexer_types", None) or []).count("shared")
    index = 4 * indexers * (getattr(config, "index_head_dim", 0) or getattr(config, "indexer_head_dim", 0))
    if hasattr(config, "kv_lora_rank"):
        return index + 4 * layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return index + 4 * layers * 2 * getattr(config, "num_key_value_heads", config.num_attention_heads) * width


def recurrent_layers(config):
    return (getattr(config, "layer_types", None) or []).count("linear_attention")


def state_bytes(source):
    config = AutoConfig.from_pretrained(source).get_text_config()
    if not (layers := recurrent_layers(config)):
        return 0
    if config.model_type == "kimi_linear":
        heads, key, values = config.linear_num_heads, config.linear_head_dim, config.linear_head_dim
    else:
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        values = config.linear_num_value_heads // heads * config.linear_value_head_dim
    row = -(-(key * values + (config.linear_conv_kernel_dim - 1) * (2 * key + values)) // 4) * 4
    if ngram_layers := len(getattr(config, "ple_layer_ids", ())):  # each is one more layer, and all rows must hold it
        length = (config.ple_conv_kernel_size - 1) * config.ngram_size + 31
        row *= -(-length * (1 + config.hc_count * config.hidden_size // heads) // row)
    return 4 * (layers + ngram_layers) * heads * row


def window_start(length, window):
    """A hit can end where the prompt's last block begins, so the window that is shipped is the one from there."""
    return max((length - 1) // 16 * 16 + 1 - window, 0)


def gemma4_shipped_bytes(config, length):
    """Layers with less KV than the others travel in pairs, even if the last pair has only one."""
    kinds = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    layers = {kind: config.per_layer_config[kinds.index(kind)] for kind in kinds}
    widths = {kind: own.num_key_value_heads * own.head_dim for kind, own in layers.items()}
    widest, total = max(widths.values()), 0
    for kind, width in widths.items():
        start = window_start(length, config.sliding_window) if "sliding" in kind else 0
        total += -(-kinds.count(kind) * width // widest) * (-(-length // 16) - start // 16)
    return total * 16 * 4 * 2 * widest


def shipped_bytes(source, length):
    """Whole blocks, from each layer's window on, and any recurrent state."""
    config = AutoConfig.from_pretrained(source).get_text_config()
    if config.model_type == "gemma4_text":
        return gemma4_shipped_bytes(config, length)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    starts = [window_start(length, window) if "sliding" in kind else 0 for kind in kinds if kind != "linear_attention"]
    blocks = sum(-(-length // 16) - start // 16 for start in starts)
    return blocks * 16 * token_bytes(source) / len(starts) + state_bytes(source)


def check(source, prompts, *flags):
    with serve(
        source, "--remote-prefill", "always", "--kv-transport", "tcp", "--max-model-len", -1, *SMALL, *flags
    ) as cluster:
        responses = [cluster.post(prompt, max_tokens=20, logprobs=0, repetition_penalty=1.0) for prompt in prompts]
        decode, prefill = cluster.metrics("decode"), cluster.metrics("prefill")
        names = {f"x-disagg-{worker['role']}": worker["id"] for worker in cluster.workers()}
        cluster.assert_at_rest()
    for prompt, response in zip(prompts, responses, strict=True):
        choice = response.raise_for_status().json()["choices"][0]
        assert len(names) == 2 and names.items() <= dict(response.headers).items()
        assert_greedy_matches(source, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    total = sum(map(len, prompts))
    assert decode["disagg_prompt_tokens_total{computed}"] == 0
    assert decode["disagg_prompt_tokens_total{transferred}"] == prefill["disagg_prompt_tokens_total{computed}"] == total
    assert decode["disagg_kv_received_bytes_total{tcp}"] == sum(
        shipped_bytes(source, len(prompt)) for prompt in prompts
    )


QUICK = "llama", "qwen3_5_moe", "mistral", "gpt2", "deepseek_v3"  # tests/models has every family, without the hand-off


@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES if name not in QUICK)]
)
def test_a_random_checkpoint(checkpoints, family):
    check(checkpoints(family), [random_prompt(length) for length in (1, 16, 150)])


def test_a_named_checkpoint(model, tmp_path):
    try:
        prompts, flags = [AutoTokenizer.from_pretrained(model).encode(text) for text in TEXTS], ()
    except (OSError, ValueError, TypeError):
        prompts = [[]]
    if min(len(prompt) for prompt in prompts) == 0 or len(prompts[-1]) < 32:  # it came without a tokenizer
        byte_tokenizer().save_pretrained(tmp_path)
        vocab = AutoConfig.from_pretrained(model).get_text_config().vocab_size
        prompts, flags = [random_prompt(length, vocab=vocab) for length in (1, 16, 100)], ("--tokenizer", tmp_path)
    check(model, prompts, *flags)
