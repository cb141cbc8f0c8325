import pytest
import torch

from tests.quant.matrices import random_stack
from tests.support.absent_gpu import run_compiler
from tests.support.devices import ON_GPU, triton_kernels

pytestmark = pytest.mark.skipif(ON_GPU, reason="here the other tests run the real binaries")


@pytest.mark.parametrize("which", ["few", pytest.param("all", marks=pytest.mark.slow)])
def test_the_kernels_build_for_an_h100_within_its_registers_and_shared_memory(which):
    kernels = run_compiler("tests.quant.crosscompile", which)
    assert {"_quantized_gemm", "_grouped_quantized_gemm", "_prepare"} <= {name for name, _, _ in kernels}
    assert [(name, shared, spilled) for name, shared, spilled in kernels if shared > 227 * 1024 or spilled] == []


@pytest.mark.parametrize(("experts", "top_k"), [(19, 2), pytest.param(128, 8, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "narrow"), [("int4", False), ("fp8-block", True)])
def test_the_warm_ups_sizes_compile_what_any_step_needs(monkeypatch, name, narrow, experts, top_k):
    gpu, budget, launched = triton_kernels(), 1500, set()

    def signature(value):
        return tuple(map(signature, value)) if isinstance(value, tuple) else getattr(value, "dtype", value)

    def record(kernel, *arguments, grid, warmup, **options):
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        named |= dict.fromkeys(kernel.kwargs["do_not_specialize"] or ())
        launched.add((kernel.fn, *map(signature, named.values())))

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", record)
    dense = gpu.quantized_linear(random_stack(name, 1, 64, 2048, torch.float16, narrow)[0][0])
    stacks = [random_stack(name, experts, outputs, 32, torch.float16, narrow)[0] for outputs in (64, 32)]

    def step(tokens):
        x, chosen = torch.empty(tokens, 2048, dtype=torch.float16), torch.empty(tokens, top_k, dtype=torch.int32)
        dense(x)
        gpu.experts(x[:, :32], *stacks, chosen.float(), chosen, x[:, :32])

    for tokens in [budget, *(2**power for power in range(11))]:
        step(tokens)
    warmed_up = set(launched)
    for tokens in range(1, budget, 13):
        step(tokens)
    assert len(warmed_up) > 8 and launched == warmed_up
