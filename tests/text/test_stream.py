from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from disagg.protocol.sampling import Job, SamplingParams
from disagg.text.chat import ChatTemplate
from disagg.text.stream import StopStrings, TextStream
from disagg.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL

quick = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: a start token, spaces as a mark that the first word drops, and bytes for the rest."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    backend = Backend(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder, template = tmp_path_factory.mktemp("sentencepiece"), "<s>{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, sentencepiece):
    source = SMOL if request.param == "byte-level" else sentencepiece
    return Tokenizer(source), AutoTokenizer.from_pretrained(source)


def stream(tokenizer, prompt, output):
    text = TextStream(tokenizer, Job(prompt=prompt, params=SamplingParams()))
    return [text.push(token, "length" if i == len(output) - 1 else None)[0] for i, token in enumerate(output)]


@quick
@given(start=st.text("ab é語😀", min_size=1), rest=st.text("ab é語😀\n", min_size=1))
def test_streamed_text_joins_to_the_decoded_reply_with_no_half_character(pair, start, rest):
    ours, theirs = pair
    prompt, output = theirs.encode(start), theirs.encode(rest, add_special_tokens=False)
    assert ours.encode(start) == prompt
    whole, before = (theirs.decode(tokens, skip_special_tokens=True) for tokens in (prompt + output, prompt))
    pieces = stream(ours, prompt, output)
    assert "".join(pieces) == whole[len(before) :]
    assert not any("\ufffd" in piece for piece in pieces)


def test_a_word_keeps_its_leading_space_after_tokens_that_have_no_text(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    start, a, b = tokenizer.encode("a b")
    assert stream(tokenizer, [start, a], [start, 9999, b]) == ["", "", " b"]
    assert tokenizer.spell(b) == " b"


def test_a_chat_prompt_has_exactly_one_start_token(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    text = ChatTemplate(tokenizer).render([{"role": "user", "content": "a"}])
    assert text == "<s>a" and [tokenizer.encode(text, add).count(0) for add in (False, True)] == [1, 1]


@pytest.mark.parametrize("cut", range(1, 4))
def test_a_character_cut_by_the_replys_end_is_dropped_and_one_begun_in_the_prompt_is_finished(pair, cut):
    ours, theirs = pair
    start, tokens = theirs.encode("a"), theirs.encode("a\U0001d11eb")[len(theirs.encode("a")) :]
    cut = min(cut, len(tokens) - 2)
    assert b"".join(map(ours.bytes_of, tokens)) == "\U0001d11eb".encode()
    assert "".join(stream(ours, start, tokens[:cut])) == ""
    assert "".join(stream(ours, start + tokens[:cut], tokens[cut:])) == "\U0001d11eb"


@quick
@given(
    pieces=st.lists(st.text("abc", max_size=4), min_size=1),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_a_stop_string_cuts_at_the_same_place_however_the_text_arrives(pieces, stops, include):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if matched := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(map(len, matched))]
            break
    watcher, sent = StopStrings(stops, include), ""
    for index, piece in enumerate(pieces):
        text, stopped = watcher.push(piece, may_stop=True, last=index == len(pieces) - 1)
        sent += text
        if stopped:
            break
    assert (sent, stopped) == (expected, bool(matched))


def test_a_long_stop_string_that_is_nearly_matched_costs_about_one_look_up_for_each_character(monkeypatch):
    watcher, sent = StopStrings(["a" * 4000 + f"{index:096}" for index in range(64)], False), ""
    monkeypatch.setattr(watcher, "_begins_one", look_up := Mock(wraps=watcher._begins_one))
    for text in "a" * 6000 + "b":
        sent += watcher.push(text, may_stop=True, last=False)[0]
    assert sent == "a" * 6000 + "b" and look_up.call_count <= 2 * len(sent)
