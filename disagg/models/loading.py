"""The choice of where a model's weights come from."""

import torch

from disagg.models.config import ModelConfig
from disagg.models.weights import CheckpointWeights, DummyWeights, Weights
from disagg.protocol.settings import EngineSettings


def open_weights(config: ModelConfig, settings: EngineSettings, dtype: torch.dtype, device: torch.device) -> Weights:
    if settings.load_format == "dummy":
        return DummyWeights(dtype, device)
    return CheckpointWeights(config.files, dtype, device)
