"""Grammars and prompt logprobs in the engine, also with steps that overlap as they do on a GPU."""

import re

import pytest
from msgspec.structs import replace

from disagg.config.settings import EngineSettings
from disagg.engine.engine import Engine
from disagg.engine.sequence import Sequence
from disagg.engine.startup.build import load_model
from disagg.protocol.sampling import Grammar, SamplingParams
from disagg.text.constraint import Compiler
from disagg.text.grammar import compose, from_regex
from disagg.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, VOCAB, random_prompt, reference_logprobs

PATTERN = "(a[0-4]{2}|b[5-9]{3}){4}"


@pytest.fixture(scope="module")
def setup(checkpoints):
    settings = EngineSettings(
        dtype="float32", num_kv_blocks=8, max_model_len=128, max_num_batched_tokens=24, max_num_seqs=5
    )
    loaded, tokenizer = load_model(checkpoints("llama"), settings), Tokenizer(checkpoints("llama"))
    compiler = Compiler(tokenizer, VOCAB, [EOS])

    def compile_now(sequence):
        if sequence.grammar and not sequence.constraint:
            sequence.constraint = compiler.compile(sequence.grammar, sequence.tokens[sequence.prompt_len :])

    engine = Engine(loaded.executor, lambda: loaded.scheduler(on_admit=compile_now))
    return engine, tokenizer, Grammar(compose(tokenizer, from_regex(PATTERN), None, "never"), tokenizer.digest)


def run(engine, jobs, overlap, failing_step=None):
    engine.reset()
    engine.executor.overlap, outputs = overlap, {Sequence(str(index), job): [] for index, job in enumerate(jobs)}
    for sequence in outputs:
        engine.scheduler.submit(sequence)
    steps = 0
    while not engine.scheduler.idle:
        for output in engine.step():
            outputs[output.sequence].append(output)
        if (steps := steps + 1) == failing_step:
            engine.executor.abandon()
            assert not engine.scheduler.fail()
    return list(outputs.values())


def test_masks_follow_tokens_that_the_host_has_not_read_and_steps_that_were_void(setup):
    engine, tokenizer, grammar = setup
    params = [SamplingParams(seed=i, max_tokens=30, top_p=0.9, frequency_penalty=i % 3 / 4) for i in range(8)]
    jobs = [engine.card.job(random_prompt(5 + 4 * i), each) for i, each in enumerate(params)]
    jobs = [replace(job, grammar=grammar) if i % 4 else job for i, job in enumerate(jobs)]
    plain, *others = [
        [[output.sample.token for output in outputs] for outputs in run(engine, jobs, *way)]
        for way in ((False,), (True,), (True, 9))
    ]
    assert others == [plain, plain]
    matches = [bool(re.fullmatch(PATTERN, tokenizer.decode(tokens[:-1]))) for tokens in plain]
    assert matches == [job.grammar is not None for job in jobs]


def test_a_grammar_for_another_tokenizer_fails_alone(setup):
    engine, _, grammar = setup
    job = engine.card.job([1], SamplingParams(max_tokens=3, ignore_eos=True))
    results = run(engine, [replace(job, grammar=replace(grammar, vocabulary="other")), job], overlap=True)
    assert [outputs[-1].finish_reason for outputs in results] == ["error", "length"]


@pytest.mark.parametrize("way", [(False,), (True,), (True, 2)])
def test_prompt_logprobs_are_transformers_in_any_chunks(setup, checkpoints, way):
    engine, prompts = setup[0], [random_prompt(length) for length in (1, 2, 25, 70, 70, 48)]
    jobs = [
        replace(engine.card.job(prompt, SamplingParams(max_tokens=2, seed=0, ignore_eos=True)), prompt_logprobs=2)
        for prompt in prompts
    ]
    for prompt, (first, second) in zip(prompts, run(engine, jobs, *way), strict=True):
        expected = reference_logprobs(checkpoints("llama"), prompt[:1], [*prompt[1:], 0])[:-1]
        scores = first.sample.prompt_logprobs
        own = [row[token].item() for row, token in zip(expected, prompt[1:], strict=True)]
        assert [score.chosen for score in scores] == pytest.approx(own, abs=1e-3)
        assert [[token for token, _ in score.top] for score in scores] == expected.topk(2).indices.tolist()
        assert second.sample.prompt_logprobs is None
