"""The kernels for a few tokens also do their neighbours' work, and give what separate reference kernels give."""

import pytest
import torch

from disagg.distributed.sharding import Shard
from disagg.kernels import reference
from disagg.kernels.activation import GELU_TANH, SILU, Activation
from disagg.kernels.interface import Norm, Normed, Routing
from disagg.models.loader.repacking import repack
from disagg.models.loader.schemes import Scheme
from disagg.models.loader.weights import DummyWeights
from tests.kv.test_quantized_kernels import convert_as_a_gpu_does
from tests.quant.matrices import SCHEMES, on_device, random_codes, random_stack
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, slow_if_interpreted, triton_kernels

FORMATS = [("plain", False), ("fp8-block", True), ("fp8-channel", False), ("int4", False), ("int4", True)]
FORMATS += [("nvfp4", False)] + [("mxfp4", False)] * ON_GPU
FORMATS += [(name, True) for name in SCHEMES if ON_GPU and (name, True) not in FORMATS]


@pytest.fixture
def gpu(monkeypatch):
    torch.manual_seed(0)
    kernels = triton_kernels()
    if not ON_GPU:
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_as_a_gpu_does)
    return kernels


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(getattr(torch, DTYPES[1]))


def stack(name, narrow, count, outputs, inputs):
    if name == "plain":
        return random(count, outputs, inputs) * inputs**-0.5
    return random_stack(name, count, outputs, inputs, getattr(torch, DTYPES[1]), narrow)[0]


def layer(kernels, matrix, *options):
    return (kernels.linear if isinstance(matrix, torch.Tensor) else kernels.quantized_linear)(matrix, *options)


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize(("inputs", "activation", "with_residual"), [(2400, SILU, True), (357, None, False)])
@pytest.mark.parametrize(("name", "narrow"), FORMATS)
def test_a_linear_layer_computes_the_norm_before_it_and_the_activation_after_it(
    gpu, name, narrow, inputs, activation, with_residual, tokens
):
    inputs += -inputs % 8 if name != "plain" else 0
    matrix, bias, norm = stack(name, narrow, 1, 150, inputs)[0], random(150), Norm(random(inputs), 1e-5)
    x, residual = random(tokens, inputs), random(tokens, inputs) if with_residual else None
    out = layer(gpu, matrix, bias, activation)(normed := Normed(gpu, x, norm, residual))
    for actual, expected in zip(normed.results, reference.rms_norm(x, norm, residual), strict=True):
        assert_near(actual, expected)
    expected = layer(reference, matrix, bias, activation)(normed.results[0])
    assert_near(out.bfloat16() if narrow and ON_GPU else out, expected)


@pytest.mark.parametrize(("outputs", "activation"), [(16, SILU), (16, None), (14, SILU)])
@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4", "fp8-channel"])
def test_a_gemv_gives_each_channel_a_part_of_its_own_as_it_does_on_a_gpu(gpu, monkeypatch, name, outputs, activation):
    """The interpreter otherwise takes one part, and only the widest matrices prefetch. Here there are three steps."""

    def tiled(shape, rows, device):
        return shape._replace(channels=8, parts=8, lanes=64 if shape.is_4_bit else 128, prefetches=True), 2

    monkeypatch.setattr("disagg.kernels.gpu.gemm.gemv._tiled", tiled)
    matrix, bias, x = stack(name, False, 1, outputs, 2880)[0], random(outputs), random(1, 2880)
    assert_near(*(kernels.quantized_linear(matrix, bias, activation)(x) for kernels in (gpu, reference)))


@pytest.mark.parametrize("tokens", [1, 2, 9])
@pytest.mark.parametrize(("name", "narrow"), FORMATS)
def test_experts_add_a_gated_base_and_skip_a_graphs_padding(gpu, name, narrow, tokens):
    count, width, inner = 12, 128, 640 if tokens < 9 else 80
    gate_up, down = stack(name, narrow, count, 2 * inner, width), stack(name, False, count, width, inner)
    x, gate, base, base_gate = random(tokens, width), random(count, width), random(tokens, width), random(tokens, 1)
    real, routing = max(tokens - 1, 1), Routing(3, normalize=True)
    slots = torch.where(torch.arange(tokens) < real, 5, -1).int().to(DEVICE)
    weights, chosen = gpu.route(x, gate, None, routing, slots)
    assert (chosen[real:] == -1).all() and torch.equal(chosen[:real], reference.route(x, gate, None, routing)[1][:real])
    expected = reference.experts(x[:real], gate_up, down, *(each[:real] for each in (weights, chosen, base, base_gate)))
    assert_near(gpu.experts(x, gate_up, down, weights, chosen, base, base_gate)[:real], expected)


@pytest.mark.parametrize("tokens", [1, 9, *[700] * ON_GPU])
@pytest.mark.parametrize(
    "activation",
    [pytest.param(GELU_TANH, marks=slow_if_interpreted), Activation(1.702, up_offset=1.0, limit=1.0)],
    ids=["gelu", "clamped"],
)
@pytest.mark.parametrize("name", ["plain", "mxfp4", pytest.param("fp8-channel", marks=slow_if_interpreted)])
def test_experts_may_have_biases_gains_and_another_activation(gpu, name, activation, tokens):
    count, width, inner = 6, 128, 192
    matrices = stack(name, False, count, 2 * inner, width), stack(name, False, count, width, inner)
    x, options = random(tokens, width), {"biases": (random(count, 2 * inner), random(count, width))}
    router = random(count, width) / 8, random(count).float(), Routing(3, normalize=True, biases_logits=True)
    gains = random(count).float()
    (weights, chosen), expected = (kernels.route(x, *router, gains=gains) for kernels in (gpu, reference))
    assert torch.equal(chosen, expected[1])
    torch.testing.assert_close(weights, expected[0], atol=1e-4, rtol=1e-3)
    assert_near(*(k.experts(x, *matrices, weights, chosen, activation=activation, **options) for k in (gpu, reference)))


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_each_of_a_tokens_experts_rounds_its_input_on_a_scale_of_its_own(gpu, name):
    from disagg.kernels.gpu.gemm.gemv import gemv

    down, chosen = stack(name, True, 5, 70, 640), torch.tensor([[4, 0, 2], [1, 4, 3]], device=DEVICE).int()
    inner, weights = random(6, 640) * random(6, 1).mul(2).exp(), random(2, 3).float()
    rows = [reference.quantized_linear(down[e])(row[None]) for e, row in zip(chosen.flatten(), inner, strict=True)]
    expected = (torch.cat(rows).view(2, 3, -1) * weights[..., None]).sum(dim=1)
    assert_near(gemv(inner, down, topk_ids=chosen, combine=(weights, None, None)), expected)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("outputs", "first_row", "shared_rows"), [(512, 0, 128), (384, 0, 128), (256, 64, 1)])
def test_a_blocks_scale_is_read_once_only_if_the_shard_starts_at_a_block(gpu, outputs, first_row, shared_rows, tokens):
    groups, x = torch.arange(256) // 128, random(tokens, 256)
    codes, _ = random_codes(True, outputs, groups, 1 / 16)
    codes = codes._replace(scales=codes.scales[(torch.arange(outputs) + first_row) // 128])
    shard, scheme = Shard(1024, range(first_row, first_row + outputs)), Scheme("fp8", 128, rows=128)
    matrix = repack(DummyWeights(x.dtype, DEVICE), scheme, [shard], [groups], [[on_device(codes)]])
    assert matrix.shared_rows == shared_rows
    actual, expected = (kernels.quantized_linear(matrix[0], None, SILU)(x) for kernels in (gpu, reference))
    assert_near(actual, expected)
