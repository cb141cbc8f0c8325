"""The supported families, by the `model_type` in their configs."""

from collections.abc import Callable

from disagg.models.config import Config
from disagg.models.deepseek import DeepseekV2, DeepseekV3, Youtu
from disagg.models.gpt2 import GPT2
from disagg.models.layers import Builder, Model
from disagg.models.llama import Llama, Mistral, Qwen2, Qwen3
from disagg.models.opt import OPT

FAMILIES: dict[str, Callable[[Config, Builder], Model]] = {
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "gpt2": GPT2,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "opt": OPT,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "youtu": Youtu,
}
