import itertools

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from disagg.engine.sampler import noise_keys
from disagg.kernels import reference
from disagg.kernels.interface import SamplingTensors
from disagg.protocol.sampling import NO_TOKEN
from tests.support.devices import DEVICE, DTYPES, ON_GPU, triton_kernels


def draw(kernels, logits, settings):
    """`settings` has (temperature, top_k, top_p, min_p) for each row."""
    temperature, top_k, top_p, min_p = (torch.tensor(column).float() for column in zip(*settings, strict=True))
    keys = torch.from_numpy(noise_keys(np.full(len(logits), 7, np.uint64), np.arange(len(logits))))
    knobs = SamplingTensors(*(knob.to(logits.device) for knob in (temperature, top_k.int(), top_p, min_p, keys)))
    out = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    kernels.sample(logits, knobs, out)
    return out.cpu()


@pytest.mark.parametrize("spread", [0.3, 3.0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_draws_the_same_tokens_as_the_reference(dtype, spread):
    torch.manual_seed(0)
    settings = list(itertools.product([0.7, 1.5], [0, 1, 40], [1.0, 0.9, 0.05], [0.0, 0.1]))
    settings = [(0.0, 0, 1.0, 0.0), *settings * (8 if ON_GPU else 1)]
    logits = (torch.randn(len(settings), 128256 if ON_GPU else 9001) * spread).to(DEVICE, getattr(torch, dtype))
    logits[:, 5:50] = -torch.inf
    assert torch.equal(draw(triton_kernels(), logits, settings), draw(reference, logits, settings))


def test_a_greedy_tie_takes_the_first_token_and_a_row_with_no_finite_maximum_gives_none():
    logits = torch.zeros(6, 100, device=DEVICE)
    logits[0, [70, 30]] = 5.0
    logits[1, 3], logits[2, 4], logits[3] = torch.nan, torch.inf, -torch.inf
    logits[5, 2:] = -torch.inf  # fewer are possible than top-k asks for
    settings = [(0.0, 0, 1.0, 0.0), *[(1.0, 5, 0.5, 0.0)] * 5]
    tokens = draw(reference, logits, settings)
    assert tokens[:4].tolist() == [30, NO_TOKEN, NO_TOKEN, NO_TOKEN]
    assert torch.equal(draw(triton_kernels(), logits, settings), tokens)


@pytest.mark.parametrize("setting", [(1.0, 0, 1.0, 0.0), (0.6, 6, 0.9, 0.0), (1.7, 0, 0.8, 0.2), (1.0, 4, 1.0, 0.0)])
def test_sampled_frequencies_follow_transformers_distribution(setting):
    torch.manual_seed(1)
    logits, draws = torch.randn(1, 24) * 1.5, 100_000
    temperature, top_k, top_p, min_p = setting
    scores = logits / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 24), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores.softmax(dim=-1)[0] * draws
    seen = draw(reference, logits.expand(draws, -1), [setting] * draws).bincount(minlength=24)
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt()).all()
