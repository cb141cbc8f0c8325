"""Small random checkpoints of every family, saved by transformers, and transformers as the reference."""

import copy
import functools
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.shapes import SHAPES

VOCAB = 320
EOS = 256
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

COMMON = {"vocab_size": VOCAB, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
SHAPE = {**COMMON, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
GQA = {**SHAPE, "intermediate_size": 96, "num_key_value_heads": 2}
MLA = {
    **GQA,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
SHARED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "first_k_dense_replace": 1}
MOE = {**MLA, **SHARED}
SOFTMAX_MOE = {**GQA, "num_local_experts": 6, "num_experts_per_tok": 2}
HYBRID = {
    **GQA,
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 48,
}
# With this many heads, no two keys tie at a score of 0, between which transformers would choose arbitrarily.
INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 16}
POOLED_INDEXER = {"indexer_n_heads": 24, "indexer_head_dim": 24, "indexer_budget": 18, "indexer_compress_ratio": 3}
QWEN4 = {**HYBRID, **POOLED_INDEXER, "hc_count": 3, "hc_lowrank": 16, "partial_rotary_factor": 0.25}
QWEN4 |= {"layer_types": ["linear_attention", "indexed_attention"] * 2, "output_gate_type": "sigmoid"}
NGRAMS = {"ple_embed_dim": 48, "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
GROUPS = {"n_group": 4, "topk_group": 2}
GLM = {**GQA, **GROUPS, **SHARED, "head_dim": 32, "attention_bias": True, "routed_scaling_factor": 2.5}
GRANITES_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.4,
    "logits_scaling": 2,
}
GEMMA = {**GQA, "head_dim": 16, "sliding_window": 24, "num_hidden_layers": 6}  # the sixth layer is the first full one
GEMMA4_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8, "global_head_dim": 32}
WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **fields}}


def cut(published, **sizes):
    """A published model with only its sizes changed."""
    fields = SHAPES[published] | sizes
    if yarn := fields.get("rope_scaling"):
        trained = int(fields["max_position_embeddings"] / yarn["factor"])
        fields["rope_scaling"] = yarn | {"original_max_position_embeddings": trained}
    return fields.pop("model_type"), fields


TRAINED = {"original_max_position_embeddings": 128}
YARN = rope("yarn", factor=8.0, mscale=1.0, mscale_all_dim=0.707, **TRAINED)

