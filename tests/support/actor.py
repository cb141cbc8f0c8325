"""A checkpoint that plays a part, so that clients can be tested with no field that steers the model.

It is a real Llama whose layers add nothing, so that each token decides the next. Its chat template ends the prompt with
the last cue, such as `[weather]`, that a user or a tool has written, and each cue leads into the lines of one script.
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.faulty import POISON

CITY = {"city": "Zürich"}
PATCH = '*** Begin Patch\n*** Add File: a.txt\n+say "hi"\n*** End Patch'


def _call(name, arguments, cut_at, before=""):
    """A call as two tokens. They meet inside a string, where no grammar has an opinion."""
    text = (
        f"{before}<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )
    head, middle, tail = text.rpartition(cut_at)
    return [head, middle + tail]


# Each line is one token, and no two may be the same.
SCRIPTS = {
    "[hello]": ["Hello", " there", ", friend."],
    "[weather]": ["<think>\nI need", *_call("weather", CITY, "rich", " a tool.\n</think>\n\nLet me look.\n")],
    "[answer]": ["<think>\nNow I", " know.\n</think>\n\nIt is", " sunny."],
    "[both]": [*_call("weather", {"city": "Oslo"}, "lo"), *_call("weather", {"city": "Lima"}, "ma", "\n")],
    "[report]": ['{"city": "Zür', 'ich", "degrees": 21}'],
    "[result]": _call("final_result", CITY | {"degrees": 21}, "ürich"),
    "[patch]": _call("apply_patch", {"input": PATCH}, "Add File"),
    "[goal]": _call("goals__create", {"aim": "win"}, 'in"'),
    "[garbled]": ['<tool_call>\n{"name": "weather", "arguments": {"city": Bern', "}}\n</tool_call>"],
    "[exec]": _call("exec_command", {"cmd": "cat note.txt"}, "note"),
    "[read]": _call("Read", {"file_path": "note.txt"}, "txt"),
    "[count]": [" one", " two", " three", " four", " five", " six", " seven"],  # and round again
}

TEMPLATE = (
    "{% set ns = namespace(cue='[hello]') %}"
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|endoftext|>"
    f"{{% for cue in {list(SCRIPTS)} if m.role != 'assistant' and cue in m.content %}}"
    "{% set ns.cue = cue %}{% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ ns.cue }}{% endif %}"
)


def save_actor(folder, max_model_len=4096):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = {line: to_bytes.pre_tokenize_str(line)[0][0] for lines in SCRIPTS.values() for line in lines}
    assert len(spelled) == sum(map(len, SCRIPTS.values()))
    # With no merges, text is tokenised byte by byte, and only the model writes a line as one token.
    unused = [f"?{token}" for token in range(256, POISON + 1)]  # a fleet's workers fail on that token
    entries = [*sorted(to_bytes.alphabet()), *unused, *spelled.values()]
    vocabulary = {entry: token for token, entry in enumerate(entries)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
    backend.add_tokens(list(SCRIPTS))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=TEMPLATE)
    end, successors = tokenizer.eos_token_id, {}
    for cue, lines in SCRIPTS.items():
        tokens = [vocabulary[spelled[line]] for line in lines]
        last = tokens[0] if cue == "[count]" else end
        successors |= zip([tokenizer.convert_tokens_to_ids(cue), *tokens], [*tokens, last], strict=True)
    shape = {
        "hidden_size": 64,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 16,
    }
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=end, max_position_embeddings=max_model_len, **shape)
    model = LlamaForCausalLM(config).requires_grad_(False)
    layer, embedding, head = model.model.layers[0], model.model.embed_tokens.weight, model.lm_head.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, embedding, head):
        weight.zero_()
    embedding[:, 0], head[end, 0] = 1, 10  # any other token ends the reply
    for dimension, (token, successor) in enumerate(successors.items(), 1):
        embedding[token], head[successor, dimension] = torch.eye(64)[dimension], 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
