"""The Hopper kernel for large GEMMs, which no interpreter runs."""

import subprocess
import sys

import pytest
import torch

from disagg.kernels import reference
from disagg.kernels.activation import GELU_TANH, Activation
from tests.quant.experts import beside_references
from tests.quant.matrices import every_code, every_fp4_code, random_stack, with_odd_scales
from tests.support.devices import DEVICE, ON_GPU, assert_near, triton_kernels

CASES = [("fp8-block", True), ("fp8-channel", True), ("int4", False), ("int4", True), ("int4-act-order", True)]
CASES += [("mxfp4", False), ("nvfp4", False)]
RIVAL = "import torch\nx = torch.ones(4096, 4096).cuda()\nprint(flush=True)\nwhile True: (x @ x).sum().item()"


@pytest.fixture
def gpu(monkeypatch):
    kernels = triton_kernels()
    from disagg.kernels.gpu.gemm import quantized_hopper
    from disagg.kernels.gpu.hardware import hardware

    if not (ON_GPU and hardware(DEVICE).runs_gluon):
        pytest.skip("needs the Hopper kernels")

    torch.manual_seed(0)
    calls, real = [], quantized_hopper.hopper_gemm
    monkeypatch.setattr(quantized_hopper, "hopper_gemm", lambda *each, **named: calls.append(1) or real(*each, **named))
    yield kernels
    assert calls


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize(("tokens", "dtype"), [(100, torch.float16), (450, torch.bfloat16)], ids=str)
@pytest.mark.parametrize(("name", "narrow"), CASES)
def test_a_dense_gemm_matches_the_reference(gpu, name, narrow, tokens, dtype):
    """Each program has several tiles, and the last ones are partial."""
    outputs, inputs = 20_048, 2304
    x, bias = random(tokens, inputs, dtype=dtype), random(outputs, dtype=dtype)
    weight = random_stack(name, 1, outputs, inputs, dtype, narrow)[0][0]
    assert_near(*(kernels.quantized_linear(weight, bias)(x).bfloat16() for kernels in (gpu, reference)))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_possible_sums_match_the_reference(gpu, sign):
    x, weight = (
        sign * torch.ones_like(random(1024, 4096)),
        random_stack("int4", 1, 128, 4096, torch.bfloat16, True)[0][0],
    )
    weight.codes.zero_()
    weight.scales[..., 1] = 16  # which GPTQ can give
    assert_near(*(kernels.quantized_linear(weight)(x) for kernels in (gpu, reference)))


def test_a_long_fp8_sum_of_one_sign_matches_the_reference(gpu):
    weight = random_stack("fp8-block", 1, 128, 4096, torch.bfloat16, True)[0][0]
    weight.codes.copy_(weight.codes.float().abs())
    x = random(1024, 4096).abs()
    assert_near(*(kernels.quantized_linear(weight)(x) for kernels in (gpu, reference)))


