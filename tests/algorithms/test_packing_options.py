import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import listed, resumed, take


def examples(lengths):
    edges = np.cumsum([0, *lengths])
    values = np.arange(1, edges[-1] + 1)
    return jf.from_arrays({"x": jf.Ragged(values, edges), "y": jf.Ragged(-values, edges)})


def segments(rows):
    return [
        [
            [x for x, s in zip(row["x"], row["x_segment_ids"]) if s == n]
            for n in range(1, max(row["x_segment_ids"]) + 1)
        ]
        for row in listed(rows)
    ]


def model(lengths, length, fit, most):
    edges = np.cumsum([1, *lengths]).tolist()
    pieces = [
        list(range(start, min(start + length, stop)))
        for first, stop in itertools.pairwise(edges)
        for start in range(first, stop, length)
    ]
    rows = []
    for piece in sorted(pieces, key=len, reverse=True) if fit == "best" else pieces:
        fitting = [r for r in rows if sum(map(len, r)) + len(piece) <= length and len(r) != most]
        if fit == "best":
            fitting.sort(key=lambda row: -sum(map(len, row)))
        fitting[0].append(piece) if fitting else rows.append([piece])
    return pieces, rows


@hypothesis.settings(max_examples=80, deadline=None, derandomize=True)
@hypothesis.given(
    st.lists(st.integers(0, 200), min_size=1, max_size=40),
    st.sampled_from([33, 64, 130]),
    st.sampled_from(["first", "best"]),
    st.sampled_from([None, 1, 3]),
)
def test_packing_follows_a_plain_model(lengths, length, fit, most):
    found = segments(examples(lengths).pack(length, overlong="split", fit=fit, max_segments=most))
    pieces, expected = model(lengths, length, fit, most)
    assert sorted(piece for row in found for piece in row) == pieces
    assert all(len(row) <= (most or length) for row in found)
    if fit == "first":
        assert found == expected
    elif most is None:  # rows with equal room may be swapped
        assert sorted(sum(map(len, r)) for r in found) == sorted(sum(map(len, r)) for r in expected)


def test_best_fit_keeps_every_field_within_its_length():
    sizes = np.random.default_rng(0).integers(1, 9, (2, 300))
    columns = {k: jf.Ragged(np.ones(n.sum(), int), np.cumsum([0, *n])) for k, n in zip("xy", sizes)}
    rows = listed(jf.from_arrays(columns).pack({"x": 20, "y": 12}, fit="best"))
    assert [sum(sum(row[k]) for row in rows) for k in "xy"] == sizes.sum(axis=1).tolist()
    assert len(rows) < sizes[1].sum() / 12 * 1.15


def test_a_split_row_ends_at_its_last_segment():
    assert segments(examples([1, 1, 6, 1]).pack(4, split=True, max_segments=2)) == [
        [[1], [2]],
        [[3, 4, 5, 6]],
        [[7, 8], [9]],
    ]


def test_only_one_field_is_numbered():
    assert listed(examples([1, 2]).pack(4, segments="x")) == [
        {
            "x": [1, 2, 3, 0],
            "x_positions": [0, 0, 1, 0],
            "x_segment_ids": [1, 2, 2, 0],
            "y": [-1, -2, -3, 0],
        }
    ]


@pytest.mark.parametrize("fit", ["first", "best"])
def test_pieces_survive_a_change_of_length(fit):
    def plan(length):
        return examples([5, 40, 3, 25, 9] * 4).pack(length, overlong="split", fit=fit)

    with iter(plan(16)) as rows:
        found = take(rows, 5) + listed(resumed(plan(10), rows.get_state(), allow="row_length"))
    assert sorted(x for row in found for x in row["x"] if x) == list(range(1, 329))


@pytest.mark.parametrize(("window", "warnings"), [(40, 1), (4096, 0)])
def test_a_window_that_wastes_slots_is_mentioned_once(caplog, window, warnings):
    listed(examples([11] * 9000).pack(100, split=True, window=window).map(dict))
    assert caplog.text.count("of its slots empty") == warnings


def test_padding_on_the_left():
    rows = examples([1, 3, 2] * 20)
    for batches in (rows.padded_batch(60, 3, side="left"), rows.bucket([3], 60, side="left")):
        assert {(0, 0, 1), (2, 3, 4), (0, 5, 6)} < set(map(tuple, listed(batches)[0]["x"]))
    grids = jf.from_arrays([np.ones((1, 2), int), np.ones((2, 1), int)])
    assert listed(grids.padded_batch(2, side="left", fill=9)) == [
        [[[9, 9], [1, 1]], [[1, 9], [1, 9]]]
    ]


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_large_window_is_written_a_batch_at_a_time_with_the_same_rows(lanes):
    plan = examples([700, 30, 1500] * 400).map(dict).pack(2048).batch(8, "drop", lanes=lanes)
    with plan.iterate(jf.Processes(1)) as whole, plan.iterate() as late:
        np.testing.assert_equal(list(late), list(whole))
        assert late.stats()["stages"]["pack"]["padding"] == pytest.approx(0.274, abs=0.002)
