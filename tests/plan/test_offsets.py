"""`sliding` by offsets and episodes, and the names of nested fields."""

import hypothesis
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import listed, plain
from tests.test_laws import LETTERS

OFFSETS = st.lists(st.integers(-3, 3), min_size=1, max_size=3)


@hypothesis.given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    OFFSETS,
    OFFSETS,
    st.integers(1, 3),
    st.sampled_from([False, True, "edge"]),
    st.sampled_from(["flat", "mapped", "within"]),
)
def test_offsets_agree_with_plain_python(lengths, seen, done, stride, pad, layout):
    episodes = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    expected = []
    for number, steps in enumerate(map(list, episodes)):
        reach = [0] if pad else [0, *seen, *done]
        for anchor in range(-min(reach), len(steps) - max(reach), stride):
            row = {"now": steps[anchor]}
            for name, offsets in {"seen": seen, "done": done}.items():
                real = [0 <= anchor + offset < len(steps) for offset in offsets]
                near = [steps[min(max(anchor + offset, 0), len(steps) - 1)] for offset in offsets]
                row[name] = [n * (is_real or pad == "edge") for n, is_real in zip(near, real)]
                row |= {f"{name}_valid": real} if pad else {}
            expected.append({"episode": str(number), "s": row})
    names, offsets = list(map(str, range(len(lengths)))), {"s/seen": seen, "s/done": done}
    if layout == "within":
        rows = jf.from_arrays(
            {"episode": names, "s": dict.fromkeys(("now", "seen", "done"), episodes)}
        )
        runs = rows.sliding(offsets, stride, within="s", pad=pad)
    else:
        steps = dict.fromkeys(("now", "seen", "done"), np.concatenate(episodes))
        rows = jf.from_arrays({"episode": np.repeat(names, lengths).tolist(), "s": steps})
        rows = rows.map(dict) if layout == "mapped" else rows
        runs = rows.sliding(offsets, stride, by="episode", pad=pad)
    assert listed(runs) == expected == listed(runs[::-1])[::-1]


def test_a_length_with_episodes_and_rows_of_many_shapes():
    rows = jf.from_arrays({"e": [7, 7, 3], "x": [[1], [2], [3, 4]]})
    assert listed(rows.sliding(2, by="e")) == [{"e": [7, 7], "x": [[1], [2]]}]
    last = {"e": [3, 3], "x": [[3, 4], [3, 4]], "step_valid": [True, False]}
    assert listed(rows.sliding(2, by="e", pad="edge"))[-1] == last
    with pytest.raises(jf.SpecError, match=r"shapes \(1,\) and \(2,\)"):
        listed(rows.sliding({"x": [0, 1]}))


def test_only_the_steps_that_are_used_are_read():
    fetched = []

    class Counting(zarr.storage.WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            fetched.append(key)
            return await super().get(key, prototype, byte_range)

    store = Counting(zarr.storage.MemoryStore())
    arrays = {n: zarr.create_array(store, name=n, data=np.arange(99), chunks=(1,)) for n in "abc"}
    runs = jf.from_arrays(arrays, lazy=True).sliding({"a": [-9, 0], "b": range(0, 30, 10)})
    fetched.clear()
    assert plain(runs[1]) == {"a": [1, 10], "b": [10, 20, 30], "c": 10}
    assert len(fetched) == 6


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (
            {"length": 2, "by": "e"},
            jf.DataError,
            "is 1 at row 3, as in an episode that began at row 0",
        ),
        ({"length": 2, "by": "f"}, jf.SpecError, "by is 'f'"),
        ({"length": 2, "by": "x"}, jf.SpecError, "several values"),
        ({"length": {"y": [0]}}, jf.SpecError, "is 'y'"),
        ({"length": {"x": [0.1]}}, jf.SpecError, "multiply by the rate"),
        ({"length": {"x": range(10**12)}}, jf.SpecError, "Give 1 to"),
        ({"length": 2, "pad": "wrap"}, jf.SpecError, "'wrap'"),
    ],
)
def test_mistakes_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        jf.from_arrays({"e": [1, 1, 2, 1], "x": np.zeros((4, 2))}).sliding(**arguments)


@pytest.mark.parametrize("name", ["a/x", '["a"]["x"]'])
def test_every_option_names_a_nested_field_alike(name):
    rows = jf.from_arrays({"a": {"x": [[1], [2, 3]], "y": [[4], [5]]}, "n": [1, 2]})
    (batch,) = listed(rows.padded_batch(2, {name: 3}, {name: 9}, side={name: "left"}))
    assert batch["a"]["x"] == [[9, 9, 1], [9, 2, 3]]
    assert [b["a"]["x"].shape for b in rows.bucket([2], 2, by=name)] == [(2, 2)]
    nested = rows.map(lambda row: {"a": row["a"]})
    (row,) = listed(nested.pack({name: 3, "a/y": 2}, segments=name))
    assert row["a"]["x_segment_ids"] == [1, 2, 2]
    assert listed(rows.map(lambda row: row["a"]["x"], lengths_from=name)) == [[1], [2, 3]]
    assert len(rows.sliding(2, within=name)) == 1
    with pytest.raises(jf.SpecError, match="names both"):
        rows.padded_batch(2, {"a": 3, name: 4})


def test_tokenize_takes_a_nested_field():
    rows = jf.from_arrays({"doc": {"text": ["a"], "id": [1]}, "only": {"text": ["b"]}})
    tokenize = jf.text.tokenize(LETTERS, field="doc/text")
    expected = {"doc": {"id": 1}, "only": {"text": "b"}, "tokens": [97]}
    assert listed(rows.map(tokenize)) == [plain(tokenize(rows[0]))] == [expected]
    assert sorted(rows.map(jf.text.tokenize(LETTERS, field="only/text"))[0]) == ["doc", "tokens"]


def test_lazy_xarray_gives_true_values_and_other_arrays_are_refused(tmp_path):
    values = np.array([[0.5, np.nan], [2.5, 3], [4, 5]])
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9, "chunks": (2, 2)}
    stored = xarray.Dataset({"wind": (("time", "x"), values)})
    stored.to_zarr(tmp_path / "a", encoding={"wind": packing}, consolidated=False)
    opened = xarray.open_zarr(tmp_path / "a", chunks=None, consolidated=False)
    with jf.from_arrays(opened, lazy=True)[::-1].batch(3).iterate(jf.Processes(1)) as batches:
        assert np.array_equal(next(batches)["wind"], values[::-1], equal_nan=True)

    with pytest.raises(jf.SpecError, match="first dimensions differ"):
        jf.from_arrays(opened.assign(turned=opened["wind"].T), lazy=True)

    class Remote:
        shape = (3,)

    with pytest.raises(jf.SpecError, match="Remote, which cannot be read lazily"):
        jf.from_arrays({"x": Remote()}, lazy=True)


@pytest.mark.parametrize("name", ["a/x", "a.x"])
def test_readers_name_a_nested_field_alike(tmp_path, name):
    (path := tmp_path / "a.jsonl").write_text('{"a": {"x": 1}}\n{"a": {"x": null}}\n')
    rows = jf.read_jsonl(path, types={name: "int8"}, nulls={name: 7})
    assert listed(rows)[1] == {"a": {"x": 7}} and rows.spec["a"]["x"].dtype == np.int8
