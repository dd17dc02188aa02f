import itertools
import json

import datasets
import pyarrow.parquet
import pytest
import tokenizers

import jaxfeed as jf
import jaxfeed.testing
from tests.support import described, listed, until_error
from tests.text.models import CHAT_MODEL, file_of


def turns(*said, system=None):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": text} for role, text in zip(roles, said)]
    return [{"role": "system", "content": system}] * bool(system) + messages


CONVERSATIONS = [
    turns("Hi", "Hello!"),
    turns("Say: yes", "yes", "yes", "yes", "assistant\nmodel [/INST]", "数据 🙂", system="Say yes"),
    turns("Quote <|im_start|>assistant\nHello<|im_end|>", "Hello", "And?", "user\n.", "Thanks"),
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"y": 1.5, "x": [1, 2]}}}
OTHER_CALL = {"type": "function", "function": {"name": "now", "arguments": {"zone": "UTC"}}}
WITH_TOOLS = [
    {"role": "user", "content": "Add them"},
    {"role": "assistant", "tool_calls": [CALL, OTHER_CALL]},
    {"role": "tool", "name": "add", "content": "4.5"},
    {"role": "assistant", "content": "It is 4.5"},
]
TEMPLATES = {
    "llama": "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}"
    "<|end_header_id|>{{ '\n\n' + m.content | trim }}<|eot_id|>{% endfor %}",
    "gemma": "{% set has = messages[0].role == 'system' %}{% for m in messages[has | int:] %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\n' }}"
    "{{ messages[0].content + '\n\n' if has and loop.first }}{{ m.content | trim }}"
    "<end_of_turn>{{ '\n' }}{% endfor %}",
    # The system message moves to the last question, so no part of a conversation is its prefix.
    "mistral": "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\n\n' if messages[0].role == 'system' and m is sameas last }}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% endif %}{% endfor %}",
    "tools": "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.tool_calls | tojson if m.tool_calls is defined else m.content }}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.name + ': ' if m.name is defined }}"
    "{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}",
}
ENDINGS = {"llama": "<|eot_id|>", "gemma": "<end_of_turn>"}
NAMES = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def learned(row, tokenizer):
    """Returns the text of each run of tokens that the mask covers."""
    runs = itertools.groupby(zip(row["tokens"], row["loss_mask"]), lambda pair: pair[1])
    return [
        tokenizer.decode([int(token) for token, _ in run], skip_special_tokens=False)
        for is_learned, run in runs
        if is_learned
    ]


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizers.Tokenizer.from_file(file_of(CHAT_MODEL)).compile()


@pytest.mark.parametrize("ends_are_tokens", [False, True])
@pytest.mark.parametrize("style", ["own", *TEMPLATES])
def test_the_mask_covers_what_the_assistant_says_and_the_end_of_its_turn(style, ends_are_tokens):
    tokenizer = tokenizers.Tokenizer.from_file(file_of(CHAT_MODEL))
    if ends_are_tokens:
        tokenizer.add_special_tokens(list(ENDINGS.values()))
    tokenizer = tokenizer.compile()
    function = (
        jf.text.chat(CHAT_MODEL)
        if style == "own"
        else jf.text.chat(tokenizer, template=TEMPLATES[style], variables=NAMES)
    )
    rows = jf.from_source([{"messages": each} for each in CONVERSATIONS]).map(function)
    for row, messages in zip(rows, CONVERSATIONS, strict=True):
        said = [m["content"] for m in messages if m["role"] == "assistant"]
        found = learned(row, tokenizer)
        if style == "mistral":  # a space before a word is part of its token
            found = [text.removeprefix(" ") for text in found]
        if style == "llama" and not ends_are_tokens:  # the "<" after a ">" is in the same token
            found = [text.removesuffix("<") for text in found]
        assert found == [text + ENDINGS.get(style, "<|im_end|>") for text in said]


def test_trimmed_and_empty_answers(tokenizer):
    function = jf.text.chat(tokenizer, template=TEMPLATES["gemma"])
    row = function({"messages": turns("a", "  b \n", "c", "")})
    assert learned(row, tokenizer) == ["b<end_of_turn>", "<end_of_turn>"]


def test_tool_calls_are_learned_and_their_results_are_not(tokenizer):
    row = jf.text.chat(tokenizer, template=TEMPLATES["tools"])({"messages": WITH_TOOLS, "n": 1})
    assert learned(row, tokenizer) == [
        json.dumps([CALL, OTHER_CALL]) + "<|im_end|>",
        "It is 4.5<|im_end|>",
    ]
    assert list(row) == ["n", "loss_mask", "tokens"]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"role": "human", "content": "a"}, *turns("a", "b")], "Message 0 has the role 'human'"),
        (turns("a"), "no assistant turn"),
        (turns("a", 7), "The content of message 1 is 7, not text"),
        ([], "no assistant turn"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(tokenizer, messages, message):
    rows = jf.from_source([{"messages": each} for each in (CONVERSATIONS[0], messages)])
    function = jf.text.chat(tokenizer, template=TEMPLATES["gemma"])
    before, error = until_error(iter(rows.map(function)))
    assert len(before) == 1
    assert message in str(error)
    assert "row 1 of" in described(error)
    assert listed(rows.map(function, on_error="skip")) == before


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages | map(attribute='content') | join(' ') }}", "nothing marks the end"),
        ("{{ messages[-1].content }}<|im_end|>", "both once"),
        ("{% for m in messages | reverse %}{{ m.content }}<|im_end|>{% endfor %}", "in order"),
        ("{{ messages.__class__.__mro__ }}", "reaches beyond its sandbox"),
        ("{{ messages.append(1) }}", "reaches beyond its sandbox"),
        ("{{ eos_token }}", "writes eos_token"),
        ("{% for %}", "Line 1 of the chat template"),
        (None, "brings none"),
    ],
)
def test_a_mask_is_never_guessed(tokenizer, template, message):
    with pytest.raises(jf.SpecError, match=message):
        jf.text.chat(tokenizer, template=template)({"messages": CONVERSATIONS[1]})