@pytest.mark.parametrize("narrow", [False, True], ids=["plain-inputs", "fp8-inputs"])
def test_every_code_less_every_zero_is_exact(gpu, narrow):
    weight, expected = every_code(torch.bfloat16, narrow)
    x = torch.eye(128, device=DEVICE, dtype=torch.bfloat16).repeat(8, 1)
    assert torch.equal(gpu.quantized_linear(weight)(x), expected.repeat(8, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_fp4_code_is_exact_in_every_place(gpu, name, dtype):
    weight, expected = every_fp4_code(name, 256, dtype)
    x = torch.eye(256, device=DEVICE, dtype=dtype).repeat(4, 1)
    assert torch.equal(gpu.quantized_linear(weight)(x), expected.repeat(4, 1))


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_a_row_may_end_within_its_last_group(gpu, name):
    """The padding of one token's row is where the next token's starts."""
    x, weight = random(1024, 2880), random_stack(name, 1, 144, 2880, torch.bfloat16, False)[0][0]
    x[1::2] = torch.nan
    assert_near(*(kernels.quantized_linear(weight)(x)[::2] for kernels in (gpu, reference)))


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_a_scale_may_be_zero_or_negative(gpu, name):
    x, weight = random(1024, 512), with_odd_scales(random_stack(name, 1, 128, 512, torch.bfloat16, True)[0][0])
    assert_near(*(kernels.quantized_linear(weight)(x) for kernels in (gpu, reference)))


@pytest.mark.parametrize(
    ("count", "tokens", "width", "inner"),
    [(4, 2500, 256, 144), (4, 2500, 2304, 384), (64, 1500, 384, 384), (64, 1500, 2304, 384)],
)
@pytest.mark.parametrize(("name", "narrow"), CASES)
def test_expert_gemms_match_the_reference(gpu, name, narrow, count, tokens, width, inner):
    if (tokens, name[:3]) == (1500, "fp8"):
        tokens *= 3  # it has no small tiles
    liking = torch.tensor([1, 0, 3, 1], device=DEVICE).repeat(count // 4)
    x, gate_up = random(tokens, width), random_stack(name, count, 2 * inner, width, torch.bfloat16, narrow)[0]
    down = random_stack(name, count, width, inner, x.dtype, narrow and inner == 384)[0]
    weights, chosen = (torch.rand(tokens, count, device=DEVICE) * liking).topk(2)
    for results in beside_references(gpu, x, gate_up, down, weights, chosen.int()):
        assert_near(*results)
    ours, expected = (
        each.experts(x, gate_up, down, weights, chosen.int(), 0 * x).double() for each in (gpu, reference)
    )
    assert down.quantize_inputs or ((ours - expected).norm(dim=1) < 0.025 * expected.norm(dim=1)).all()
    assert (ours - expected).norm() < 0.025 * expected.norm()


@pytest.mark.parametrize(
    ("name", "tokens", "activation"),
    [
        ("mxfp4", 100, Activation(slope=1.702, up_offset=1.0, limit=1.5)),
        ("mxfp4", 2500, Activation(slope=1.702, up_offset=1.0, limit=1.5)),
        ("nvfp4", 2500, GELU_TANH),
        ("int4", 2500, GELU_TANH),
        ("fp8-block", 2500, Activation(slope=1.702, up_offset=1.0, limit=1.5)),
    ],
)
def test_experts_of_gpt_oss_widths_take_biases_and_any_activation(gpu, name, tokens, activation):
    """A row ends within its last group, so one token's NaN lies in the padding of the token before it."""
    count, width, narrow = 8, 2880, name == "fp8-block"
    x, biases = random(tokens, width), (random(count, 2 * width), random(count, width) / 4)
    x[1::2] = torch.nan
    gate_up, down = (random_stack(name, count, outputs, width, x.dtype, narrow)[0] for outputs in (2 * width, width))
    weights, chosen = torch.rand(tokens, count, device=DEVICE).topk(4)
    arguments = x, gate_up, down, weights, chosen.int()
    results = [each.experts(*arguments, activation=activation, biases=biases)[::2] for each in (gpu, reference)]
    # Between the two GEMMs, a last bit may choose another FP8 code. Then only the whole result is steady enough.
    assert_near(*(each.flatten()[None] if narrow else each for each in results))


@pytest.mark.parametrize("size", [0.3, 10])
def test_float16_holds_an_experts_results_before_they_are_scaled(gpu, size):
    x = size * random(2500, 256, dtype=torch.float16)
    gate_up, down = (random_stack("int4", 4, *shape, x.dtype, True)[0] for shape in ((768, 256), (256, 384)))
    weights, chosen = torch.rand(len(x), 4, device=DEVICE).topk(2)
    for results in beside_references(gpu, x, gate_up, down, weights, chosen.int()):
        assert_near(*(each.bfloat16() for each in results))


@pytest.mark.alone
def test_the_hopper_gemm_gives_the_same_bits_while_another_process_takes_turns_on_the_card(gpu):
    x, stacks = (
        random(256, 2304),
        [random_stack(name, 1, 20_048, 2304, torch.bfloat16, narrow) for name, narrow in CASES],
    )
    layers = [gpu.quantized_linear(stack[0]) for stack, _ in stacks]
    expected = [layer(x) for layer in layers]
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            for layer, alone in zip(layers, expected, strict=True):
                assert not sum((layer(x) != alone).any() for _ in range(3000))
        finally:
            rival.kill()
