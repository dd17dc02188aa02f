import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import listed, resumed


def whole(rows):
    return rows[np.arange(len(rows))]


def test_a_thousand_classes_are_balanced():
    labels = np.repeat(np.arange(1000), np.arange(1000) // 2 + 1)
    rows = jf.from_arrays(labels).sample(1 / np.bincount(labels)[labels], seed=0)
    drawn, mean = np.bincount(whole(rows)), len(labels) / 1000
    assert len(rows) == len(labels)
    assert 850 < ((drawn - mean) ** 2 / mean).sum() < 1150  # chi-squared, with 999 degrees


@given(
    st.lists(st.sampled_from([0, 5e-324, 1e-9, 1, 1e308]), min_size=1).filter(any), st.integers()
)
def test_rows_of_no_weight_are_never_drawn(weights, seed):
    rows = jf.arange(len(weights)).sample(weights, seed).repeat(3)
    assert all(weights[row] for row in rows)
    assert listed(rows) == [rows[n] for n in range(len(rows))]


def test_each_epoch_and_seed_draws_anew_and_weights_follow_the_first_order():
    rows, weights = jf.arange(200).shuffle(0), np.arange(200) < 50
    first, second = whole(rows.sample(weights, 0).repeat(2)).reshape(2, -1)
    assert set(first) | set(second) == set(whole(rows)[:50])
    assert (first == second).mean() < 0.1 and (first == whole(rows.sample(weights, 1))).mean() < 0.1


def test_the_weights_are_copied_and_are_part_of_the_state():
    rows = jf.arange(9).sample(weights := np.ones(9), 0)
    expected, state = listed(rows), iter(rows).get_state()
    weights[:5] = 0
    assert listed(resumed(rows, state)) == expected
    with pytest.raises(jf.StateError):
        resumed(jf.arange(9).sample(weights, 0), state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "row 1 is -1"),
        ([1, 1, np.nan], "row 2 is nan"),
        ([np.inf, 1, 1], "row 0 is inf"),
        ([0, 0, 0], "all the weights are 0"),
        ([1, 1], "2 weights.*3 rows"),
        ([[1, 1, 1]], r"shape \(1, 3\)"),
        (["a", "b", "c"], "a number for each row"),
        ([1, 1, [1]], "a number for each row"),
        (np.ma.masked_array([1, 1, 1], [0, 1, 0]), "masked"),
        ({0: 1.0}, "a number for each row"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(jf.SpecError, match=message):
        jf.arange(3).sample(weights, 0)


def test_an_endless_dataset_is_refused():
    with pytest.raises(jf.SpecError, match="Sample first"):
        jf.arange(3).repeat().sample([1, 1, 1], 0)
