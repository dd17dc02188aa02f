"""`objects=`: columns that reach functions as they were written."""

import json

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import jaxfeed as jf

VALUES = [None, {"a": [1, {"b": None}]}, [{"role": "user"}, 2], "text", 1.5, {}, []]


def write(path, kind):
    if kind == "jsonl":
        path.write_text("".join(json.dumps({"n": n, "x": x}) + "\n" for n, x in enumerate(VALUES)))
        return jf.read_jsonl
    table = pa.table({"n": range(len(VALUES)), "x": pa.array(map(json.dumps, VALUES), pa.json_())})
    (parquet.write_table if kind == "parquet" else feather.write_feather)(table, path)
    return jf.read_parquet if kind == "parquet" else jf.read_arrow


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_mixed_values_pass_through_functions_unchanged(tmp_path, kind, stream):
    read = write(path := tmp_path / f"a.{kind}", kind)
    rows = read(path, objects=["x"], stream=stream, on_error="skip", nulls="zero")
    assert [row["x"] for row in rows] == VALUES
    passed = rows.map(lambda row: row | {"n": row["n"] + 1}).filter(lambda row: True).shuffle(0)
    texts = passed.map(lambda row: {"n": row["n"], "x": json.dumps(row["x"])})
    with texts.batch(7).iterate(jf.Threads(2)) as batches:
        (batch,) = batches
    assert sorted(zip(batch["n"], batch["x"])) == list(enumerate(map(json.dumps, VALUES), 1))
    with pytest.raises(jf.SpecError, match="json.dumps"):
        next(iter(rows.batch(2)))
    with pytest.raises(jf.SpecError, match="objects names 'y'"):
        read(path, objects=["y"], stream=stream)


def test_structs_and_maps_of_parquet(tmp_path):
    rows = [
        {"said": [{"role": "user", "name": None}], "counts": {"a": 1}},
        {"said": None, "counts": {}},
    ]
    said = pa.list_(pa.struct({"role": pa.string(), "name": pa.string()}))
    schema = pa.schema({"said": said, "counts": pa.map_(pa.string(), pa.int64())})
    parquet.write_table(pa.Table.from_pylist(rows, schema), path := tmp_path / "a.parquet")
    assert list(jf.read_parquet(path, objects=["said", "counts"])) == rows


@pytest.mark.parametrize("stream", [False, True])
def test_objects_pass_through_a_batched_function(tmp_path, stream):
    rows = write(path := tmp_path / "a.jsonl", "jsonl")(path, objects=["x"], stream=stream)
    passed = rows.map(lambda columns: columns | {"n": columns["n"] + 1}, batched=True)
    assert [(row["n"], row["x"]) for row in passed] == list(enumerate(VALUES, 1))
    texts = passed.map(lambda columns: {"x": list(map(json.dumps, columns["x"]))}, batched=True)
    assert next(iter(texts.batch(7)))["x"].tolist() == list(map(json.dumps, VALUES))


def test_a_batched_function_may_make_conversations():
    def said(number):
        return [{"role": "user", "content": str(number)}]

    rows = jf.from_arrays([1, 2, 3]).map(lambda ns: {"said": list(map(said, ns))}, batched=True)
    assert [row["said"] for row in rows] == [said(1), said(2), said(3)]
