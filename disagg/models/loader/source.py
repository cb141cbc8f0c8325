"""The choice of where a model's weights come from."""

import torch

from disagg.config.settings import EngineSettings
from disagg.models.loader.config import ModelConfig
from disagg.models.loader.quantizing import QuantizingWeights
from disagg.models.loader.schemes import Fp8AtLoad
from disagg.models.loader.weights import CheckpointWeights, DummyWeights, Weights


def open_weights(config: ModelConfig, settings: EngineSettings, dtype: torch.dtype, device: torch.device) -> Weights:
    reader = QuantizingWeights if isinstance(config.quantization, Fp8AtLoad) else CheckpointWeights
    weights = DummyWeights(dtype, device) if settings.load_format == "dummy" else reader(config.files, dtype, device)
    weights.quantization, weights.activations = config.quantization, settings.quantize_activations
    return weights
