import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import described, listed, until_error

bounds = st.none() | st.integers(-12, 12)
operations = st.one_of(
    st.tuples(st.just("slice"), st.builds(slice, bounds, bounds, bounds.filter(lambda n: n != 0))),
    st.tuples(st.sampled_from(["take", "skip"]), st.integers(0, 20)),
    st.tuples(st.sampled_from(["repeat", "append"]), st.integers(0, 3)),
)


@given(st.integers(0, 12), st.lists(operations, max_size=5), st.integers(1, 5), st.data())
def test_chains_agree_with_lists(n, chain, size, data):
    ds, model = jf.arange(n), list(range(n))
    for name, value in chain:
        if name == "repeat":
            ds, model = ds.repeat(value), model * value
        elif name == "append":
            ds, model = jf.concatenate([ds, jf.arange(value)]), model + list(range(value))
        elif name == "slice":
            ds, model = ds[value], model[value]
        else:
            ds, model = getattr(ds, name)(value), model[:value] if name == "take" else model[value:]
    assert len(ds) == len(model) and listed(ds) == model
    start, count = data.draw(st.integers(0, 5)), data.draw(st.integers(0, 9))
    batches = ds.batch(size).repeat(2).skip(start).take(count)
    expected = ([model[i : i + size] for i in range(0, len(model), size)] * 2)[start:][:count]
    assert listed(batches) == expected
    forms = batches._node.item_shapes(0, len(batches))
    assert sorted(forms) == sorted({((len(batch),),) for batch in expected})


def test_indices_out_of_range():
    for index in (-1, 3, np.array([0, 3]), [-1], 10**30):
        with pytest.raises(IndexError, match="out of range"):
            jf.arange(3)[index]
    for index in (1.5, "a", True, np.array([True, False, True]), np.zeros((1, 1), int)):
        with pytest.raises(TypeError):
            jf.arange(3)[index]
    assert jf.from_arrays(np.ones((3, 2)))[[]].shape == (0, 2)


def test_endless_plans():
    ds = jf.arange(3).repeat()
    assert ds.cardinality == ds.batch(2).cardinality == math.inf
    assert ds[10**15] == 1 and ds.batch(2)[10**15].tolist() == [2, 0]
    with pytest.raises(TypeError, match="take"):
        len(ds)
    with pytest.raises(jf.SpecError, match="endless"):
        ds[-3:]
    with pytest.raises(jf.DataError, match="no rows"):
        jf.arange(3).batch(4, "drop").repeat()


def test_draws_differ_by_seed_stage_epoch_and_row():
    def draw(row, rng):
        return np.append(row, rng.integers(2**62, size=20))

    found = [
        np.array(list(jf.arange(9).random_map(draw, seed).random_map(draw, seed).repeat(2)))[:, 1:]
        for seed in (0, 1, 0)
    ]
    assert len(np.unique(found[:2])) == 2 * 18 * 40
    assert (found[0] == found[2]).all()


def test_a_plain_map_does_not_change_later_draws():
    def draw(_, rng):
        return rng.random(dtype=np.float32)  # leaves half a word behind in the generator

    ds = jf.arange(5)
    expected = [ds.random_map(draw, 0)[i] for i in range(5)]
    assert listed(ds.map(abs).random_map(draw, 0).batch(5)) == [expected]


@pytest.mark.parametrize(
    "function", [lambda x: x - x.mean(), np.cumsum, lambda x: x[::-1], lambda x: np.arange(len(x))]
)
def test_a_batched_function_must_be_row_wise(function):
    with pytest.raises(jf.SpecError, match="not row-wise"):
        list(jf.arange(20).map(function, batched=True))


def test_a_batched_function_must_keep_the_row_count():
    with pytest.raises(jf.SpecError, match="return one row for each row"):
        jf.arange(20).map(lambda x: np.repeat(x, 2), batched=True)[3]


def test_a_batched_function_takes_and_gives_ragged_columns():
    ds = jf.from_arrays([[1], [2], [3, 4]])
    doubled = ds.map(lambda r: jf.Ragged(r.values * 2, r.offsets), batched=True)
    assert listed(doubled) == [[2], [4], [6, 8]]
    assert listed(ds.map(lambda r: r.lengths, batched=True)) == [1, 1, 2]


@pytest.mark.parametrize("whole_batches", [False, True])
def test_a_functions_buffers_and_constants_are_never_handed_out(whole_batches):
    buffer, constant = np.zeros(4096, int), np.ones(4096)

    def double(x):
        return np.multiply(x, 2, out=buffer[: len(x)]), constant[: len(x)]

    ds = jf.arange(400)
    plan = ds.batch(4).map(double) if whole_batches else ds.map(double, True).batch(4)
    found = list(plan.iterate(jf.Threads(0)))
    assert np.concatenate([doubled for doubled, _ in found]).tolist() == list(range(0, 800, 2))
    found[0][1][:] = 5
    assert (constant == 1).all()


def test_rows_that_differ_from_the_start_always_reach_a_batched_function_ragged():
    ds = jf.arange(20).map(lambda i: np.zeros(i % 3)).map(lambda r: r.lengths, batched=True)
    assert [ds[i] for i in range(20)] == listed(ds) == [i % 3 for i in range(20)]


def test_batch_names_a_row_of_another_shape():
    good, error = until_error(iter(jf.from_arrays({"x": [[1]] * 7 + [[1, 2]]}).batch(2)))
    assert len(good) == 3 and isinstance(error, jf.SpecError)
    assert 'row["x"] has shape (2,), but the first row has (1,)' in str(error)
    assert "row 7 of from_arrays" in described(error)


def test_padding_the_last_batch_fills_text_with_empty_strings():
    (batch,) = jf.from_arrays({"s": ["a"], "b": [b"b"]}).batch(2, "pad")
    assert listed([batch]) == [{"s": ["a", ""], "b": [b"b", b""], "valid": [True, False]}]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda ds: ds.with_index(), "needs dict rows"),
        (lambda ds: ds.batch(2, "pad"), "needs dict rows"),
        (lambda ds: jf.zip({"index": ds}).with_index(), "already have"),
        (lambda ds: ds.batch(0), "at least 1"),
        (lambda ds: ds.batch(2, "trim"), '"keep", "drop", "pad"'),
        (lambda ds: ds.take(-1), "at least 0"),
        (lambda ds: ds[::0], "cannot be 0"),
    ],
)
def test_bad_plans_fail_when_built(build, words):
    with pytest.raises(jf.SpecError, match=words):
        build(jf.arange(5))
