"""Quantised matrices with random codes, for the kernels."""

import torch

from disagg.kernels.quantized import FP8
from disagg.models.loader.formats import Codes
from disagg.models.loader.repacking import repack
from disagg.models.loader.schemes import Scheme
from disagg.models.loader.weights import DummyWeights
from tests.support.devices import DEVICE

SCHEMES = {
    "fp8-block": Scheme("fp8", 128),
    "fp8-channel": Scheme("fp8", 0),
    "int4": Scheme("awq", 128),
    "int4-64": Scheme("awq", 64),
    "int4-32": Scheme("awq", 32),
    "int4-channel": Scheme("gptq", 0),
    "int4-act-order": Scheme("gptq", 128, act_order=True),
}


def random_codes(fp8, outputs, groups, spread):
    """Of inputs in these `groups`, and the weights that they stand for. Scales are exact in both 16-bit types."""
    shape, scales_shape = (outputs, len(groups)), (outputs, int(groups.max()) + 1)
    scales = (torch.rand(scales_shape) + 0.5).mul(spread / (100 if fp8 else 6)).bfloat16().half().float()
    if fp8:
        values = torch.randn(shape).mul(100).clamp(-448, 448).to(FP8)
        return Codes(values, scales, None), values.float() * scales[:, groups]
    values, zeros = torch.randint(16, shape, dtype=torch.uint8), torch.randint(16, scales_shape).float()
    return Codes(values, scales, zeros), (values - zeros[:, groups]) * scales[:, groups]


def on_device(codes):
    return Codes(*(None if each is None else each.to(DEVICE) for each in codes))


def random_stack(name, count, outputs, inputs, dtype, narrow):
    """A stack of matrices, and their weights."""
    scheme, weights = SCHEMES[name], DummyWeights(dtype, DEVICE)
    weights.activations = "always" if narrow else "never"
    order = torch.randperm if scheme.act_order else torch.arange
    groups = [order(inputs) // (scheme.group or inputs) for _ in range(count)]
    drawn = [random_codes(scheme.format == "fp8", outputs, each, inputs**-0.5) for each in groups]
    stack = repack(weights, scheme, [outputs], groups, [[on_device(codes)] for codes, _ in drawn])
    return stack, [plain.to(DEVICE) for _, plain in drawn]


def with_odd_scales(weight):
    scales = weight.scales[..., 0]
    scales[0, ::2] = scales[1] = scales[-1, ::3] = 0
    scales[2, ::5] *= -1
    return weight


def every_code(dtype, narrow):
    """A matrix with each 4-bit code beside each zero, to the 16 that GPTQ can give, and its transposed weights."""
    channels, weights = torch.arange(17 * 16)[:, None], DummyWeights(dtype, DEVICE)
    weights.activations = "always" if narrow else "never"
    values, zeros = ((channels + torch.arange(128)) % 16).to(torch.uint8), (channels // 16).float()
    codes, groups = Codes(values, torch.ones_like(zeros), zeros), torch.zeros(128, dtype=torch.long)
    stack = repack(weights, SCHEMES["int4"], [len(channels)], [groups], [[on_device(codes)]])
    return stack[0], (values - zeros).T.to(DEVICE, dtype)
