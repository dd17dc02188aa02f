"""Values that are refused as leaves or as columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxfeed as jf
from tests.cures.following import follow

LARGE = 2**53 + 1  # the first integer that a float64 cannot hold
WITH_NULL = pa.array([LARGE, None])
FRAME = pd.DataFrame({"id": [LARGE], "score": [0.5]})
MASKED = np.ma.masked_less([1, -1, 2], 0)
UNEVEN = [np.ones(1), np.ones(2)]


def columns(tree):
    return lambda: jf.from_arrays(tree)


def made(row):
    return lambda: jf.arange(1).map(lambda _: row).batch(1)


# Each is the advice, what is refused, what it says to write, and the rows of that.
CASES = [
    (
        "Convert it, or hold separate arrays",
        made({"x": UNEVEN}),
        made({"x": np.concatenate(UNEVEN)}),
        [{"x": [[1, 1, 1]]}],
    ),
    (
        "hold separate arrays in a tuple",
        made({"x": UNEVEN}),
        made({"x": tuple(UNEVEN)}),
        [{"x": ([[1]], [[1, 1]])}],
    ),
    (
        "in a tuple or a dict",
        made({"x": UNEVEN}),
        made({"x": dict(zip("ab", UNEVEN))}),
        [{"x": {"a": [[1]], "b": [[1, 1]]}}],
    ),
    ("Fill the nulls", columns(WITH_NULL), columns(WITH_NULL.fill_null(-1)), [LARGE, -1]),
    (
        "pass a DataFrame as a dict of its columns",
        columns(FRAME),
        columns(dict(FRAME)),
        [{"id": LARGE, "score": 0.5}],
    ),
    ("Use integers alone", columns([LARGE, np.nan]), columns([LARGE, -1]), [LARGE, -1]),
    ("convert it", made({"x": {1}}), made({"x": [1]}), [{"x": [[1]]}]),
    ("or leave it out", made({"x": 1, "y": {1}}), made({"x": 1}), [{"x": [1]}]),
    ("Pass an array or a list", columns({"x": (1, 2)}), columns({"x": [1]}), [{"x": 1}]),
    (
        "Ragged: values has masked entries. Pass its filled(value)",
        lambda: jf.Ragged(MASKED, [0, 2, 3]),
        lambda: jf.from_arrays(jf.Ragged(MASKED.filled(7), [0, 2, 3])),
        [[1, 7], [2]],
    ),
    (
        "cut the longer",
        columns({"x": [1, 2], "y": [3]}),
        columns({"x": [1], "y": [3]}),
        [{"x": 1, "y": 3}],
    ),
    (
        "check that axis 0 is rows",
        columns({"x": np.eye(2, 1), "y": [3]}),
        columns({"x": np.eye(2, 1).T, "y": [3]}),
        [{"x": [1, 0], "y": 3}],
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_rows(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)
