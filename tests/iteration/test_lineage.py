import re

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.iteration import lineage

# Each row holds its own number, from 1, so a batch tells its source rows.
LENGTHS = np.arange(600) % 7 + 1
VALUES = np.repeat(np.arange(1, 601), LENGTHS)
ROWS = jf.from_arrays({"x": jf.Ragged(VALUES, np.cumsum([0, *LENGTHS]))}).shuffle(0)


def odd(row):
    return row["x"][0] % 2


PLANS = {
    "padded": ROWS.padded_batch(8),
    "stacked": ROWS.padded_batch(4, pad_to=7).stack(2),
    "filtered": ROWS.filter(odd).map(dict).padded_batch(8),
    "multiplied": ROWS.flat_map(lambda row: [row, row]).shuffle(1, window=50).padded_batch(8),
    "bucketed": ROWS.map(dict).bucket([3, 7], 8, window=32),
    "packed": ROWS.pack(16, window=40).shuffle(1, window=9).batch(3),
    "split": ROWS.filter(odd).pack(5, split=True, window=40).batch(3).map(dict),
    "mixed": jf.mix([ROWS[:300].filter(odd), ROWS[300:]], [1, 2], on_exhausted="stop")
    .pack(16, window=30)
    .batch(2),
    "repeated": ROWS[:20].filter(odd).repeat().padded_batch(4).skip(2),
}


@pytest.mark.parametrize("step", [0, 1, 17])
@pytest.mark.parametrize("name", PLANS)
def test_the_rows_named_are_those_in_the_batch(name, step):
    (batch,) = PLANS[name].skip(step).take(1)
    found = lineage.source_rows(node_of(PLANS[name]), step)
    named = {int(re.fullmatch(r"row (\d+) of from_arrays", text)[1]) + 1 for text in found}
    assert named == set(batch["x"].ravel().tolist()) - {0}


def test_what_has_no_such_step_says_so():
    with pytest.raises(jf.SpecError, match="no step 38: the plan has 38"):
        lineage.source_rows(node_of(PLANS["filtered"]), 38)
    with pytest.raises(jf.SpecError, match="live"):
        lineage.source_rows(node_of(jf.from_generator(lambda: range(9))), 0)
