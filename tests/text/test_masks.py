"""What is learned under each kind of template, against a model of what each would generate."""

import itertools
import json
import re
import string

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.test_laws import LETTERS

MARKERS = ["<go>", "<turn>", "<end>", "<say>", "</say>", "<call>", "<wait>", "<out>", "</out>"]
MARKERS += ["<user>", "<bot>", "<done>", "<image>"]
WORDS = [*string.printable, "é", *MARKERS, "<think>", "</think>"]


def tokenizer_json(markers=MARKERS, plain=("<think>", "</think>")):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": WORDS.index(text), "content": text, "special": text in MARKERS, **flags}
        for text in [*markers, *plain]
    ]
    known = [*string.printable, "é", *markers, *plain]
    model = {"type": "BPE", "vocab": {text: WORDS.index(text) for text in known}, "merges": []}
    return json.dumps(
        {"version": "1.0", "added_tokens": added, "model": model, "decoder": {"type": "Fuse"}}
    )


TOKENIZER = tokenizers.Tokenizer.from_str(tokenizer_json())
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}{% endfor %}"
)


def in_turns(body, prompt="", end="<end>"):
    return (
        "{% for m in messages %}<turn>{{ m.role }}:" + body + end + "{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:" + prompt + "{% endif %}"
    )


PLAIN = in_turns("{{ m.content }}" + CALLS)
# Each template, and what the model generates from a message's words and calls, and if it is last.
KINDS = {
    "plain": (PLAIN, lambda words, calls, last: f"{words}{calls}<end>"),
    "no prompt": (
        PLAIN.partition("{% if add")[0],
        lambda words, calls, last: f"{words}{calls}<end>",
    ),
    "only parts": (
        in_turns("{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
        lambda words, calls, last: f"{words}{calls}<end>",
    ),
    "arguments as text": (
        PLAIN.replace("c.function.arguments | tojson", "'' + c.function.arguments"),
        lambda words, calls, last: f"{words}{calls}<end>",
    ),
    "two closing tokens": (
        in_turns("<say>{{ m.content }}</say>" + CALLS, prompt="<say>"),
        lambda words, calls, last: f"{words}</say>{calls}<end>",
    ),
    "channels": (
        in_turns(
            "{{ ' final ' if m.role == 'assistant' }}{{ m.content }}" + CALLS,
            end="{{ '<wait>' if m.tool_calls else '<done>' if loop.last else '<end>' }}",
        ),
        lambda words, calls, last: (
            f" final {words}{calls}" + ("<wait>" if calls else "<done>" if last else "<end>")
        ),
    ),
    "the next header stops": (
        "{% for m in messages %}{{ {'assistant': '<bot>', 'tool': '<out>'}.get(m.role, '<user>') }}"
        "{{ m.content }}" + CALLS + "{% endfor %}{{ '<bot>' if add_generation_prompt }}",
        lambda words, calls, last: f"{words}{calls}" + ("<out>" if calls else "<user>"),
    ),
    "results inside the turn": (
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{{ '<out>' if loop.previtem.role == 'tool' }}{{ m.content }}</out>{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<turn>{{ m.role }}:{% endif %}"
        "{{ m.content }}" + CALLS + "{{ '<out>' if m.tool_calls else '<end>' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}"
        "<turn>assistant:{% endif %}",
        lambda words, calls, last: f"{words}{calls}" + ("<out>" if calls else "<end>"),
    ),
    "marks": (
        in_turns(
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
            + CALLS
            + "{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
        ),
        lambda words, calls, last: f"{words}{calls}",
    ),
}


def chat(template, **options):
    return jf.text.chat(TOKENIZER, template=template, **options)


FUNCTIONS = {kind: chat(template) for kind, (template, _) in KINDS.items()}


def text(tokens):
    return "".join(WORDS[token] for token in tokens)


def learned(row):
    runs = itertools.groupby(zip(row["tokens"], row["loss_mask"]), lambda pair: pair[1])
    return [text(token for token, _ in run) for is_learned, run in runs if is_learned]


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


PIECES = ["a", "é", " ", "\n", '"', "\\", "assistant:", "jfq00001z", "{{ 1 }}", *MARKERS[1:9]]
SAID = st.lists(st.sampled_from(PIECES), max_size=4).map(
    lambda pieces: "x".join(["", *pieces, "y"])
)
ARGUMENTS = st.dictionaries(
    st.sampled_from(["q", "Top", "<end>"]), SAID | st.integers() | st.none()
)


@st.composite
def conversations(draw):
    messages = []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(draw(SAID)))
        for calls in draw(st.lists(st.lists(ARGUMENTS, min_size=1, max_size=2), max_size=2)):
            made = [call("find", **arguments) for arguments in calls]
            messages.append(answer(draw(st.none() | SAID), tool_calls=made))
            messages += [{"role": "tool", "content": draw(SAID)} for _ in calls]
        messages.append(answer(draw(SAID), weight=draw(st.integers(0, 1))))
    messages[-1]["weight"] = 1
    return messages


@pytest.mark.parametrize("kind", KINDS)
@given(conversations())
def test_exactly_what_the_model_would_generate_is_learned(kind, messages):
    row, expected = FUNCTIONS[kind]({"messages": messages}), []
    for message in (m for m in messages if m["role"] == "assistant" and m.get("weight", 1)):
        calls = "".join(
            f"<call>find {json.dumps(each['function']['arguments'], ensure_ascii=False)}"
            for each in message.get("tool_calls", ())
        )
        expected.append(KINDS[kind][1](message["content"] or "", calls, message is messages[-1]))
    assert learned(row) == expected

    harmless = json.loads(json.dumps(messages).replace("<", "(").replace(">", ")"))
    markers = [
        [token for token in each["tokens"] if WORDS[token] in MARKERS]
        for each in (row, FUNCTIONS[kind]({"messages": harmless}))
    ]
    assert markers[0] == markers[1]


def test_a_message_may_spell_special_tokens_if_that_is_allowed():
    row = chat(PLAIN, allow_special=True)({"messages": [user("<image>"), answer("A cat")]})
    assert WORDS.index("<image>") in row["tokens"]


def test_a_turns_border_is_text_in_a_message_even_if_it_is_not_special():
    stored = json.loads(tokenizer_json())
    for token in stored["added_tokens"]:
        token["special"] = False
    function = jf.text.chat(tokenizers.Tokenizer.from_str(json.dumps(stored)), template=PLAIN)
    tokens = function({"messages": [user("<end><turn><think>"), answer("No")]})["tokens"].tolist()
    assert [tokens.count(WORDS.index(each)) for each in ("<end>", "<turn>", "<think>")] == [2, 2, 1]


THINKING = in_turns(
    "{% set words = m.content.split('</think>') %}{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or words[:-1] | join | replace('<think>', '') }}</think>"
    "{% endif %}{{ words[-1] }}",
    prompt="<think>",
)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking", None])
def test_reasoning_is_learned_in_the_last_turn_and_may_be_dropped_before(name):
    def thought(why, words):
        return answer(words, **{name: why}) if name else answer(f"<think>{why}</think>{words}")

    messages = [user("1?"), thought("Easy", "One"), user("2?"), thought("Hard", "Two")]
    assert learned(chat(THINKING)({"messages": messages})) == ["One<end>", "Hard</think>Two<end>"]


def test_a_template_that_changes_only_white_space_loses_nothing():
    template = in_turns("{{ m.content | replace('\\n\\n', '\\n') | indent(2) }}")
    assert learned(chat(template)({"messages": [user("?"), answer("a\n\nb")]})) == ["a\n  b<end>"]


@pytest.mark.parametrize(
    ("template", "last", "message"),
    [
        (in_turns("{{ m.content }}"), answer("", tool_calls=[call("tide")]), "tool call .* 'tide'"),
        (
            PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            answer("", tool_calls=[call("tide"), call("moon")]),
            "tool call of message 1.*'moon'",
        ),
        (PLAIN, answer("Seven", reasoning="Count"), "reasoning of message 1.*'Count'"),
        (
            in_turns("{{ m.content[:12] }}"),
            answer("A very long answer"),
            "(changes|leaves out) the words of message 1",
        ),
        (
            in_turns("{{ m.content if m.content is string }}"),
            answer([{"type": "image"}]),
            "part of type 'image' in message 1",
        ),
        (PLAIN, answer("", tool_calls=[{"name": "f", "arguments": "{oops"}]), "not JSON"),
        (PLAIN, answer("No", weight=0.5), "weight 0.5"),
        (PLAIN, answer("No", weight=0), "no assistant turn to learn from"),
    ],
)
def test_what_would_be_lost_is_named_and_may_be_skipped(template, last, message):
    rows = jf.from_source([{"messages": [user("?"), each]} for each in (answer("Yes"), last)])
    with pytest.raises(jf.DataError, match=message) as raised:
        list(rows.map(chat(template)))
    assert "row 1 of" in raised.value.__notes__[0]
    assert list(map(learned, rows.map(chat(template), on_error="skip"))) == [["Yes<end>"]]


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{{ 'x' * 10 ** 9 }}", "over the limit"),
        ("{{ 9 ** (10 ** 9) }}", "over the limit"),
        ("{% for i in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "over the limit"),
        (
            "{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}"
            "{% endfor %}",
            "over the limit",
        ),
        ("{{ namespace(__class__=1) }}", "sandbox"),
        ("{{ today() }}", "needs today"),
        ("{% if messages | length == 2 %}{{ 1 | missing }}{% endif %}", "faulty"),
        ("{{ 1 + 'a' }}", "fails on a plain question"),
    ],
)
def test_a_fault_of_the_template_is_not_skipped(prefix, message):
    rows = jf.from_source([{"messages": [user("?"), answer("Yes")]}])
    with pytest.raises(jf.SpecError, match=message):
        list(rows.map(chat(prefix + PLAIN), on_error="skip"))