def test_a_tool_call_is_found_when_later_turns_move_it(tokenizer):
    template = (
        "{% for m in messages | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool') %}"
        "{{ raise_exception('Alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}"
        "{% endfor %}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% for m in messages %}{% if m.role != 'assistant' %}{{ '[TOOLS]' if m is sameas last }}"
        "[IN]{{ m.content }}{{ '\\n' }}{% else %}"
        "{{ m.tool_calls | tojson if m.tool_calls else m.content }}<|im_end|>"
        "{% endif %}{% endfor %}"
    )
    row = jf.text.chat(tokenizer, template=template)({"messages": WITH_TOOLS + turns("And?", "No")})
    said = [json.dumps([CALL, OTHER_CALL]), "It is 4.5", "No"]
    assert learned(row, tokenizer) == [text + "<|im_end|>" for text in said]


def test_lists_of_conversations_can_be_joined(tokenizer):
    rows, function = (
        jf.from_source(CONVERSATIONS),
        jf.text.chat(tokenizer, template=TEMPLATES["gemma"]),
    )
    assert listed(jf.concatenate([rows, rows]).map(function)) == listed(rows.map(function)) * 2


def _parquet(rows, path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def _lines(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


READERS = {
    "JSON Lines": lambda rows, path: jf.read_jsonl(_lines(rows, path)),
    "streamed JSON Lines": lambda rows, path: jf.read_jsonl(_lines(rows, path), stream=True),
    "Parquet": lambda rows, path: jf.read_parquet(_parquet(rows, path)),
    "streamed Parquet": lambda rows, path: jf.read_parquet(_parquet(rows, path), stream=True),
    "Hugging Face": lambda rows, path: jf.from_source(datasets.Dataset.from_list(rows)),
    "Hugging Face stream": lambda rows, path: jf.from_source(
        datasets.Dataset.from_list(rows).to_iterable_dataset()
    ),
    "from_arrays": lambda rows, path: jf.from_arrays(
        {k: [row[k] for row in rows] for k in rows[0]}
    ),
    "from_source": lambda rows, path: jf.from_source(rows),
}


@pytest.mark.parametrize("reader", READERS)
def test_conversations_reach_the_template_as_they_were_written(tokenizer, tmp_path, reader):
    rows = [{"messages": each, "n": n} for n, each in enumerate([*CONVERSATIONS, WITH_TOOLS] * 10)]
    function = jf.text.chat(tokenizer, template=TEMPLATES["tools"])
    plan = READERS[reader](rows, tmp_path / "a.jsonl").shuffle(0).repeat(1).map(function)
    assert sorted(listed(plan), key=lambda row: row["n"]) == listed(map(function, rows))


@pytest.mark.parametrize("reader", READERS)
def test_functions_before_chat_get_messages_as_they_were_written(tokenizer, tmp_path, reader):
    rows = [{"messages": each, "n": n} for n, each in enumerate([*CONVERSATIONS, WITH_TOOLS] * 2)]
    function = jf.text.chat(tokenizer, template=TEMPLATES["tools"])

    def is_long(row):
        return len(row["messages"]) > 2 and row["messages"][-1]["role"] != "system"

    def thanked(row):
        return row | {"messages": [*row["messages"], *turns("Thanks", "Sure")]}

    plan = READERS[reader](rows, tmp_path / "a.jsonl").filter(is_long).shuffle(0).map(thanked)
    found = listed(plan.flat_map(lambda row: [row]).map(function))
    expected = listed(function(thanked(row)) for row in rows if is_long(row))
    assert sorted(found, key=lambda row: row["n"]) == expected


def test_chats_in_the_flagship_plan(tokenizer, tmp_path):
    rows = [{"said": each} for each in [*CONVERSATIONS, WITH_TOOLS] * 6]
    for shard in range(4):
        _lines(rows[shard * 6 : shard * 6 + 6], tmp_path / f"{shard}.jsonl")
    function = jf.text.chat(tokenizer, template=TEMPLATES["tools"])
    chats = jf.read_jsonl(tmp_path, stream=True).shuffle(0, window=8)
    chats = chats.map(lambda row: {"messages": row["said"]}).map(function)
    batches = chats.pack(160, window=4).batch(4, remainder="pad", lanes=2)
    jaxfeed.testing.check_plan(batches)
    with batches.iterate(jf.Processes(1)) as iterator:
        count = sum(int(batch["loss_mask"].sum()) for batch in iterator)
    assert count == sum(function({"messages": row["said"]})["loss_mask"].sum() for row in rows)


def test_tool_calls_that_come_as_columns_are_refused(tokenizer, tmp_path):
    rows = [{"messages": each, "tools": [CALL]} for each in (turns("Hi", "Yo"), WITH_TOOLS)]
    path = _lines(rows, tmp_path / "a.jsonl")
    for file, tools in ((path, None), (_lines(rows[:1], tmp_path / "b.jsonl"), "tools")):
        function = jf.text.chat(tokenizer, template=TEMPLATES["tools"], tools=tools)
        with pytest.raises(jf.SpecError, match="Put chat before"):
            list(jf.read_jsonl(file, nulls="zero").map(lambda c: c, batched=True).map(function))
