"""GLM-4.5 and its successors: grouped-query attention with partial RoPE, and DeepSeek-V3's experts."""

from disagg.kernels.interface import Norm
from disagg.models.deepseek import DeepseekV3Experts
from disagg.models.llama import PartlyRotatedLlama


class Glm4Moe(DeepseekV3Experts, PartlyRotatedLlama):
    def biases(self) -> tuple[bool, bool]:
        return self.config.attention_bias, False

    def qk_norms(self, name: str) -> tuple[Norm, Norm] | None:
        return self.head_norms(name) if self.config.use_qk_norm else None
