"""The checkpoints that a router names, against the prompts that really follow."""

import pytest

from disagg.protocol.card import ModelCard
from disagg.protocol.sampling import SamplingParams
from disagg.router.model import ServedModel
from disagg.router.request import Conversation, Request
from disagg.text.chat import ChatTemplate
from disagg.text.tokenizer import Tokenizer
from tests.support import templates
from tests.support.checkpoints import byte_tokenizer

CARD = ModelCard(source="m", revision=None, vocab_size=320, max_model_len=2**16, eos_token_ids=(), sampling_defaults={})
SYSTEM, TOOL = {"role": "system", "content": "Be brief. " * 30}, {"name": "save", "parameters": {"type": "object"}}
REPLY = {"role": "assistant", "content": "Yes.", "reasoning_content": "Let me see."}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(str(folder))


@pytest.mark.parametrize(
    "name", [name for name in templates.ALL if name.lower().startswith(("qwen", "hermes", "meta"))]
)
def test_the_next_turn_and_other_conversations_share_the_prompt_up_to_its_checkpoints(tokenizer, name):
    model = ServedModel("m", CARD, tokenizer, ChatTemplate(tokenizer, templates.source(name)), frozenset(), True)

    def job(*messages):
        chat = Conversation([SYSTEM, *messages], [TOOL], tool_mode="required")
        return model.prepare(Request(chat, SamplingParams())).prompts[0].job

    first, other, second = job(user("Why?")), job(user("How so?")), job(user("Why?"), REPLY, user("And then?"))
    system_end, messages_end = first.checkpoints
    assert first.prompt[:system_end] == other.prompt[:system_end]
    assert tokenizer.decode(first.prompt[system_end:]).startswith("Why?")
    assert first.prompt[:messages_end] == second.prompt[:messages_end]
    assert "Why?" in tokenizer.decode(first.prompt[:messages_end]) and messages_end < len(first.prompt)
    assert [len(second.prompt) - end for end in second.checkpoints] == [len(first.prompt) - messages_end]
