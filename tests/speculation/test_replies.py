"""With drafts, replies are the plain ones."""

import re
import weakref

import pytest
from msgspec.structs import replace

from disagg import LLM, SamplingParams
from disagg.engine.sequence import Sequence
from disagg.protocol.sampling import Grammar
from disagg.text.constraint import Compiler
from disagg.text.grammar import compose, from_regex
from tests.support.checkpoints import EOS, VOCAB, random_prompt
from tests.support.devices import ON_GPU, triton_kernels
from tests.support.drafters import Drafters
from tests.support.graphs import replay_graphs

FEW = dict.fromkeys(range(65, 69), 30.0)  # tokens that make n-grams recur
WARM = {"temperature": 3.0, "seed": 5, "max_tokens": 24, "ignore_eos": True, "logprobs": 2}
PARAMS = [
    WARM,
    WARM | {"temperature": 0, "logit_bias": FEW},
    WARM | {"temperature": 0},
    WARM | {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": 0.5, "top_k": 100, "top_p": 0.95},
    WARM | {"logit_bias": FEW, "frequency_penalty": 2.0},
    WARM | {"stop_token_ids": list(range(0, VOCAB, 5)), "min_tokens": 9},
    WARM | {"stop": list("aeiouAEIOU0123456789")},
    WARM | {"max_tokens": 2},
]
PROMPTS = [random_prompt(length) for length in (1, 16, 33, 7, 40, 8, 20, 3)]


def start(source, config=None, **settings):
    settings = {"num_kv_blocks": 64, "max_num_batched_tokens": 32, "max_num_seqs": 8, "max_model_len": 100} | settings
    return LLM(source, dtype="float32", speculative_config=config, **settings)


def replies(llm, prompts=PROMPTS, params=PARAMS):
    results = llm.generate(prompts, [SamplingParams(**fields) for fields in params], use_tqdm=False)
    assert llm._engine.scheduler.cache.pool.num_held == 0
    return [result.outputs[0] for result in results]


def assert_same(outputs, expected, tolerance=1e-3):
    for ours, plain in zip(outputs, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
        for token, top, other in zip(ours.token_ids, ours.logprobs, plain.logprobs, strict=True):
            assert top[token].logprob == pytest.approx(other[token].logprob, abs=tolerance)


def assert_some_held(llm):
    assert min(llm._engine.scheduler.draft_length.drafts[result] for result in ("accepted", "rejected")) > 0


@pytest.mark.parametrize("method", [*Drafters.METHODS, "mtp-hybrid", "ngram-hybrid"])
def test_drafts_change_no_reply_with_chunks_hits_preemption_and_every_parameter(drafters, method):
    expected, llm = replies(start(drafters(method)[0])), start(*drafters(method), num_kv_blocks=30, block_size=4)
    for llm._engine.executor.overlap in (False, True):
        assert_same(replies(llm), expected)
    assert_some_held(llm)
    assert_same(replies(llm, PROMPTS[3:4] * 6, PARAMS[3:4] * 6), expected[3:4] * 6)
    scheduler = llm._engine.scheduler
    assert scheduler.preemptions and {"stop", "length"} == {output.finish_reason for output in expected}
    assert_same(replies(llm, PROMPTS[4:5] * 2, PARAMS[4:5] * 2), expected[4:5] * 2)
    assert_same(replies(llm, PROMPTS[4:5], PARAMS[4:5]), expected[4:5])
    assert (
        scheduler.prompt_tokens["cached"] or scheduler.cache.layout.state_bytes
    )  # which saves none for such short prompts


@pytest.mark.parametrize("limits", [{"max_num_seqs": 1}, {"max_num_batched_tokens": 2}, {"block_size": 1}], ids=str)
@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_drafts_change_no_reply_under_tight_limits_and_up_to_the_last_position(drafters, method, limits):
    llm, params = start(*drafters(method), max_model_len=24, **limits), [WARM | {"max_tokens": None}]
    assert_same(
        replies(llm, PROMPTS[3:4], params),
        replies(start(drafters(method)[0]), PROMPTS[3:4], [WARM | {"max_tokens": 17}]),
    )
    assert_some_held(llm)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_grammar_holds_inside_a_verify_step_and_after_steps_that_were_void(drafters, method):
    pattern, texts = "([a-z]{3}[ -~]{4}){5}", []
    for llm in (start(drafters(method)[0]), start(*drafters(method))):
        engine, tokenizer = llm._engine, llm._tokenizer
        grammar = Grammar(compose(tokenizer, from_regex(pattern), None, "never"), tokenizer.digest)
        params = [SamplingParams(temperature=3.0, seed=seed, max_tokens=50, presence_penalty=-2) for seed in range(4)]
        sequences = [Sequence("", replace(llm._card.job([1], each), grammar=grammar)) for each in params]
        for sequence in sequences:
            sequence.constraint = Compiler(tokenizer, VOCAB, [EOS]).compile(grammar, [])
            engine.scheduler.submit(sequence)
        for _ in range(5):
            engine.step()
        engine.executor.execute(engine.scheduler.schedule())
        engine.executor.abandon()
        assert not engine.scheduler.fail()
        while not engine.scheduler.idle:
            engine.step()
        texts.append([tokenizer.decode(sequence.tokens[1:-1]) for sequence in sequences])
    assert texts[0] == texts[1] and all(re.fullmatch(pattern, text) for text in texts[1])
    assert_some_held(llm)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "dflash"])
