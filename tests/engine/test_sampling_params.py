import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from disagg import LLM, SamplingParams
from disagg.config.errors import DisaggError
from tests.support.checkpoints import EOS, byte_tokenizer, random_prompt, reference_logprobs, reference_model

PROMPT = random_prompt(12)
SETTINGS = {"dtype": "float32", "num_kv_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def source(checkpoints):
    return checkpoints("llama")


@pytest.fixture(scope="module")
def llm(source):
    llm = LLM(source, **SETTINGS)
    llm._engine.executor.overlap = True
    return llm


def run(llm, **params):
    return llm.generate(PROMPT, SamplingParams(**params), use_tqdm=False)[0].outputs[0]


@torch.inference_mode()
def test_bias_and_penalties_follow_their_definitions(llm, source):
    bias = {7: 3.0, 9: 2.5, PROMPT[0]: 2.0}
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": -0.3, "presence_penalty": 0.8}
    output = run(llm, temperature=0, max_tokens=40, ignore_eos=True, logit_bias=bias, **penalties).token_ids
    expected = []
    while len(expected) < 40:
        tokens = torch.tensor([PROMPT + expected])
        logits = reference_model(source)(tokens).logits[:, -1]
        logits[0, list(bias)] += torch.tensor(list(bias.values()))
        logits = RepetitionPenaltyLogitsProcessor(1.4)(tokens, logits)[0]
        for token, count in Counter(expected).items():
            logits[token] -= -0.3 * count + 0.8
        expected.append(int(logits.argmax()))
    assert output == expected
    assert max(Counter(output).values()) > 1


def test_logprobs_are_the_models_own_whatever_the_sampler_does(llm, source):
    output = run(llm, temperature=2.0, seed=1, logprobs=4, logit_bias={3: 5.0}, repetition_penalty=1.5)
    for token, top, row in zip(
        output.token_ids, output.logprobs, reference_logprobs(source, PROMPT, output.token_ids), strict=True
    ):
        expected = {candidate: row[candidate].item() for candidate in [token, *row.topk(4).indices.tolist()]}
        assert {candidate: entry.logprob for candidate, entry in top.items()} == pytest.approx(expected, abs=1e-3)


def test_a_seed_fixes_the_reply_in_any_batch(llm):
    alone = run(llm, seed=5).token_ids
    params = [SamplingParams(seed=6), SamplingParams(top_k=3, presence_penalty=1), SamplingParams(seed=5)]
    batch = [result.outputs[0].token_ids for result in llm.generate([PROMPT] * 3, params, use_tqdm=False)]
    assert batch[2] == alone != batch[0]
    assert run(llm, ignore_eos=True).token_ids != run(llm, ignore_eos=True).token_ids


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}, {"temperature": 1e-30}], ids=str)
def test_the_narrowest_cut_is_greedy(llm, narrowest):
    assert run(llm, **narrowest).token_ids == run(llm, temperature=0).token_ids


def test_the_end_token_stops_unless_ignored_or_too_early(llm):
    eager = {"temperature": 0, "logit_bias": {EOS: 100}, "max_tokens": 6}
    ended, late, ignored = run(llm, **eager), run(llm, min_tokens=3, **eager), run(llm, ignore_eos=True, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([EOS], "", "stop")
    assert (late.token_ids.index(EOS), late.finish_reason) == (3, "stop")
    assert (ignored.token_ids, ignored.finish_reason) == ([EOS] * 6, "length")


def test_stop_tokens_and_strings(llm):
    letters = {"seed": 1, "logit_bias": dict.fromkeys(byte_tokenizer().encode("abcdefgh"), 50)}
    plain = run(llm, **letters)
    token, text = plain.token_ids[5], plain.text[7:10]
    assert run(llm, stop_token_ids=[token], **letters).token_ids == plain.token_ids[: plain.token_ids.index(token) + 1]
    stopped = run(llm, stop=text, **letters)
    assert (stopped.text, stopped.finish_reason) == (plain.text[: plain.text.index(text)], "stop")
    assert llm._engine.scheduler.cache.pool.num_held == 0


def test_no_limit_runs_to_the_end_of_the_context(source):
    llm = LLM(source, **SETTINGS | {"num_kv_blocks": 2, "max_model_len": -1})
    assert len(run(llm, max_tokens=None, ignore_eos=True).token_ids) == 32 - len(PROMPT)


def test_defaults_come_from_the_generation_config(llm, source, tmp_path):
    greedy = run(llm, temperature=0, repetition_penalty=1.5).token_ids
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    defaults = {"top_k": 1, "repetition_penalty": 1.5, "eos_token_id": [EOS, greedy[6]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    configured = LLM(tmp_path, **SETTINGS)
    assert run(configured).token_ids == greedy[: greedy.index(greedy[6]) + 1]
    overridden = run(configured, top_k=0, repetition_penalty=1.0, seed=2, ignore_eos=True)
    assert overridden.token_ids == run(llm, seed=2, ignore_eos=True).token_ids


@pytest.mark.parametrize(
    "wrong",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"stop": [""]},
        {"min_tokens": 17},
        {"logprobs": 21},
        {"logit_bias": {1: 101}},
        {"logit_bias": {999: 1}},
        {"stop_token_ids": [-1]},
    ],
    ids=str,
)
def test_a_wrong_parameter_is_named(llm, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        run(llm, **wrong)


def test_text_chat_and_progress(llm, capsys):
    tokenizer, messages = byte_tokenizer(), [{"role": "user", "content": "héllo"}]
    results = llm.generate(["one", {"prompt_token_ids": [1, 2]}], SamplingParams(seed=0))
    assert [result.prompt_token_ids for result in results] == [tokenizer.encode("one"), [1, 2]]
    assert results[0].outputs[0].text == tokenizer.decode(results[0].outputs[0].token_ids, skip_special_tokens=True)
    assert "2/2" in capsys.readouterr().err
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert llm.chat(messages, use_tqdm=False)[0].prompt_token_ids == expected


def test_one_bad_prompt_refuses_the_batch_and_leaves_nothing_behind(llm):
    with pytest.raises(DisaggError, match="maximum context length is 1024"):
        llm.generate([PROMPT, random_prompt(1024)])
    assert llm._engine.scheduler.idle


def test_an_interrupted_batch_leaves_an_engine_that_works(llm, monkeypatch):
    expected = run(llm, seed=4).token_ids

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.scheduler, "complete", interrupt)
        run(llm)
    assert run(llm, seed=4).token_ids == expected
    assert llm._engine.scheduler.cache.pool.num_held == 0
