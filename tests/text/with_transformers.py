"""Run by test_tokenize.py in a process that has transformers, and so tokenizers 0.x."""

import json

import tokenizers
import transformers

import jaxfeed as jf
from tests.text.models import CHAT_MODEL, MODELS, TEXTS
from tests.text.test_chat import CONVERSATIONS, TEMPLATES, WITH_TOOLS


def tokens(rows, function, executor=None):
    batches = jf.from_source(rows).map(function).padded_batch(1)
    return [batch["tokens"][0].tolist() for batch in batches.iterate(executor)]


if __name__ == "__main__":
    for model in MODELS:
        auto = transformers.AutoTokenizer.from_pretrained(model)
        expected = auto(TEXTS, add_special_tokens=False)["input_ids"]
        auto(TEXTS, truncation=True, max_length=8)  # which leaves its backend set to truncate
        assert tokens(TEXTS, jf.text.tokenize(auto, allow_special=True)) == expected
        bare = tokenizers.Tokenizer.from_pretrained(model)
        expected = [each.ids for each in bare.encode_batch(TEXTS, add_special_tokens=False)]
        bare.enable_truncation(8)
        bare.enable_padding(length=8)
        executor = jf.Processes(1) if model == MODELS[0] else None
        assert tokens(TEXTS, jf.text.tokenize(bare, allow_special=True), executor) == expected
        assert bare.truncation["max_length"] == 8

    auto = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    assert auto.eos_token_id not in tokens([auto.eos_token], jf.text.tokenize(auto))[0]
    for name, template in {"own": None, **TEMPLATES}.items():
        chats = CONVERSATIONS + [WITH_TOOLS] * (name == "tools")
        expected = [
            auto.apply_chat_template(each, chat_template=template, return_dict=False)
            for each in chats
        ]
        rows = [{"messages": each} for each in chats]
        assert tokens(rows, jf.text.chat(auto, template=template, allow_special=True)) == expected
        for chat, own, theirs in zip(
            chats, tokens(rows, jf.text.chat(auto, template=template)), expected
        ):
            assert (own == theirs) == ("<|im_" not in json.dumps(chat)), name  # a spelling is text
    print(json.dumps(jf.text.tokenize(MODELS[0]).version))
