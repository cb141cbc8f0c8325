"""The choice of where a model's weights come from."""

import torch

from disagg.models.config import ModelConfig
from disagg.models.weights import CheckpointWeights, DummyWeights, Weights
from disagg.protocol.settings import EngineSettings


def open_weights(config: ModelConfig, settings: EngineSettings, dtype: torch.dtype, device: torch.device) -> Weights:
    dummy = settings.load_format == "dummy"
    weights = DummyWeights(dtype, device) if dummy else CheckpointWeights(config.files, dtype, device)
    weights.quantization, weights.activations = config.quantization, settings.quantize_activations
    return weights