FAMILIES = {
    "llama": ("llama", {**GQA, **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)}),
    "mistral": ("mistral", {**GQA, "sliding_window": 24, "head_dim": 24}),
    "qwen2": ("qwen2", {**GQA, **WINDOWS, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**GQA, "head_dim": 32}),
    "gpt2": ("gpt2", {**COMMON, "n_embd": 64, "n_layer": 2, "n_head": 4}),
    "opt": ("opt", {**SHAPE, "ffn_dim": 96}),
    "opt-350m": ("opt", {**SHAPE, "ffn_dim": 96, "do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "deepseek_v2": ("deepseek_v2", {**MOE, **YARN, "q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", {**MOE, **YARN, **GROUPS}),
    "youtu": ("youtu", MLA),
    "mixtral": ("mixtral", {**SOFTMAX_MOE, "sliding_window": 24}),
    "qwen3_moe": ("qwen3_moe", {**SOFTMAX_MOE, "moe_intermediate_size": 40, "head_dim": 32, "norm_topk_prob": True}),
    "glm4_moe_lite": ("glm4_moe_lite", {**MOE, "num_nextn_predict_layers": 1}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**HYBRID, **SHARED_EXPERT}),
    "qwen3_next": cut("qwen3-next-80b", **HYBRID, **SHARED_EXPERT),
    "glm4_moe": ("glm4_moe", {**GLM, "use_qk_norm": True}),
    "minimax_m2": cut("minimax-m2.5", **SOFTMAX_MOE, head_dim=32, rotary_dim=16),
    "gpt_oss": cut("gpt-oss-20b", **SOFTMAX_MOE, head_dim=16, sliding_window=24),
    "gemma3": ("gemma3_text", {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4": cut("gemma-4-26b-a4b", **GEMMA | GEMMA4_HEADS, num_experts=6, top_k_experts=2, moe_intermediate_size=40),
    "deepseek_v32": ("deepseek_v32", {**MOE, **YARN, **GROUPS, **INDEXER}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {**MOE, **INDEXER, "num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    # With heads of this width, a row of its state needs padding.
    "kimi_linear": (
        "kimi_linear",
        {
            **MLA,
            "q_lora_rank": None,
            "num_hidden_layers": 4,
            "num_experts": 8,
            "num_experts_per_token": 3,
            "moe_intermediate_size": 40,
            "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "head_dim": 14, "num_heads": 4},
        },
    ),
    "qwen4": ("qwen4_text", QWEN4 | {"indexer_budget": 16, "indexer_compress_ratio": 4, "output_gate_type": None}),
    "qwen4_moe": ("qwen4_moe_text", {**QWEN4, **SHARED_EXPERT, **NGRAMS, "ple_layer_ids": [1, 3]}),
}
# We have no file for these, so transformers' own modules serve them.
LONG_TAIL = {
    "phi3": ("phi3", {**GQA, "sliding_window": 24}),
    "granite": ("granite", {**GQA, **GRANITES_MULTIPLIERS, "tie_word_embeddings": True}),
    "olmo2": ("olmo2", GQA),
    "smollm3": ("smollm3", {**GQA, "no_rope_layers": [1, 0]}),
    "starcoder2": ("starcoder2", {**GQA, "sliding_window": 24}),
    "cohere2": ("cohere2", {**GQA, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}),
    "gemma2": (
        "gemma2",
        {**GQA, "head_dim": 16, "sliding_window": 24, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0},
    ),
    "olmoe": ("olmoe", {**GQA, "num_experts": 6, "num_experts_per_tok": 2}),
}
MHA, FOUR_LAYERS = {**GQA, "num_key_value_heads": 4}, {**GQA, "num_hidden_layers": 4}
# Published configs with only their sizes cut. What is left out is transformers' default.
AS_PUBLISHED = {
    "gemma-3-27b": (
        "gemma3_text",
        {**GEMMA, "query_pre_attn_scalar": 168, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "glm-4.5-air": (
        "glm4_moe",
        {**GLM, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "rope_theta": 1000000}
        | {"partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1},
    ),
    "phi-3-mini-4k": ("phi3", {**MHA, "sliding_window": 23, "original_max_position_embeddings": 1024}),
    "granite-3.3-2b": (
        "granite",
        {**GQA, "attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"logits_scaling": 8.0, "rms_norm_eps": 1e-5, "rope_theta": 1e7, "tie_word_embeddings": True},
    ),
    "olmo-2-7b": ("olmo2", {**MHA, "rms_norm_eps": 1e-6, "rope_theta": 500000}),
    "smollm3-3b": ("smollm3", {**FOUR_LAYERS, "no_rope_layers": [1, 1, 1, 0], "rope_theta": 5e6}),
    "starcoder2-15b": ("starcoder2", {**GQA, "sliding_window": 24, "rope_theta": 100000, "tie_word_embeddings": False}),
    "command-r7b": (
        "cohere2",
        {**FOUR_LAYERS, "sliding_window": 24, "sliding_window_pattern": 4, "logit_scale": 0.25, "rope_theta": 50000},
    ),
}
EIGHT_HEADS = {"num_attention_heads": 8, "vocab_size": VOCAB + 3}  # a vocabulary that no degree divides
VARIANTS = {
    "llama-8-heads": ("llama", {**GQA, **EIGHT_HEADS, "attention_bias": True, "mlp_bias": True}),
    "deepseek_v3-8-heads": ("deepseek_v3", {**MOE, **GROUPS, **EIGHT_HEADS, "num_key_value_heads": 8}),
    "llama-biased": ("llama", {**GQA, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama-wide": ("llama", {**GQA, "head_dim": 64}),
    "llama-linear": ("llama", {**GQA, **rope("linear", factor=4.0)}),
    "llama-dynamic": ("llama", {**GQA, **rope("dynamic", factor=4.0)}),
    "llama-yarn": ("llama", {**GQA, **rope("yarn", factor=8.0, **TRAINED)}),
    "llama-longrope": (
        "llama",
        {**GQA, **rope("longrope", factor=8.0, short_factor=[1.5] * 8, long_factor=[4.0] * 8, **TRAINED)},
    ),
    "ministral": (
        "ministral",
        {**GQA, "head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    # Its five full and six windowed layers make two groups of three each, and one of those is padded.
    "ministral-uneven": (
        "ministral",
        {
            **GQA,
            "head_dim": 16,
            "sliding_window": 9,
            "num_hidden_layers": 11,
            "layer_types": ["sliding_attention", "full_attention"] * 5 + ["sliding_attention"],
        },
    ),
    "qwen3-windowed": ("qwen3", {**GQA, **WINDOWS, "head_dim": 16, "attention_bias": True}),
    "qwen3_moe-sparser": (
        "qwen3_moe",
        {
            **SOFTMAX_MOE,
            **WINDOWS,
            "moe_intermediate_size": 40,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
        },
    ),
    "qwen3_5-other": (
        "qwen3_5_text",
        {
            **HYBRID,
            **rope("yarn", factor=8.0, partial_rotary_factor=0.5, **TRAINED),
            "layer_types": ["linear_attention", "full_attention"] * 2 + ["linear_attention"],
            "num_hidden_layers": 5,
            "linear_conv_kernel_dim": 3,
            "linear_num_value_heads": 2,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_next-sparser": ("qwen3_next", {**HYBRID, **SHARED_EXPERT, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "glm4_moe-air": ("glm4_moe", {**GLM, "n_group": 1, "topk_group": 1, **rope("default", partial_rotary_factor=0.25)}),
    "kimi_k2": ("deepseek_v3", cut("kimi-k2", **MOE)[1]),  # the name by which transformers knows it
    # Three full layers fill one and a half of the pool's rows.
    "gemma4-dense": cut(
        "gemma-4-26b-a4b",
        **GEMMA | GEMMA4_HEADS,
        enable_moe_block=False,
        layer_types=["sliding_attention", "full_attention"] * 3,
    ),
    # As in the smallest models: an embedding for each layer, one KV head, and last layers that share KV.
    "gemma4-shared-kv": (
        "gemma4_text",
        {
            **GEMMA,
            "num_hidden_layers": 8,
            "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 2,
            "num_kv_shared_layers": 3,
            "num_key_value_heads": 1,
            "global_head_dim": 32,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCAB,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gpt2-scaled": ("gpt2", {**FAMILIES["gpt2"][1], "scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
    "opt-bare": ("opt", {**SHAPE, "ffn_dim": 96, "enable_bias": False, "layer_norm_elementwise_affine": False}),
    "deepseek_v2-grouped": (
        "deepseek_v2",
        {**MOE, **GROUPS, "topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0, "attention_bias": True},
    ),
    "deepseek_v3-halves": (
        "deepseek_v3",
        {
            **MOE,
            **GROUPS,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "q_lora_rank": None,
            "attention_bias": True,
        },
    ),
}


def byte_tokenizer():
    """A token for each byte, and an end token. It needs no download."""
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template)


def random_model(name, seed=0, spread=0.15, **changes):
    family, fields = (FAMILIES | VARIANTS | LONG_TAIL | AS_PUBLISHED)[name]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **copy.deepcopy(fields | changes))  # which changes the dicts that it is given
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return randomised(model, spread)


def randomised(model, spread=0.15):
    """transformers' own start (zero biases, unit gains, tiny weights) would hide most mistakes."""
    adds_one = model.config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4", "gemma2", "gemma3"))
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        is_gain = (
            tensor.dim() == 1 and key.endswith(("weight", "scale", "scalar")) and (not adds_one or "linear_attn" in key)
        )
        tensor.normal_(1.0 if is_gain else 0.0, spread)
        # So that a recurrent state remembers for tens to hundreds of tokens.
        if key.endswith("A_log"):
            tensor.uniform_(0.02, 0.5).log_()
        elif key.endswith("dt_bias"):
            tensor.uniform_(-4, -1)
    return model.eval()


class Checkpoints:
    def __init__(self, root):
        self._root = root

    def __call__(self, name, seed=0):
        folder = self._root / f"{name}-{seed}"
        if not folder.exists():
            random_model(name, seed).save_pretrained(folder, max_shard_size="200KB")
            byte_tokenizer().save_pretrained(folder)
        return str(folder)


@functools.lru_cache(maxsize=2)
def reference_model(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()


@torch.inference_mode()
def reference_logprobs(source, prompt, output):
    """transformers' log-probabilities at each position of the output, given all before it."""
    logits = reference_model(source)(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(dim=-1)


def assert_greedy_matches(source, prompt, output, logprobs, tolerance=1e-3):
    expected = reference_logprobs(source, prompt, output)
    assert output == expected.argmax(dim=-1).tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.max(dim=-1).values, atol=tolerance, rtol=0)


def random_prompt(length, seed=0, vocab=256):
    rng = random.Random(f"{length}/{seed}")
    return [rng.randrange(vocab) for _ in range(length)]