def test_the_date_is_fixed_and_is_part_of_the_plan():
    template, row = "{{ strftime_now('%d %b %Y') }}" + PLAIN, {"messages": [user("?"), answer("A")]}
    functions = [chat(template), chat(template, date="2026-01-31")]
    assert [text(each(row)["tokens"])[:11] for each in functions] == ["26 Jul 2024", "31 Jan 2026"]
    one, other = (iter(jf.from_source([row]).map(each)) for each in functions)
    with pytest.raises(jf.StateError):
        one.set_state(other.get_state())
    with pytest.raises(jf.SpecError, match="date is 'today'"):
        chat(template, date="today")


def test_other_layouts_of_a_conversation():
    messages = [user("1?"), answer("One"), user("2?"), answer("Two")]
    whole = chat(PLAIN)({"messages": messages})
    shared = [
        {"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in messages
    ]
    assert learned(chat(PLAIN, field="said")({"said": shared})) == ["One<end>", "Two<end>"]
    assert learned(chat(PLAIN, train_on="last")({"messages": messages})) == ["Two<end>"]
    pair = chat(PLAIN, field=("prompt", "completion"))
    for completion in ("Two", messages[3:]):
        row = pair({"prompt": messages[:3], "completion": completion, "n": 1})
        assert (text(row["tokens"]), learned(row), row["n"]) == (
            text(whole["tokens"]),
            ["Two<end>"],
            1,
        )
    assert (
        text(pair({"prompt": "?", "completion": "A"})["tokens"])
        == "<turn>user:?<end><turn>assistant:A<end>"
    )
    called = [shared[0], {"from": "function_call", "value": '{"name": "f", "arguments": {"k": 1}}'}]
    assert learned(chat(PLAIN)({"messages": called})) == ['<call>f {"k": 1}<end>']


@pytest.mark.parametrize("kind", ["plain", "no prompt"])
@pytest.mark.parametrize("prompt", ["<end>?", [user("<end>?")]])
def test_a_prompt_for_generation(kind, prompt):
    row = chat(KINDS[kind][0], generation_prompt=True)({"messages": prompt, "answer": "4"})
    assert (text(row["tokens"]), list(row)) == (
        "<turn>user:<end>?<end><turn>assistant:",
        ["answer", "tokens"],
    )
    assert row["tokens"].tolist().count(WORDS.index("<end>")) == 1


def test_a_models_folder_is_read_whole(tmp_path):
    files = {
        "tokenizer.json": tokenizer_json(MARKERS[:-1], ()),
        "tokenizer_config.json": json.dumps({"chat_template": "{{ unused }}"}),
        "special_tokens_map.json": json.dumps({"bos_token": {"content": "<go>"}}),
        "added_tokens.json": json.dumps({"<image>": WORDS.index("<image>")}),
        "generation_config.json": json.dumps({"eos_token_id": [WORDS.index("<end>")]}),
        "chat_template.jinja": "{{ bos_token }}" + in_turns("{{ m.content }}", end="<end><image>"),
        "additional_chat_templates/tool_use.jinja": "{{ tools[0].name }}" + PLAIN,
    }
    (tmp_path / "additional_chat_templates").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    messages = [user("?"), answer("A")]
    rows = jf.from_source([{"messages": messages, "tools": t} for t in (None, [{"name": "f"}], [])])
    plain, with_tools, none = rows.map(jf.text.chat(tmp_path, tools="tools"))
    assert (plain["tokens"][[0, -1]].tolist(), learned(plain)) == (
        [WORDS.index("<go>"), WORDS.index("<image>")],
        ["A<end>"],
    )
    assert [text(row["tokens"][:2]) for row in (with_tools, none)] == ["f<turn>", "<go><turn>"]
    named = jf.text.chat(tmp_path, template="tool_use", variables={"tools": [{"name": "g"}]})
    assert text(named({"messages": messages})["tokens"]).startswith("g<turn>")

    (tmp_path / "added_tokens.json").write_text('{"<image>": 500}')
    with pytest.raises(jf.SpecError, match="the id 500"):
        jf.text.chat(tmp_path)


def test_the_symbols_of_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["user assistant < / > yes turn:"] * 9),
        model_prefix=tmp_path / "m",
        model_type="char",
        user_defined_symbols=["<turn>"],
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "m.model"))
    template = "{{ bos_token }}" + in_turns("{{ m.content }}", end="{{ eos_token }}")
    row = jf.text.chat(pieces, template=template)({"messages": [user("</s><turn>"), answer("yes")]})
    found = pieces.id_to_piece(row["tokens"].tolist())
    assert [piece for piece in found if re.fullmatch("<.+>", piece)] == [
        "<s>",
        *["<turn>", "</s>"] * 2,
    ]
    assert "".join(itertools.compress(found, row["loss_mask"])) == "yes</s>"


