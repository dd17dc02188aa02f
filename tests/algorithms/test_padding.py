import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import described, listed, plain, until_error


@given(st.integers(1, 5), st.integers(1, 70), st.sampled_from(["i1", "f8", "bfloat16"]), st.data())
def test_any_rank_pads_as_numpy_does(rank, size, dtype, data):
    free = data.draw(st.lists(st.booleans(), min_size=rank, max_size=rank))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    shapes = np.where(free, rng.integers(4, size=(80, rank)), 2)
    rows = [rng.integers(1, 9, shape).astype(dtype) for shape in shapes]
    ds = jf.from_source(rows, jf.Spec([None if f else 2 for f in free], dtype))
    for number, batch in enumerate(ds.padded_batch(size, fill=-1)):
        members = rows[number * size :][:size]
        target = np.max([row.shape for row in members], axis=0)
        expected = np.full((len(members), *target), -1, dtype)
        for slot, row in zip(expected, members):
            slot[tuple(map(slice, row.shape))] = row
        assert batch.dtype == dtype and batch.shape == expected.shape and (batch == expected).all()


ROWS = {"x": [[1], [2, 3, 4], [5, 6]], "y": [[0.5, 0.5], [], [1.5]], "z": np.ones((3, 2), "u1")}


def test_options_go_by_field_and_leave_fixed_fields_alone():
    plan = jf.from_arrays(ROWS).padded_batch(4, {"x": 4}, {"y": -1}, True, "pad")
    assert listed(plan) == [{
        "x": [[1, 0, 0, 0], [2, 3, 4, 0], [5, 6, 0, 0], [0, 0, 0, 0]],
        "x_length": [1, 3, 2, 0],
        "y": [[0.5, 0.5], [-1, -1], [1.5, -1], [-1, -1]],
        "y_length": [2, 0, 1, 0],
        "z": [[1, 1], [1, 1], [1, 1], [0, 0]],
        "valid": [True, True, True, False],
    }]  # fmt: skip
    spec = jf.from_arrays(ROWS).padded_batch(3, 5, -1).spec
    assert [spec[name].shape for name in "xyz"] == [(None, 5), (None, 5), (None, 2)]


def test_multiples_and_widths():
    ds = jf.from_arrays([[1] * n for n in (1, 4, 5, 0, 9)])
    assert [b.shape[1] for b in ds.padded_batch(1, pad_multiple=4)] == [4, 4, 8, 0, 12]
    assert [b.shape[1] for b in ds.padded_batch(1, widths=[4, 9])] == [4, 4, 9, 4, 9]


def test_a_length_pads_the_free_axis_and_keeps_the_others():
    mel = jf.from_arrays({"mel": [np.ones((2, n)) for n in (1, 3)]})
    batch = mel.padded_batch(2, 4, lengths=True)[0]
    assert batch["mel"].shape == (2, 2, 4) and plain(batch["mel_length"]) == [1, 3]
    frames = jf.arange(4).map(lambda n: np.ones((n + 1, 7)))
    assert frames.padded_batch(2, 5).spec == jf.Spec((None, 5, 7), float)


def test_a_fixed_field_from_a_function_is_not_taken_for_a_sequence():
    rows = jf.arange(64).map(lambda i: {"a": np.ones(i % 7 + 1), "embedding": np.ones(100)})
    for plan in (rows.padded_batch(8, 8), rows.bucket([8, 128], 8)):
        assert {(b["a"].shape, b["embedding"].shape) for b in plan} == {((8, 8), (8, 100))}


def test_lengths_stand_beside_nested_fields():
    (batch,) = jf.from_arrays({"a": {"b": [["x"], []]}}).padded_batch(2, lengths=True)
    assert plain(batch) == {"a": {"b": [["x"], [""]], "b_length": [1, 0]}}


LONG = jf.from_arrays({"x": [[1] * (9 if n in (700, 702) else 2) for n in range(1000)]})


@pytest.mark.parametrize("rows", [LONG, LONG.filter(lambda _: True)])
def test_an_overlong_row_is_named_after_the_good_batches(rows):
    good, error = until_error(iter(rows.padded_batch(10, 4)))
    assert len(good) == 70 and isinstance(error, jf.SpecError)
    assert 'row["x"] has length 9, but pad_to allows 4' in str(error)
    assert '"truncate"' in str(error) and '"drop"' in str(error)
    assert "row 700 of" in described(error)


