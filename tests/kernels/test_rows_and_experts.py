import pytest
import torch

from disagg.distributed.sharding import Shard
from disagg.kernels import reference
from disagg.kernels.interface import Norm, Routing
from disagg.kernels.stripes import ELSEWHERE, PADDING
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, triton_kernels

ROUTINGS = {
    "plain": Routing(3),
    "grouped": Routing(3, groups=3, top_groups=2, scale=4.0),
    "biased": Routing(4, sigmoid=True, groups=4, top_groups=2, group_best=2, normalize=True, scale=2.5),
}


@pytest.fixture(params=DTYPES)
def random(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(getattr(torch, request.param))


@pytest.mark.parametrize("with_residual", [False, True])
def test_norm_matches_the_reference(random, with_residual):
    x, norm = random(5, 700)[:, 100:676], Norm(random(576), 1e-5)
    residual = random(5, 576) if with_residual else None
    for actual, expected in zip(
        triton_kernels().rms_norm(x, norm, residual), reference.rms_norm(x, norm, residual), strict=True
    ):
        assert_near(actual, expected)


def test_gated_activation_matches_the_reference(random):
    x = random(3, 2 * 2500)
    assert_near(triton_kernels().activate(x), reference.activate(x))


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16], ids=str)
def test_the_reference_linear_layer_equals_a_matmul_however_it_stores_its_weights(random, rows, biased, saved_as):
    x, weight, bias = random(rows, 200), random(70, 200), random(70) if biased else None
    weight = weight.to(saved_as).to(weight.dtype)
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    for kernels in (reference, triton_kernels()):
        assert_near(kernels.linear(weight, bias)(x), expected)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_matches_the_reference(random, routing):
    x, gate = random(20, 64), random(12, 64) / 8
    bias = random(12).float() / 4 if routing.sigmoid else None
    (weights, chosen), (expected_weights, expected_chosen) = (
        k.route(x, gate, bias, routing) for k in (triton_kernels(), reference)
    )
    assert torch.equal(chosen, expected_chosen)
    assert_near(weights, expected_weights)


@pytest.mark.parametrize("tokens", [18, 70])
def test_routing_sums_every_split_of_a_wide_input(random, tokens):
    x, gate, routing = random(tokens, 1100), random(20, 1100) / 33, Routing(2)
    expected = (x.double() @ gate.double().T).softmax(dim=1).topk(2)
    weights, chosen = triton_kernels().route(x, gate, None, routing)
    assert torch.equal(chosen.long(), expected.indices)
    assert_near(weights, expected.values)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_rows_of_nan_still_pick_distinct_experts(random, routing):
    _, chosen = triton_kernels().route(random(2, 64) * torch.nan, random(12, 64), None, routing)
    assert all(len(set(row) & set(range(12))) == routing.top_k for row in chosen.tolist())


@pytest.mark.parametrize("tokens", [1, 30, 250 if not ON_GPU else 2500])
def test_expert_gemms_match_the_reference(random, tokens):
    count, width, inner = 6, 128, 80
    x, base = random(tokens, width), random(tokens, width)
    gate_up, down = random(count, 2 * inner, width) / 11, random(count, width, inner) / 9
    merit = torch.rand(tokens, count, device=DEVICE) * torch.tensor([1, 1, 0, 3, 1, 1], device=DEVICE)  # one is idle
    weights, chosen = merit.topk(3)
    arguments = x, gate_up, down, weights, chosen.int(), base
    assert_near(triton_kernels().experts(*arguments), reference.experts(*arguments))


@pytest.mark.parametrize(("tokens", "heads", "latent"), [(1, 3, 40), (19, 2, 300), (4, 600, 16)])
def test_each_head_is_projected_by_its_own_matrix_and_back(random, tokens, heads, latent):
    kernels, q, up = triton_kernels(), random(tokens, heads, 24 + 6), random(heads, 24 + 20, latent) / 5
    absorbed, out = (q.new_full((tokens, heads, width), torch.nan) for width in (latent + 6, 20))
    kernels.project_heads(q[..., :24], up[:, :24], absorbed, q[..., 24:].contiguous())
    kernels.project_heads(absorbed[..., :latent], up[:, 24:].mT, out)
    assert_near(absorbed[..., :latent], torch.einsum("thk,hkl->thl", q[..., :24].double(), up[:, :24].double()))
    assert torch.equal(absorbed[..., latent:], q[..., 24:])
    assert_near(out, torch.einsum("thl,hvl->thv", absorbed[..., :latent].double(), up[:, 24:].double()))


@pytest.mark.parametrize("tokens", [1, 12])
def test_the_ranks_that_hold_whole_experts_add_up_to_one_that_holds_them_all(random, tokens):
    x, gate_up, down = random(tokens, 64), random(7, 64, 64) / 8, random(7, 64, 32) / 6
    weights, chosen = torch.rand(tokens, 7, device=DEVICE).topk(3)
    expected = reference.experts(x, gate_up, down, weights, chosen.int())
    for kernels in (reference, triton_kernels()):
        parts = [
            kernels.experts(x, gate_up[own], down[own], weights, chosen.int(), held=Shard(7, range(7)[own])).float()
            for own in (slice(0, 2), slice(2, 3), slice(3, 7))
        ]
        assert_near(sum(parts).to(x.dtype), expected)


def test_a_token_whose_block_is_another_ranks_is_routed_unlike_padding(random):
    slots = torch.tensor([5, ELSEWHERE, PADDING], dtype=torch.int32, device=DEVICE)
    _, chosen = triton_kernels().route(random(3, 64), random(12, 64), None, Routing(2), slots)
    assert (chosen >= 0).all(dim=1).tolist() == [True, True, False]


def test_copying_rows_matches_the_reference():
    source, pairs = (
        torch.randint(2**62, (9, 1500), device=DEVICE),
        torch.tensor([[8, 0], [2, 3], [2, 1]], device=DEVICE),
    )
    ours, expected = (source.new_zeros(5, 1500) for _ in range(2))
    triton_kernels().copy_rows(source, ours, pairs)
    reference.copy_rows(source, expected, pairs)
    assert torch.equal(ours, expected) and torch.equal(ours[3], source[2])
