"""Parquet, Arrow and Hugging Face datasets."""

import datetime
import decimal
import sys

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import strategies as st
from pyarrow import feather

import jaxfeed as jf
from jaxfeed.readers.arrow.parquet import Parquet
from tests.formats.writing import public, saved
from tests.support import listed, plain, until_error


def stream(table, path, rows):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, rows)


WRITERS = {
    "parquet": lambda table, path, rows: pq.write_table(table, path, row_group_size=rows),
    "feather": lambda table, path, rows: feather.write_feather(table, path, chunksize=rows),
    "arrow stream": stream,
}


@pytest.fixture(params=WRITERS)
def read(request, tmp_path):
    def written(table, *args, rows=2, **options):
        WRITERS[request.param](pa.table(table), path := str(tmp_path / "a"), rows)
        reader = jf.read_parquet if request.param == "parquet" else jf.read_arrow
        return reader(path, *args, **options)

    return written


def test_every_kind_of_column(read):
    day, grids = datetime.date(2024, 1, 2), np.arange(18, dtype="f4").reshape(3, 2, 3)
    table = {
        "small": pa.array([1, 2, 3], pa.uint8()),
        "flag": [True, False, True],
        "text": pa.array(["é", "", "c"], pa.large_string()),
        "view": pa.array(["é", "", "c"], pa.string_view()),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "views": pa.array([["a"], [], ["b", "c"]], pa.list_(pa.string_view())),
        "raw": [b"\0", b"", b"a"],
        "day": [day] * 3,
        "time": pa.array([1, 2, 3], pa.time32("ms")),
        "price": [decimal.Decimal("1.5")] * 3,
        "ids": pa.array([[1], [], [2, 3]], pa.list_(pa.int32())),
        "pair": pa.array([[1, 2]] * 3, pa.list_(pa.int16(), 2)),
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
        "boxes": [[[1, 2], [3, 4]], [], [[5]]],
        "chat": [[{"role": "u", "n": [1]}], [], [{"role": "a", "n": []}]],
        "tags": pa.array([[("k", 1)], [], []], pa.map_(pa.string(), pa.int8())),
    }
    rows = read(table)
    expected = pa.table(table).to_pylist()
    for number, row in enumerate(expected):
        row["time"], row["grid"] = (
            datetime.timedelta(milliseconds=number + 1),
            grids[number].tolist(),
        )
        row["chat"] = {key: [turn[key] for turn in row["chat"]] for key in ("role", "n")}
        row["tags"] = {"key": [k for k, _ in row["tags"]], "value": [v for _, v in row["tags"]]}
    assert listed(rows) == expected
    assert rows.spec["pair"] == jf.Spec((2,), "i2") and rows.spec["grid"] == jf.Spec((2, 3), "f4")
    together = rows[np.array([2, 0, 1])]
    assert plain(together["ids"].values) == [2, 3, 1] and plain(together["ids"].offsets) == [
        0,
        2,
        3,
        3,
    ]
    together["small"][0] = 9  # the caller owns what it is given
    assert list(read(table, ["small"])) == [{"small": n} for n in (1, 2, 3)]


def test_nulls(read):
    table = {"n": [1, 2, None], "ids": [[1], None, [None, 2]], "s": [{"t": "a"}, None, {"t": None}]}
    with pytest.raises(jf.DataError, match="row 2 of .*'n' is null"):
        list(read(table, ["n"]))
    with iter(read(table, nulls={"n": -1, "ids": 7, "s.t": "?"})) as rows:
        assert listed(rows)[1:] == [
            {"n": 2, "ids": [], "s": {"t": "?"}},
            {"n": -1, "ids": [7, 2], "s": {"t": "?"}},
        ]
        assert rows.stats()["filled_rows"] == 2
    assert listed(read(table, on_error="skip")) == [{"n": 1, "ids": [1], "s": {"t": "a"}}]
    with pytest.raises(jf.SpecError, match="nulls names 'm'"):
        read(table, nulls={"m": 0})


def evened(value, shape, zero):
    if not shape:
        return zero if value is None else value
    return [evened(v, shape[1:], zero) for v in [*(value or ()), *[None] * shape[0]][: shape[0]]]


NESTED = st.lists(st.none() | st.lists(st.none() | st.integers(1, 9), max_size=3), max_size=3)