@pytest.mark.parametrize(
    "shape",
    [
        lambda **option: LONG.padded_batch(10, 4, **option),
        lambda **option: LONG.bucket([2, 4], 10, **option),
        lambda **option: LONG.pack(4, **option).batch(10),
    ],
)
def test_truncating_and_dropping_are_counted(shape):
    with pytest.raises(jf.SpecError, match="has length 9"):
        list(shape())
    for overlong, counter, tokens in [("truncate", "truncated", 2004), ("drop", "dropped", 1996)]:
        batches = iter(shape(overlong=overlong))
        assert sum(batch["x"].sum() for batch in batches) == tokens
        assert batches.stats()[f"{counter}_rows"] == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fill": 0.5}, r'0.5, which is not a scalar of row\["x"\]'),
        ({"fill": {"z": -1}, "pad_to": {"z": 3}}, "uint8"),
        ({"fill": {"x": [1]}}, "not a scalar"),
        ({"fill": {"w": 1}}, r"names \['w'\]"),
        ({"pad_to": {"z": 1}}, "has length 2"),
        ({"pad_to": {"x": (4, 4)}}, "has 1 axes"),
        ({"pad_to": -2}, "at least 0"),
        ({"overlong": "cut"}, '"truncate"'),
        ({"widths": [8, 4]}, "rising order"),
    ],
)
def test_bad_options_fail_when_built(options, words):
    with pytest.raises(jf.SpecError, match=words):
        jf.from_arrays(ROWS).padded_batch(2, **options)


def test_unknown_rank_needs_a_shape_and_lengths_need_names():
    ds = jf.from_source([[1], [1, 2], 3], jf.Spec(None, int))
    with pytest.raises(jf.SpecError, match="no fixed rank"):
        ds.padded_batch(2)
    good, error = until_error(iter(ds.padded_batch(2, [3])))
    assert good == [[[1, 0, 0], [1, 2, 0]]] and isinstance(error, jf.SpecError)
    with pytest.raises(jf.SpecError, match="dict rows"):
        jf.from_arrays(ROWS["x"]).padded_batch(2, lengths=True)


def test_a_stack_may_be_padded_but_its_batches_must_agree():
    last = jf.zip({"x": jf.arange(5)}).batch(2, "pad").stack(2, "pad")[1]
    assert plain(last) == {"x": [[4, 0], [0, 0]], "valid": [[True, False], [False, False]]}
    with pytest.raises(jf.SpecError, match="stack needs batches of one shape"):
        list(jf.arange(5).batch(2).stack(3))
    with pytest.raises(jf.SpecError, match="in place of several widths"):
        LONG.bucket([2, 9], 4).stack(2)


@pytest.mark.parametrize("form", ["dataset", "stream", "lanes", "two free axes"])
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=2, max_size=2))
def test_each_field_has_its_own_side_and_truncation(form, lengths):
    values = [[np.arange(1, n + 1) for n in each] for each in zip(*lengths)]
    is_wide = form == "two free axes"
    rows = jf.from_source(
        [
            {
                name: np.stack([v] * (n + 1), 1) if is_wide else v
                for name, v in zip(["prompt", "answer"], pair)
            }
            for n, pair in enumerate(zip(*values))
        ]
    )
    (batch,) = (rows.filter(lambda row: True) if form == "stream" else rows).padded_batch(
        2,
        pad_to=dict.fromkeys(["prompt", "answer"], [4, 2] if is_wide else 4),
        remainder="drop",
        side={"prompt": "left"},
        overlong={"prompt": "truncate_left", "answer": "truncate"},
        lanes=2 if form == "lanes" else None,
    )
    found = {name: each.reshape(2, 4, -1)[..., 0].tolist() for name, each in batch.items()}
    assert found["prompt"] == [([0] * 4 + v.tolist())[-4:] for v in values[0]]
    assert found["answer"] == [(v.tolist() + [0] * 4)[:4] for v in values[1]]


def test_a_field_that_is_not_truncated_is_still_refused():
    rows = jf.from_arrays({"a": [[1], [1, 2, 3]], "b": [[1], [1, 2, 3]]})
    with pytest.raises(jf.SpecError, match='row\\["b"\\] has length 3'):
        list(rows.bucket([2], batch_size=2, overlong={"a": "truncate_left"}))
    with pytest.raises(jf.SpecError, match="overlong is 'drop'"):
        rows.padded_batch(2, overlong={"a": "drop"})
