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
    compiled = getattr(tokenizer, "compile", lambda: tokenizer)  # 0.x has no such step
    expected = [each.ids for each in compiled().encode_batch(TEXTS, add_special_tokens=False)]
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizers.Truncation(max_length=8)
    else:
        tokenizer.enable_truncation(8)
    for given in (compiled(), model):
        assert tokens(jf.text.tokenize(given, allow_special=True)) == expected
    ended = jf.text.tokenize(tokenizer, bos=7, eos=0, allow_special=True)
    assert tokens(ended) == [[7, *ids, 0] for ids in expected]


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


def test_another_models_eos_is_refused():
    assert tokens(jf.text.tokenize(letters(), bos=10, eos=259))[1] == [10, 259]
    with pytest.raises(jf.SpecError, match="eos is 50256, but this tokenizer's ids end at 258"):
        jf.text.tokenize(letters(), eos=50256)
    with pytest.raises(jf.SpecError, match="bos is 32000, .* ordinary text .*endoftext"):
        jf.text.tokenize(file_of(MODELS[0]), bos=32000)


@pytest.mark.parametrize("model", [MODELS[0], None])
def test_the_spelling_of_a_special_token_is_text_unless_it_is_allowed(model, tmp_path):
    tokenizer, end = (file_of(model), 50256) if model else (letters(), 258)
    rows = jf.from_arrays(["It ends with <|endoftext|> here."])
    for allows in (False, True):
        function = jf.text.tokenize(tokenizer, eos=end, allow_special=allows)
        assert rows.map(function).cache(tmp_path)[0]["tokens"].tolist().count(end) == 1 + allows


def test_a_spelling_that_the_model_itself_makes_special_is_refused():
    with pytest.raises(jf.DataError, match="'</s>'.*allow_special=True"):
        tokens(jf.text.tokenize(file_of(MODELS[1])))


def test_dropout_is_refused():
    model = tokenizers.models.BPE({"x": 0, "y": 1, "xy": 2}, [("x", "y")], dropout=0.05)
    with pytest.raises(jf.SpecError, match="dropout"):
        jf.text.tokenize(tokenizers.Tokenizer(model))


def test_a_huge_document_is_refused_or_skipped_unless_the_limit_is_raised():
    rows = jf.from_arrays(["a", "b " * 6])
    with pytest.raises(jf.DataError, match="12 characters, over the limit of 11"):
        rows.map(jf.text.tokenize(letters(), max_characters=11))[1]
    assert len(rows.map(jf.text.tokenize(letters(), max_characters=12))[1]["tokens"]) == 12
    huge = jf.from_arrays(["a", "b " * 10**7]).map(jf.text.tokenize(letters()), on_error="skip")
    assert listed(huge) == [{"tokens": [97]}]


@pytest.mark.parametrize("order", [1, -1])
def test_texts_whose_lengths_change_within_one_read(order):
    texts = ([""] * 300 + ["a"] * 300 + [f"long {n} " * 20 for n in range(400)])[::order]
    rows = jf.from_arrays(texts).map(jf.text.tokenize(letters())).pack(64, split=True)
    found = [row["tokens"][row["tokens_segment_ids"] > 0] for row in rows]
    expected = [token for ids in letters().encode_ordinary_batch(texts) for token in ids]
    assert np.concatenate(found).tolist() == expected
