"""The choice of where a model's weights come from."""

import torch

from disagg.config.settings import EngineSettings
from disagg.models.loader.config import ModelConfig
from disagg.models.loader.weights import CheckpointWeights, DummyWeights, Weights


def open_weights(config: ModelConfig, settings: EngineSettings, dtype: torch.dtype, device: torch.device) -> Weights:
    dummy = settings.load_format == "dummy"
    weights = DummyWeights(dtype, device) if dummy else CheckpointWeights(config.files, dtype, device)
    weights.quantization, weights.activations = config.quantization, settings.quantize_activations
    return weights