def test_a_kvarn4_targets_tiles_hold_accepted_tokens_only(drafters, method):
    """They are those of a plain run, but for a value on the edge between two codes."""
    settings = {"kv_cache_dtype": "kvarn4", "max_model_len": 600, "max_num_batched_tokens": 256}
    prompts = [random_prompt(length) for length in (120, 247, 248, 249, 250)]
    plain, llm = start(drafters(method)[0], **settings), start(*drafters(method), **settings)
    params, pools = [WARM | {"logit_bias": FEW if method == "ngram" else {}}] * 5, []
    for each in (plain, llm):
        tiles, scheduler, emit = {}, each._engine.scheduler, each._engine.scheduler._emit

        def keep_tile(sequence, *outcome, tiles=tiles, each=each, emit=emit):
            if sequence.kv.computed == 260:
                tiles[sequence.id] = each._engine.runner.storages[0].tensor[sequence.kv.tables[0][8], 0].clone()
            return emit(sequence, *outcome)

        scheduler._emit = keep_tile
        pools.append((replies(each, prompts, params), tiles))
    assert_same(pools[1][0], pools[0][0], tolerance=0.1)
    assert len(pools[0][1]) == 4 and all(
        (pools[1][1][name] != tile).float().mean() < 1e-3 for name, tile in pools[0][1].items()
    )
    assert_some_held(llm)


def test_an_engine_that_drafts_frees_its_pool_as_soon_as_it_is_dropped(drafters):
    llm = start(*drafters("eagle3"))
    replies(llm, PROMPTS[:1], PARAMS[:1])
    storage = weakref.ref(llm._engine.runner.storages[0])
    del llm
    assert storage() is None


def test_a_16_bit_target_works_with_an_fp8_drafter(drafters):
    """In 16 bits a step's size shows in the rounding, so the reply is judged by the plain model's own scores."""
    source, config = drafters("draft_model", kv_cache_dtype="fp8")
    llm, plain = (LLM(source, dtype="float16", num_kv_blocks=64, speculative_config=each) for each in (config, None))
    assert_same(replies(llm, PROMPTS[:2], PARAMS[:1] * 2), replies(plain, PROMPTS[:2], PARAMS[:1] * 2), tolerance=0.05)
    assert [(group.dtype, group.format) for group in llm._engine.executor.identity.layouts] == [
        ("float16", "plain"),
        ("float16", "fp8"),
    ]
    assert_some_held(llm)


@pytest.mark.parametrize(
    "case", ["mtp", *(pytest.param(c, marks=pytest.mark.slow) for c in ("dflash-windowed", "eagle3", "mtp-hybrid"))]
)
def test_verifying_and_drafting_run_in_graphs_on_the_triton_kernels(drafters, case, monkeypatch):
    params = [WARM | {"max_tokens": 6}] * 2
    expected = replies(start(drafters(case)[0]), PROMPTS[::3][:2], params)
    if not ON_GPU:
        kernels = triton_kernels()
        for module in ("startup.build", "speculation.proposer"):
            monkeypatch.setattr(f"disagg.engine.{module}.kernels_for", lambda device, kv_format: kernels)
        monkeypatch.setattr("disagg.engine.startup.build.warm_up", lambda runner: None)
    llm = start(*drafters(case), max_num_seqs=2)
    replay_graphs(llm._engine, monkeypatch)
    assert_same(replies(llm, PROMPTS[::3][:2], params), expected)
    target, _, drafter = llm._engine.runner.forwards
    assert target.steps["eager"] <= 1 < target.steps["graph"] and drafter.steps["graph"] > drafter.steps["eager"] == 0
