"""Chat templates, conversations and models' files that are refused."""

import functools
import io
import json

import jinja2
import pytest
import sentencepiece
import tokenizers

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.cures.test_stored_rows import cached, loaded
from tests.formats.writing import saved
from tests.text.test_masks import (
    MARKERS,
    PLAIN,
    TOKENIZER,
    WORDS,
    answer,
    in_turns,
    text,
    tokenizer_json,
    user,
)

TALK, SAID = {"messages": [user("?"), answer("A")]}, "<turn>user:?<end><turn>assistant:A<end>"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {"function": {"name": "f", "arguments": {"x": 1}}}


def texts(rows):
    return [text(row["tokens"]) for row in rows]


def chatted(rows=(TALK,), tokenizer=TOKENIZER, template=PLAIN, on_error="raise", **options):
    function = jf.text.chat(tokenizer, template=template, **options)
    return texts(jf.from_source(rows).map(function, on_error=on_error))


def case(words, given, cure, *rows):
    return pytest.param(words, given, given | cure, list(rows), id=words)


def talk(question):
    return {"messages": [user(question), answer("A")]}


def altered(normalized=False, model=(), **parts):
    described = json.loads(tokenizer_json()) | parts
    described["model"].update(model)
    for token in described["added_tokens"]:
        token["normalized"] = normalized
    return tokenizers.Tokenizer.from_str(json.dumps(described))


STRICT = {
    "rows": [talk("!"), TALK],
    "template": in_turns("{{ raise_exception('Rude') if m.content == '!' }}{{ m.content }}"),
}
SHOUTED = {
    "rows": [talk("<END>"), TALK],
    "tokenizer": altered(True, normalizer={"type": "Lowercase"}),
}
LOWER = SAID.lower()
ALWAYS_ASKS = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>"
    "{% endfor %}<bot>"
)
# Each has the advice, the options that are refused, those that the cure changes, and the texts.
CASES = [
    case(
        "transformers refuses it too. Pass another template=",
        {"template": "{{ messages.append(1) }}" + PLAIN},
        {"template": PLAIN},
        SAID,
    ),
    case(
        "Pass another template=",
        {"template": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}" + PLAIN},
        {"template": PLAIN},
        SAID,
    ),
    case("or pass another template=", {"template": "{{ 1 + 'a' }}"}, {"template": PLAIN}, SAID),
    case(
        "Give it what it needs in tools=",
        {"rows": [TALK | {"tools": TOOLS}], "template": "{{ tools[0].function.name }}" + PLAIN},
        {"tools": "tools"},
        f"f{SAID}",
    ),
    case(
        "or variables=",
        {"template": "{{ day or raise_exception('Which day?') }}" + PLAIN},
        {"variables": {"day": "Monday"}},
        f"Monday{SAID}",
    ),
    case("Remove it", {"template": "jfq00099z" + PLAIN}, {"template": PLAIN}, SAID),
    case(
        'Name it in variables={"eos_token": text}',
        {"template": ALWAYS_ASKS},
        {"variables": {"eos_token": "<end>"}},
        "<user>?<end><bot>A<end><bot>",
    ),
    case("Mend the conversation", STRICT, {"rows": [TALK, TALK]}, SAID, SAID),
    case('conversation, or pass on_error="skip"', STRICT, {"on_error": "skip"}, SAID),
    case(
        "pass allow_special=True",
        SHOUTED,
        {"allow_special": True},
        LOWER.replace("?", "<end>"),
        LOWER,
    ),
    case("Otherwise: Mend it", SHOUTED, {"rows": [talk("END")]}, LOWER.replace("?", "end")),
    case('in a map, or pass on_error="skip"', SHOUTED, {"on_error": "skip"}, LOWER),
]


@pytest.mark.parametrize(("words", "given", "cured", "rows"), CASES)
def test_the_advice_gives_the_texts(words, given, cured, rows):
    follow(words, lambda options: chatted(**options), given, cured, rows)


def test_a_document_that_spells_a_special_token():
    def tokenized(rows, on_error="raise", **options):
        function = jf.text.tokenize(altered(model={"ignore_merges": True}), **options)
        return [row["tokens"].tolist() for row in rows.map(function, on_error=on_error)]

    rows, (a, end) = jf.from_arrays(["<end>", "a"]), map(WORDS.index, ["a", "<end>"])
    refused(
        'allow_special=True. Otherwise: Mend it in a map, or pass on_error="skip"',
        lambda: tokenized(rows),
    )
    assert tokenized(rows, allow_special=True) == [[end], [a]]
    assert tokenized(rows.map(lambda words: words.replace("<end>", "a"))) == [[a], [a]]
    assert tokenized(rows, "skip") == [[a]]


def test_nested_messages_are_moved_to_the_top():
    rows = jf.from_source([{"log": TALK}])
    chat = functools.partial(jf.text.chat, TOKENIZER, template=PLAIN)
    refused("Move 'log/messages' there in a map", lambda: rows.map(chat(field="log/messages")))
    assert texts(rows.map(lambda row: row["log"]).map(chat())) == [SAID]


@pytest.mark.parametrize(
    "stage",
    [lambda path, rows: rows.map(dict, batched=True), cached, loaded],
    ids=["map", "cache", "save"],
)
def test_chat_comes_before_what_makes_columns_of_tool_calls(tmp_path, stage):
    row = {"messages": [user("?"), answer("A", tool_calls=[CALL])]}
    rows = jf.read_jsonl(saved(tmp_path / "a.jsonl", json.dumps(row)), nulls="zero")
    chat = jf.text.chat(TOKENIZER, template=PLAIN)
    refused("Put chat before any", lambda: stage(tmp_path / "a", rows).map(chat))
    assert texts(stage(tmp_path / "b", rows.map(chat))) == [
        SAID.replace("A<", 'A<call>f {"x": 1}<')
    ]


def test_jinja_is_upgraded(monkeypatch):
    def with_jinja(version):
        monkeypatch.setattr(jinja2, "__version__", version)
        return chatted()

    follow("Upgrade jinja2", with_jinja, "3.1.5", jinja2.__version__, [SAID])


def config_with(number):
    return json.dumps({"added_tokens_decoder": {number: {"content": "<image>", "special": True}}})


@pytest.mark.parametrize(
    ("words", "wrong"),
    [("Mend it", '{"a": 1,}'), ("Take both files from one model", config_with(999))],
)
def test_a_model_gets_its_own_config(tmp_path, words, wrong):
    def with_config(config):
        saved(tmp_path / "tokenizer_config.json", config)
        return chatted(tokenizer=tmp_path, template="<image>" + PLAIN)

    saved(tmp_path / "tokenizer.json", tokenizer_json(MARKERS[:-1], ()))
    follow(words, with_config, wrong, config_with(WORDS.index("<image>")), [f"<image>{SAID}"])


def test_a_model_without_a_tokenizer_json_has_its_tokenizer_loaded(tmp_path):
    def tokenized(tokenizer):
        return [row["tokens"] for row in jf.from_arrays(["ab"]).map(jf.text.tokenize(tokenizer))]

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab"]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    path = saved(tmp_path / "tokenizer.model", model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(str(path))
    follow("Load its tokenizer, and pass that", tokenized, tmp_path, pieces, [pieces.encode("ab")])