@hypothesis.given(st.lists(st.none() | NESTED, min_size=1, max_size=6))
def test_uneven_lists_are_padded_when_a_fill_is_given(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("t") / "a"
    pq.write_table(pa.table({"x": pa.array(rows, pa.list_(pa.list_(pa.int8())))}), path)
    found = jf.read_parquet(path, nulls="zero")
    for row, alone, together in zip(rows, found, found[np.arange(len(rows))]["x"], strict=True):
        shape = len(row or ()), max((len(inner or ()) for inner in row or ()), default=0)
        assert alone["x"].shape == together.shape == shape
        assert plain(alone["x"]) == plain(together) == evened(row, shape, 0)


def test_public_files():
    def expected(value, found):
        if isinstance(found, dict):
            return {key: expected(value[key], found[key]) for key in found}
        return evened(value, np.shape(found), "" if np.asarray(found).dtype.kind in "OU" else 0)

    for path in public("parquet/*"):
        theirs = pq.read_table(path).to_pylist()
        for row, found in zip(theirs, jf.read_parquet(path, nulls="zero"), strict=True):
            if "timestamp_col" in row:
                assert found.pop("timestamp_col") == np.datetime64(row.pop("timestamp_col"))
            assert found.keys() == row.keys()
            np.testing.assert_equal(plain(found), expected(row, found))


def test_files_must_agree(tmp_path):
    pq.write_table(pa.table({"x": [1], "y": [1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"y": [2], "x": ["1"]}), tmp_path / "2.PARQUET")
    saved(tmp_path / "_SUCCESS", "")
    assert list(jf.read_parquet(tmp_path, ["y"])) == [{"y": 1}, {"y": 2}]
    with pytest.raises(jf.SpecError, match=r"'x' is Spec\(\(\), str\) in .*2.PARQUET"):
        jf.read_parquet(tmp_path)


def test_a_shard_of_nulls_exact_decimals_and_by_products(tmp_path):
    price = [decimal.Decimal("123.3")]
    pq.write_table(pa.table({"s": [None], "v": [None], "p": price}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"s": ["a"], "v": [[1]], "p": price}), tmp_path / "2.parquet")
    saved(tmp_path / "_temporary/0/3.parquet", "partial")
    expected = [{"s": "", "v": [], "p": 123.3}, {"s": "a", "v": [1], "p": 123.3}]
    assert listed(jf.read_parquet(tmp_path, nulls="zero")) == expected


def test_damage(tmp_path):
    table, path = pa.table({"x": np.arange(400)}), tmp_path / "a"
    pq.write_table(table, path, row_group_size=100, write_page_checksum=True, use_dictionary=False)
    data, at = path.read_bytes(), pq.read_metadata(path).row_group(2).column(0).data_page_offset
    saved(path, data[: at + 200] + b"\xff\xff" + data[at + 202 :])
    before, error = until_error(iter(jf.read_parquet(path).batch(50)))
    assert len(before) == 4 and f"row 200 of '{path}' (row group 2, offset {at})" in str(error)
    assert [r["x"] for r in jf.read_parquet(path, on_error="skip")] == [
        *range(200),
        *range(300, 400),
    ]
    for reader in (jf.read_parquet, jf.read_arrow):
        with pytest.raises(jf.DataError, match="cut short"):
            reader(saved(path, data[:-20]))
    stream(table, path, 100)
    before, error = until_error(
        iter(jf.read_arrow(saved(path, path.read_bytes()[:-500])).batch(50))
    )
    assert len(before) == 6 and "row 300 of" in str(error) and "cut short" in str(error)


@pytest.fixture
def loads(monkeypatch):
    found, load = [], Parquet.load
    monkeypatch.setattr(
        Parquet, "load", lambda self, group, *rest: found.append(group) or load(self, group, *rest)
    )
    return found


def test_a_block_shuffle_decodes_each_group_once_within_the_budget(tmp_path, loads, caplog):
    pq.write_table(pa.table({"x": np.arange(400_000)}), tmp_path / "a", row_group_size=4000)
    rows, tight = jf.read_parquet(tmp_path / "a"), jf.Threads(2, memory=1_500_000)
    batches = list(rows.shuffle(0, block=4000, window=16_000).batch(100).iterate(tight))
    assert (np.sort(np.concatenate([b["x"] for b in batches])) == np.arange(400_000)).all()
    assert len(loads) == 100 and not caplog.records
    list(rows.shuffle(0).batch(100).take(10).iterate(tight))
    assert len(loads) > 300 and "shuffle(block=)" in caplog.text


def test_a_hugging_face_dataset_is_read_in_batches(monkeypatch):
    import datasets

    rows = [
        {"ids": list(range(n % 5)), "text": str(n), "chat": [{"role": "u"}]} for n in range(512)
    ]
    source, calls = datasets.Dataset.from_list(rows).select(range(511, -1, -1)), []
    get = datasets.Dataset._getitem
    monkeypatch.setattr(
        datasets.Dataset, "_getitem", lambda *a, **k: calls.append(1) or get(*a, **k)
    )
    assert listed(jf.from_source(source)[:9]) == [
        r | {"chat": {"role": ["u"]}} for r in rows[:-10:-1]
    ]
    transformed = source.with_transform(lambda batch: {"text": [t + "!" for t in batch["text"]]})
    for given, mark in ((source, ""), (transformed, "!")):
        calls.clear()
        texts = [t for batch in jf.from_source(given).padded_batch(128) for t in batch["text"]]
        assert texts == [row["text"] + mark for row in rows[::-1]] and len(calls) < 12


def test_parquet_needs_neither_pandas_nor_a_unicode_name(tmp_path, monkeypatch):
    columns = {kind: np.ones(2, kind) for kind in ("float16", "float32", "uint8", "bool")}
    pq.write_table(pa.table(columns), tmp_path / "a")
    path = (tmp_path / "a").rename(tmp_path / "caf\udce9.parquet")
    monkeypatch.setitem(sys.modules, "pandas", None)
    batch = jf.read_parquet(path).batch(2)[0]
    assert {name: leaf.dtype.name for name, leaf in batch.items()} == {n: n for n in columns}
