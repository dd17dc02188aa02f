"""`from_table` gives what `read_arrow` gives for the same table."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather

import jaxfeed as jf
from tests.support import counts, listed, until_error

COLUMNS = {
    "id": [2**62 + 1, 1, 2, 3],
    "text": ["a", "é", "", "d"],
    "flag": [True, False, True, True],
    "tokens": [[1, 2], [], [3], [4, 5, 6]],
    "point": [{"x": 0.5 * n, "name": str(n)} for n in range(4)],
    "day": [datetime.date(2020, 1, n + 1) for n in range(4)],
}


def in_chunks(columns):
    table = pa.table(columns)
    return pa.concat_tables([table[:1], table[1:]])


@pytest.mark.parametrize("make", [pa.table, pa.record_batch, in_chunks, pd.DataFrame, pl.DataFrame])
def test_rows_are_those_of_read_arrow(make, tmp_path):
    feather.write_feather(pa.table(COLUMNS), tmp_path / "a.arrow")
    ours, theirs = jf.from_table(make(COLUMNS)), jf.read_arrow(tmp_path / "a.arrow")
    assert ours.spec == theirs.spec
    assert listed(ours.shuffle(0).padded_batch(3)) == listed(theirs.shuffle(0).padded_batch(3))
    assert ours[0]["id"] == 2**62 + 1


def test_consecutive_rows_are_those_that_are_taken_one_by_one():
    words = [str(n) for n in range(4)]
    lists = [[word] * n for n, word in enumerate(words)]
    table = {
        "map": pa.array(
            [dict.fromkeys(words[:n], "v") for n in range(4)], pa.map_(pa.utf8(), pa.utf8())
        ),
        "views": pa.array(lists, pa.list_view(pa.string_view())),
        "pairs": pa.array([[word, "b"] for word in words], pa.list_(pa.string(), 2)),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 4], ["a", "b"]),
        "codes": pa.array(words).dictionary_encode(),
        "structs": pa.array([[{"a": word} for word in each] for each in lists]),
    }
    rows = jf.from_table(pa.table(table))
    assert listed(rows[1:]) == listed(rows.select([3, 2, 1]))[::-1]
    assert listed(rows[2]["map"]["key"]) == ["0", "1"]


def test_a_null_fails_in_order_or_is_filled_and_counted():
    frame = pd.DataFrame({"n": pd.array([2**62 + 1, 2, None], "Int64"), "x": [0.5, 1, np.nan]})
    good, error = until_error(iter(jf.from_table(frame).batch(1)))
    assert len(good) == 2
    assert "from_table: row 2: 'n' is null or missing. Pass nulls=" in str(error)
    with iter(jf.from_table(frame, nulls={"n": -1, "x": 0}).batch(3)) as batches:
        assert next(batches)["n"].tolist() == [2**62 + 1, 2, -1]
        assert counts(batches)["filled_rows"] == 1


def test_only_an_index_with_a_name_is_a_column():
    frame = pd.DataFrame({0: [1, 2, 3], "kind": pd.Categorical(["a", "b", "a"])})
    assert listed(jf.from_table(frame.iloc[[2, 1]]))[0] == {"0": 3, "kind": "a"}
    assert listed(jf.from_table(frame.set_index("kind")))[1] == {"0": 2, "kind": "b"}


def test_bad_tables_are_refused_and_unused_columns_are_not_converted():
    frame = pd.DataFrame({"good": [1, 2], "mixed": [1, "a"]})
    assert listed(jf.from_table(frame, ["good"])) == [{"good": 1}, {"good": 2}]
    with pytest.raises(jf.SpecError, match="cannot hold the column 'mixed'"):
        jf.from_table(frame)
    with pytest.raises(jf.SpecError, match=r"no column 'bad'.*\['good', 'mixed'\]"):
        jf.from_table(frame, ["bad"])
    with pytest.raises(jf.SpecError, match="two columns named 'a'"):
        jf.from_table(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(TypeError, match="not dict. For a dict of columns, use from_arrays"):
        jf.from_table({"a": [1]})


def test_changing_a_batch_leaves_the_table_and_cache_sees_every_value(tmp_path):
    rows = jf.from_table(pa.table(COLUMNS))
    rows.padded_batch(2)[0]["id"][:] = 7
    assert rows[1]["id"] == 1
    for word in "ab":
        table = pa.table({"text": ["x", word, *["x"] * 98]})
        assert jf.from_table(table).cache(tmp_path)[1]["text"] == word


@pytest.mark.slow
def test_worker_processes_give_the_same_rows():
    rows = jf.from_table(pl.DataFrame(COLUMNS)).shuffle(0).padded_batch(2)
    assert listed(rows.iterate(jf.Processes(1))) == listed(rows)
