import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers

import jaxfeed as jf
import jaxfeed.testing
from tests.support import ROOT, described, listed, resumed, until_error
from tests.text.models import CHAT_MODEL, MODELS, TEXTS, file_of


def tokens(function, executor=None):
    batches = jf.from_arrays(TEXTS).map(function).padded_batch(1)
    return [batch["tokens"][0].tolist() for batch in batches.iterate(executor)]


def letters():
    ranks = {bytes([n]): n for n in range(256)} | {b"lo": 256, b"ng": 257}
    return tiktoken.Encoding(
        "letters", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 258}
    )


@pytest.mark.parametrize("model", MODELS)
def test_tokens_are_those_of_tokenizers_whatever_its_truncation(model):
    tokenizer = tokenizers.Tokenizer.from_file(file_of(model))
    expected = [
        each.ids for each in tokenizer.compile().encode_batch(TEXTS, add_special_tokens=False)
    ]
    tokenizer.truncation = tokenizers.Truncation(max_length=8)
    for given in (tokenizer.compile(), model):
        assert tokens(jf.text.tokenize(given)) == expected
    assert tokens(jf.text.tokenize(tokenizer, bos=7, eos=0)) == [[7, *ids, 0] for ids in expected]


@pytest.mark.slow
def test_transformers_and_the_older_tokenizers_agree():
    if not (folder := pathlib.Path(sys.prefix, "transformers")).is_dir():
        pytest.skip("`make test-slow` installs transformers in a folder of its own.")
    list(map(file_of, [*MODELS, CHAT_MODEL]))
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-m", "tests.text.with_transformers"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == jf.text.tokenize(MODELS[0]).version


@pytest.mark.parametrize("executor", [jf.Threads(), jf.Processes(1)])
def test_sentencepiece_and_tiktoken(executor):
    pieces = sentencepiece.SentencePieceProcessor(file_of(MODELS[1], "spiece.model"), add_eos=True)
    assert tokens(jf.text.tokenize(pieces), executor) == pieces.encode(TEXTS, add_eos=False)
    assert tokens(jf.text.tokenize(letters()), executor) == letters().encode_ordinary_batch(TEXTS)


def test_other_fields_stay_and_every_law_holds():
    function = jf.text.tokenize(letters(), field="body", into="ids", eos=258)
    rows = jf.from_arrays({"body": TEXTS, "n": np.arange(5)})
    assert rows.map(function).spec == {"ids": jf.Spec((None,), "int32"), "n": jf.Spec((), "int64")}
    assert listed(rows.map(function)) == listed(map(function, rows))
    jf.testing.check_plan(rows.filter(lambda row: row["n"] < 4).map(function).padded_batch(2))


def test_state_refuses_another_tokenizer():
    def plan(tokenizer, eos=0):
        return jf.from_arrays(TEXTS).map(jf.text.tokenize(tokenizer, eos=eos)).pack(8, split=True)

    lowercase = tokenizers.Tokenizer.from_file(file_of(MODELS[0]))
    state = iter(plan(lowercase)).get_state()
    assert listed(resumed(plan(MODELS[0]), state))
    lowercase.normalizer = tokenizers.normalizers.Lowercase()
    for other in (plan(lowercase), plan(letters()), plan(MODELS[0], eos=1)):
        with pytest.raises(jf.StateError, match="versions"):
            resumed(other, state)


def test_a_row_that_is_no_text_is_named_or_skipped():
    rows, function = jf.from_arrays(["a", "b", "\ud800", "c"]), jf.text.tokenize(file_of(MODELS[0]))
    before, error = until_error(iter(rows.map(function)))
    assert len(before) == 2
    assert "cannot take" in str(error)
    assert "row 2 of from_arrays" in described(error)
    with iter(rows.map(function, on_error="skip")) as kept:
        assert len(listed(kept)) == 3
        assert kept.stats()["bad_records"] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"text": [1]}, "needs one str in each row"),
        ({"text": [b"a"]}, "decode bytes"),
        ({"body": ["a"]}, "Name the right one with field="),
        ({"text": ["a"], "tokens": [1]}, "already have"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(rows, message):
    with pytest.raises(jf.SpecError, match=message):
        listed(jf.from_arrays(rows).map(jf.text.tokenize(letters())))


def test_what_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(TypeError, match="Pass one from tokenizers"):
        jf.text.tokenize(str.split)
    with pytest.raises(FileNotFoundError, match="no tokenizer at"):
        jf.text.tokenize(tmp_path / "tokenizer.json")


def test_another_models_eos_gets_a_warning(caplog):
    jf.text.tokenize(letters(), bos=258, eos=259)
    assert not caplog.records
    jf.text.tokenize(letters(), eos=50256)
    assert "id 50256 as bos or eos, but this tokenizer's ids end at 258" in caplog.text


@pytest.mark.parametrize("order", [1, -1])
def test_texts_whose_lengths_change_within_one_read(order):
    texts = ([""] * 300 + ["a"] * 300 + [f"long {n} " * 20 for n in range(400)])[::order]
    rows = jf.from_arrays(texts).map(jf.text.tokenize(letters())).pack(64, split=True)
    found = [row["tokens"][row["tokens_segment_ids"] > 0] for row in rows]
    expected = [token for ids in letters().encode_ordinary_batch(texts) for token in ids]
    assert np.concatenate(found).tolist() == expected
