"""Functions that write to the rows that they are given."""

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import listed, until_error

VALUES = [[1, 2], [3], [4]]
ROWS = jf.from_arrays({"t": list(map(np.array, VALUES))})


def spoil(row):
    row["t"] += 100
    return True


@pytest.mark.parametrize("rows", [ROWS, ROWS.pack(2), ROWS.map(lambda r: {"t": np.ones((1, 2))})])
def test_what_a_filter_writes_does_not_reach_the_output(rows):
    assert listed(rows.filter(spoil)) == listed(rows)


def test_a_filter_gets_copies_of_large_rows_and_of_objects(tmp_path):
    large = jf.from_arrays({"t": np.arange(5 << 17).reshape(5, -1)})
    assert np.array_equal(next(iter(large.filter(spoil).batch(5)))["t"], large.batch(5)[0]["t"])
    (tmp_path / "a.jsonl").write_text('{"t": [{"k": 1}]}')
    rows = jf.read_jsonl(tmp_path / "a.jsonl", objects=["t"])
    kept = rows.filter(lambda row: row["t"][0].pop("k")).map(lambda row: row["t"][0]["k"])
    assert listed(kept) == [1]


def test_a_batched_filter_cannot_write_to_ragged_columns():
    def keep(columns):
        columns["t"].values[...] += 100

    with pytest.raises(ValueError, match="read-only"):
        list(ROWS.filter(keep, batched=True))


@pytest.mark.parametrize("count", [1, 4])
def test_a_batched_map_may_write_to_a_streams_columns(count):
    def add(columns):
        columns["t"] += 1
        return columns

    rows = jf.from_arrays({"t": np.zeros((count, 2), int)}).filter(lambda row: True)
    assert listed(rows.map(add, batched=True)) == [{"t": [1, 1]}] * count


@pytest.mark.parametrize("is_batched", [False, True])
def test_rows_before_an_error_are_written_to_once(is_batched):
    def add(row):
        row["t"] += 1000
        if np.any(row["t"] == 1100):
            raise jf.DataError("Bad")
        return row

    rows = jf.from_shards([0], lambda _: ({"t": np.full(2, n)} for n in range(200))).shuffle(
        0, window=1
    )
    found = []
    with pytest.raises(jf.DataError, match="Bad"):
        found.extend(row["t"].item(0) for row in rows.map(add, batched=is_batched))
    assert found == list(range(1000, 1100))


@pytest.mark.parametrize("lanes", [None, 2])
def test_objects_before_an_error_are_written_to_once(tmp_path, lanes):
    def with_prompt(row):
        row["said"].insert(0, "prompt")
        if row["said"][-1] == 9:
            raise jf.DataError("Bad")
        return len(row["said"])

    (tmp_path / "a.jsonl").write_text("".join(f'{{"said": [{n}]}}\n' for n in range(20)))
    rows = jf.read_jsonl(tmp_path / "a.jsonl", objects=["said"], stream=True).map(with_prompt)
    with iter(rows.batch(2, "drop", lanes=lanes)) as batches:
        before, error = until_error(batches)
    assert before == [[2, 2]] * 4 and "Bad" in str(error)


def test_a_filter_gets_copies_of_any_objects():
    rows = jf.from_source([{"t": [{"a": np.array([n])}, {"b": "text"}]} for n in range(3)])
    kept = rows.filter(lambda row: np.add(row["t"][0]["a"], 10, out=row["t"][0]["a"]).all())
    assert listed(kept.map(lambda row: row["t"][0]["a"][0])) == [0, 1, 2]


def add_one(value):
    value += 1
    return value


@pytest.mark.parametrize("is_batched", [False, True])
def test_fields_that_view_one_array_are_written_to_apart(is_batched):
    def shift(x):
        return {"inputs": x[..., :-1], "targets": x[..., 1:]}

    rows = jf.from_arrays(np.zeros((2, 3), int))
    rows = rows.map(shift, batched=True) if is_batched else rows.batch(2).map(shift)
    for row in rows.map(lambda row: row | {"inputs": add_one(row["inputs"])}):
        assert row["inputs"].all() and not row["targets"].any()


def test_what_a_function_keeps_is_not_written_to(tmp_path):
    table, values = [np.zeros((n + 1, n + 2), int) for n in range(3)], np.zeros(9, int)
    mapped = np.memmap(tmp_path / "a", int, "w+", shape=3)
    for plan in (
        jf.arange(3).map(lambda ids: [table[n] for n in ids], batched=True),
        jf.arange(3).map(lambda i: jf.Ragged(values[: len(i)], range(len(i) + 1)), batched=True),
        jf.arange(3).batch(3).map(lambda _: mapped),
        jf.arange(3).batch(3).map(lambda x: np.broadcast_to(x[:1], 3)),
    ):
        assert all((row == 1).all() for row in plan.map(add_one).repeat(2))
    assert not any(array.any() for array in (*table, values, mapped))