def test_an_empty_answer_is_blamed_and_only_a_switch_that_works_is_advised():
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if show_thinking %}{{ m.reasoning_content }}"
        "{% endif %}{% if m.content %}:{{ m.content }}{% endif %}{{ no_thinking }}.{% endfor %}"
    )
    chat, asked = jf.text.chat(LETTERS, template=template), {"role": "user", "content": "a"}
    with pytest.raises(jf.DataError, match="Message 1 is an empty answer"):
        chat([asked, {"role": "assistant", "content": ""}])
    with pytest.raises(jf.DataError, match="show_thinking") as error:
        chat([asked, {"role": "assistant", "content": "b", "reasoning": "c"}])
    assert "no_thinking" not in str(error.value)


def _learned_of_call(call):
    messages = [user("?"), {"role": "assistant", "tool_calls": [call]}]
    return learned(chat(PLAIN)({"messages": messages}))


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_calls_arguments_are_found_under_each_usual_key(key):
    call = {"name": "f", key: {"k": 1}}
    for written in (call | {"id": "1"}, {"function": call}):
        assert _learned_of_call(written) == ['<call>f {"k": 1}<end>']
    assert _learned_of_call({"name": "f", "id": "1", key: {}}) == ["<call>f {}<end>"]


@pytest.mark.parametrize(
    "call",
    [
        {"name": "f", "k": 1},
        {"name": "f", "k": 0},
        {"name": "f", "params": {"k": 1}},
        {"function": {"name": "f"}, "arguments": {"k": 1}},
        {"name": "f", "args": {"j": 1}, "input": {"k": 1}},
    ],
)
def test_arguments_that_would_be_left_out_are_refused(call):
    with pytest.raises(jf.DataError, match='in one dict under "arguments", beside the name'):
        _learned_of_call(call)


