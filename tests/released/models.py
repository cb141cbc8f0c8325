"""Checkpoints whose configs and weights are the same bytes everywhere, since store keys hash both."""

import json
import math
from hashlib import shake_256

import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import byte_tokenizer

_SHAPE = {
    "vocab_size": 320,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    # A full layer, then a windowed one.
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "ministral": {
        "architectures": ["MinistralForCausalLM"],
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
_LAYER = {
    "input_layernorm.weight": (64,),
    "post_attention_layernorm.weight": (64,),
    "self_attn.q_proj.weight": (64, 64),
    "self_attn.k_proj.weight": (32, 64),
    "self_attn.v_proj.weight": (32, 64),
    "self_attn.o_proj.weight": (64, 64),
    "mlp.gate_proj.weight": (96, 64),
    "mlp.up_proj.weight": (96, 64),
    "mlp.down_proj.weight": (64, 96),
}
_BIASES = {"self_attn.q_proj.bias": (64,), "self_attn.k_proj.bias": (32,), "self_attn.v_proj.bias": (32,)}

PROMPT = list(shake_256(b"prompt").digest(70))  # four whole blocks, and a part of one


def _tensor(name, shape):
    """Multiples of 1/512 within 0.25 of 0, or of 1 for a norm's gain. Each is exact in float32."""
    values = np.frombuffer(shake_256(name.encode()).digest(math.prod(shape)), np.int8).astype(np.float32) / 512
    return (values + 1 if name.endswith("norm.weight") else values).reshape(shape)


def write_checkpoint(family, parent):
    (folder := parent / family).mkdir()
    layer = _LAYER | _BIASES if family == "qwen2" else _LAYER
    shapes = {"model.embed_tokens.weight": (320, 64), "model.norm.weight": (64,), "lm_head.weight": (320, 64)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    tensors = {name: _tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": family} | _SHAPE | _CONFIGS[family]))
    tokenizer = byte_tokenizer()
    tokenizer.chat_template += "{% if think %}<think>{% endif %}"
    tokenizer.save_pretrained(folder)
    return str(folder)
