import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import described, listed


def segments(row, name):
    """Returns the pieces in one field of a packed row, having checked its ids and positions."""
    ids, positions = row[f"{name}_segment_ids"], row[f"{name}_positions"]
    used = np.count_nonzero(ids)
    assert (np.diff(ids[:used]) >= 0).all() and not ids[used:].any() and not positions[used:].any()
    assert (row[name][used:] == -1).all()
    for number in np.unique(ids[:used]):
        assert positions[ids == number].tolist() == list(range((ids == number).sum()))
    return {number: row[name][ids == number].tolist() for number in np.unique(ids[:used])}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), max_size=150), st.integers(1, 99))
def test_whole_examples_keep_their_fields_together(sizes, window):
    examples = [{"a": [i] * a, "b": [[i, i]] * b} for i, (a, b) in enumerate(sizes)]
    spec = {"a": jf.Spec((None,), "i4"), "b": jf.Spec((None, 2), "f4")}
    rows = iter(jf.from_source(examples, spec).pack({"a": 9, "b": 6}, fill=-1, window=window))
    found = []
    for row in rows:
        a, b = segments(row, "a"), segments(row, "b")
        assert sorted({*a, *b}) == list(range(1, len({*a, *b}) + 1))
        found += [{"a": a.get(n, []), "b": b.get(n, [])} for n in {*a, *b}]
    expected = [example for example in examples if example["a"] or example["b"]]
    assert sorted(found, key=lambda e: (e["a"] or e["b"][0])[0]) == expected
    assert rows.stats()["empty_rows"] == len(examples) - len(expected)


@given(st.lists(st.integers(0, 30), max_size=99), st.integers(1, 12), st.integers(1, 60))
def test_splitting_keeps_every_token_in_order(sizes, length, window):
    examples = [{"a": [i] * n, "b": [i % 2] * n} for i, n in enumerate(sizes)]
    spec = dict.fromkeys("ab", jf.Spec((None,), "i2"))
    rows = list(jf.from_source(examples, spec).pack(length, split=True, fill=-1, window=window))
    pieces = [piece for row in rows for piece in segments(row, "a").values()]
    assert all(len(set(piece)) == 1 for piece in pieces)
    assert [t for piece in pieces for t in piece] == [t for e in examples for t in e["a"]]
    assert all((row["b"] == np.where(row["a"] < 0, -1, row["a"] % 2)).all() for row in rows)
    assert sum(row["a"][-1] < 0 for row in rows) <= -(-len(sizes) // window)


def test_the_default_window_fills_the_rows():
    lengths = np.random.default_rng(0).lognormal(4.9, 0.8, 40_960).clip(1, 1024).astype(int)
    column = jf.Ragged(np.ones(lengths.sum(), "i4"), np.cumsum([0, *lengths]))
    filled = [batch["x"].mean(1) for batch in jf.from_arrays({"x": column}).pack(2048).batch(32)]
    assert np.concatenate(filled).mean() > 0.995


def test_tokenize_then_pack_needs_no_spec_and_a_scalar_is_one_entry():
    texts = jf.from_arrays({"text": ["", "ab", "cde", "f"]}).with_index()
    tokens = texts.map(lambda row: {"t": list(row["text"].encode()), "id": row["index"]})
    first, second = listed(tokens.pack({"t": 4, "id": 3}))
    assert (first["t"], first["t_segment_ids"], first["id"]) == (
        [97, 98, 102, 0],
        [2, 2, 3, 0],
        [0, 1, 3],
    )
    assert second["t_positions"] == [0, 1, 2, 0]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_filter_and_pack_are_the_same_on_any_number_of_workers(threads):
    rows = jf.arange(3000).shuffle(0).map(lambda i: {"x": np.full(i % 37, i)})
    plan = rows.filter(lambda row: len(row["x"]) % 5).pack(64, window=100).batch(8).repeat(2)
    assert listed(plan.iterate(jf.Threads(threads))) == listed(plan.iterate(jf.Threads(0)))


def test_an_example_that_cannot_be_packed_is_named():
    ds = jf.from_arrays({"a": [[1], [1, 2], [1] * 9], "b": [[1], [1], [1] * 9]})
    with pytest.raises(
        jf.SpecError, match=r'row\["a"\] has length 9, but length allows 8'
    ) as raised:
        list(ds.pack(8))
    assert "row 2 of from_arrays" in described(raised.value)
    with pytest.raises(jf.SpecError, match="align them") as raised:
        list(ds.pack(8, split=True))
    assert "row 1 of from_arrays" in described(raised.value)


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([[1], [1, 2]], {"length": 4}, "dict rows"),
        ({"a": [[1]], "b": [[1]]}, {"length": {"a": 4}}, r'no entry for row\["b"\]'),
        ({"a": [[1]], "b": [[1]]}, {"length": {"a": 4, "b": 2}, "split": True}, "alike"),
        ({"a": [[1]], "b": [1]}, {"length": 4, "split": True}, "no length to cut"),
        ({"a": [[1]], "a_positions": [[1]]}, {"length": 4}, "Rename"),
        ({"a": [[1]]}, {"length": 0}, "at least 1"),
    ],
)
def test_bad_options_fail_when_built(rows, options, words):
    with pytest.raises(jf.SpecError, match=words):
        jf.from_arrays(rows).pack(**options)