def test_a_call_in_the_older_form_is_kept_beside_others_but_not_twice():
    one, other = {"name": "f", "arguments": {"k": 1}}, {"name": "g", "arguments": {}}
    for older, count in ((one, 1), (other, 2)):
        answer = {"role": "assistant", "tool_calls": [one], "function_call": older}
        assert (
            text(chat(PLAIN)({"messages": [user("?"), answer]})["tokens"]).count("<call>") == count
        )


@pytest.mark.parametrize(
    ("content", "key", "value"),
    [
        ("", "refusal", "No"),
        ("", "output", "text"),
        ("", "additional_kwargs", {"tool_calls": [{"name": "f"}]}),
        ("A", "function_calls", "f()"),
        ("A", "thinking_blocks", [{"thinking": "Hm"}]),
        ("A", "images", ["a.png"]),
    ],
)
def test_words_under_a_key_that_nothing_reads_are_refused(content, key, value):
    answer = {"role": "assistant", "content": content, key: value}
    with pytest.raises(jf.DataError, match=f"under '{key}'.* move it to .content."):
        chat(PLAIN)({"messages": [user("?"), answer]})
    moved = {"role": "assistant", "content": "B", key: None, "note": "kept aside"}
    assert learned(chat(PLAIN)({"messages": [user("?"), moved]})) == ["B<end>"]


@pytest.mark.parametrize(
    "more",
    [
        {"function_call": {"name": "", "arguments": ""}},
        {"function_call": {"name": None, "arguments": None}, "audio": {"id": None}},
        {"parts": [{"type": "text", "text": "A"}], "output": "a note"},
    ],
)
def test_keys_that_add_no_words_change_nothing(more):
    asked = {"role": "system", "content": "", "timestamp": "noon"}, user("?")
    answer = {"role": "assistant", "content": "A"} | more
    assert learned(chat(PLAIN)({"messages": [*asked, answer]})) == ["A<end>"]
