"""Comparing a quantised checkpoint with the plain one in its folder `reference`."""

from unittest.mock import patch

import torch

from disagg import LLM, SamplingParams
from disagg.kernels import twins
from disagg.kernels.packed import Packed
from disagg.models.config import ModelConfig, ModelFiles
from disagg.models.experts import Experts
from disagg.models.families import FAMILIES
from disagg.models.group import Group, own_size
from disagg.models.layers import Builder
from disagg.models.loading import open_weights
from disagg.protocol.settings import EngineSettings
from tests.support.checkpoints import assert_greedy_matches, random_prompt

SMALL = {"dtype": "float32", "num_kv_blocks": 64, "max_num_seqs": 4, "max_num_batched_tokens": 48}


def start(folder, **settings):
    return LLM(folder, **SMALL | {"quantize_activations": "never"} | settings)


def generate(llm, lengths=(1, 60), max_tokens=5):
    """For each prompt: itself, its greedy tokens, and their logprobs."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for result in llm.generate([random_prompt(length) for length in lengths], params, use_tqdm=False):
        output = result.outputs[0]
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        yield result.prompt_token_ids, output.token_ids, logprobs


def assert_matches(folder, llm=None, **lengths):
    for reply in generate(llm or start(folder), **lengths):
        assert_greedy_matches(str(folder / "reference"), *reply)


def held(folder, rank=0, ranks=1, **settings):
    """A rank's weights, and each of its matrices as `[in, out]`, from the product with an identity."""
    config, matrices = ModelConfig(ModelFiles(str(folder)), list(FAMILIES)), []
    settings = EngineSettings(**{"quantize_activations": "never"} | settings)
    weights, make_experts = open_weights(config, settings, torch.float32, torch.device("cpu")), Experts.__init__
    weights.group = Group(rank, ranks)

    class Watching(Builder):
        def _product(self, inputs, *arguments):
            product = super()._product(inputs, *arguments)
            matrices.append(product(torch.eye(own_size(inputs))))
            return product

        def matrix(self, *arguments):
            matrices.append(super().matrix(*arguments))
            return matrices[-1]

    def watch_experts(self, *arguments, **options):
        make_experts(self, *arguments, **options)
        inputs = self.gate.shape[1]
        for stack in (self.gate_up, self.down):
            product = twins.packed_linear if isinstance(stack, Packed) else twins.linear
            matrices.extend(product(stack[expert])(torch.eye(inputs)) for expert in range(len(self.gate)))
            inputs = matrices[-1].shape[1] // 2

    with patch.object(Experts, "__init__", watch_experts):
        FAMILIES[config.family](config.values, Watching(weights, twins, "plain", 16, 8))
    return weights, matrices


def assert_same_matrices(folder, ranks):
    for rank in range(ranks):
        (packed, ours), (plain, theirs) = (held(each, rank, ranks) for each in (folder, folder / "reference"))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        assert packed.taken_bytes < 0.7 * plain.taken_bytes


def assert_sized_from_the_config(folder):
    """Which is all that made-up weights and `disagg doctor` go by."""
    assert held(folder, load_format="dummy")[0].taken_bytes == held(folder)[0].taken_bytes
