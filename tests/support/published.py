"""A published model of each family, at its real widths but with only a few layers, for made-up weights."""

import json

from benchmarks.shapes import AWQ, FP8_BLOCKS, MXFP4, NVFP4, SHAPES

_ONE, _FEW = {"num_hidden_layers": 1}, {"num_hidden_layers": 2}
_FEW_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# Made-up embeddings that are scaled up and tied would make Gemma predict its input, whatever its layers compute.
_FEW_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 512}
_FEW_GEMMA |= {"tie_word_embeddings": False}
_FEW_QWEN4 = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
# The budgets are shorter than the published 2,048, so that a test's prompts reach past them.
_FEW_SPARSE = {"index_topk": 768, "num_nextn_predict_layers": 0, "moe_intermediate_size": 256, **_FEW}

# Where only a `model_type` is given, transformers' defaults are the published model's.
PUBLISHED = {
    "deepseek-v3-fp8": {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
        "quantization_config": FP8_BLOCKS,
        **_FEW,
    },
    "qwen3.5-35b-a3b-fp8": SHAPES["qwen3.5-35b-a3b"] | _FEW_HYBRID | {"quantization_config": FP8_BLOCKS},
    "deepseek-v3.2-fp8": {"model_type": "deepseek_v32", "quantization_config": FP8_BLOCKS, **_FEW_SPARSE},
    "kimi-linear-48b": {"model_type": "kimi_linear", "num_experts": 32, **_FEW_HYBRID},  # of 256, to fit
    "glm-5.2": {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"], **_FEW_SPARSE},
    "qwen4-35b-a3b-fp8": SHAPES["qwen4-35b-a3b"]
    | _FEW_QWEN4
    | {
        "indexer_budget": 768,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 100_000,
        "quantization_config": FP8_BLOCKS,
    },
    "qwen4": {"model_type": "qwen4_text", "indexer_budget": 768, "partial_rotary_factor": 0.25, **_FEW_QWEN4},
    "qwen3-30b-a3b-fp8": SHAPES["qwen3-30b-a3b"] | _FEW | {"quantization_config": FP8_BLOCKS},
    "qwen3-32b-awq": SHAPES["qwen3-32b"] | _FEW | {"quantization_config": AWQ},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite", "num_nextn_predict_layers": 0, **_FEW},
    "deepseek-v2-lite": SHAPES["deepseek-v2-lite"] | _FEW,
    "qwen3.6-27b": SHAPES["qwen3.6-27b"] | _FEW_HYBRID,
    "mixtral-8x7b": {"model_type": "mixtral", **_FEW},
    "llama-3.1-8b": SHAPES["llama-8b"] | _FEW,
    # The window is shorter than the published 4,096, so that a test's prompts reach past it.
    "mistral-7b": {"model_type": "mistral", "sliding_window": 512, **_FEW},
    "ministral-8b": {
        "model_type": "ministral",
        "head_dim": 128,
        "sliding_window": 512,
        "layer_types": ["full_attention", "sliding_attention"],
        **_FEW,
    },
    "qwen2.5-7b": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        **_FEW,
    },
    "qwen3-next-80b-fp8": SHAPES["qwen3-next-80b"] | _FEW_HYBRID | {"quantization_config": FP8_BLOCKS},
    "glm-4.5-air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True, **_FEW},
    "minimax-m2-fp8": SHAPES["minimax-m2.5"] | _ONE | {"quantization_config": FP8_BLOCKS},
    # Its 384 experts are narrower than the published 2,048, so that they fit beside the other tests.
    "kimi-k2-fp8": SHAPES["kimi-k2"]
    | _ONE
    | {"moe_intermediate_size": 256, "first_k_dense_replace": 0, "quantization_config": FP8_BLOCKS},
    "gpt-oss-20b-mxfp4": SHAPES["gpt-oss-20b"] | _FEW | {"quantization_config": MXFP4},
    "gemma-4-26b-a4b": SHAPES["gemma-4-26b-a4b"] | _FEW_GEMMA | {"num_experts": 32},  # of 128, to fit beside the others
    "gemma-4-26b-a4b-nvfp4": SHAPES["gemma-4-26b-a4b"] | _FEW_GEMMA | {"quantization_config": NVFP4},
    "gemma-4-shared-kv": {"model_type": "gemma4_text", "num_kv_shared_layers": 2, **_FEW_GEMMA},
    "gemma-3-4b": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        **_FEW_GEMMA,
    },
    "llama-3.1-8b-nvfp4": SHAPES["llama-8b"] | _FEW | {"quantization_config": NVFP4},
    "phi-3-mini": {"model_type": "phi3", "sliding_window": 512, **_FEW},  # through transformers' module
    "gemma-2-2b": {"model_type": "gemma2", **_FEW_GEMMA, "num_hidden_layers": 2, "layer_types": None},  # likewise
    "youtu-2b": {"model_type": "youtu", **_FEW},
    "opt-2.7b": {"model_type": "opt", "hidden_size": 2560, "ffn_dim": 10240, "num_attention_heads": 32, **_FEW},
    "gpt2": {"model_type": "gpt2", "n_layer": 2},
}


def save_published(name, folder, **changes):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | changes))
    return str(folder)
