"""Sources that are refused: a user's own, generated ones, tables and stored arrays."""

import io
import pathlib
import socket

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxfeed as jf
from tests.cures.following import checkpoint, follow, refused, rest
from tests.support import listed

INT, FREE = jf.Spec((), "i8"), jf.Spec((None,), "i8")
ROWS = [{"x": 0}, {"x": 1}]
TWICE = pd.DataFrame([[1, 2]], columns=["x", "x"])


def own(*without, **members):
    """Returns a function that builds the plan of a `jf.Source` of `ROWS`, with other members."""
    usual = {"spec": {"x": INT}, "__len__": lambda _: 2, "read": lambda _, rows, __: {"x": rows}}
    kept = {name: member for name, member in usual.items() if name not in without}
    return lambda: jf.from_source(type("Own", (jf.Source,), kept | members)())


def measured(lengths):
    """Each row has one value in "x", and two in "y"."""
    return own(
        spec={"x": FREE, "y": FREE},
        read=lambda _, rows, __: {"x": rows[:, None], "y": rows[:, None].repeat(2, 1)},
        lengths=lambda _, rows: lengths(np.ones_like(rows)),
    )


def sharded(shards, function, **options):
    return lambda: jf.from_shards(shards, function, **options)


class Foreign:
    """An array of a library that jaxfeed does not know."""

    shape = (2,)

    def __array__(self, dtype=None, copy=None):
        return np.arange(2)


# Each is the advice, what is refused, what it says to write, and the rows of that.
CASES = [
    ("Set it to a tree of jf.Spec", own("spec"), own(), ROWS),
    ("for bytes, use hex()", own(fingerprint=b"a"), own(fingerprint=b"a".hex()), ROWS),
    ("chunk_rows", own(chunk_rows=-1), own(chunk_rows=2), ROWS),
    ("Return a tree like the spec", own(read=lambda _, rows, __: rows), own(), ROWS),
    ("Return one row for each index", own(read=lambda *_: {"x": [0, 1, 2]}), own(), ROWS),
    (
        "or return a dict by field",
        measured(lambda ones: ones),
        measured(lambda ones: {"x": ones, "y": 2 * ones}),
        [{"x": [0], "y": [0, 0]}, {"x": [1], "y": [1, 1]}],
    ),
    ("use str(path)", sharded([pathlib.Path("ab")], list), sharded(["ab"], list), ["a", "b"]),
    (
        "Return a list of rows",
        sharded([0, 1], lambda n: {"x": n}),
        sharded([0, 1], lambda n: [{"x": n}]),
        ROWS,
    ),
    (
        "or yield them",
        sharded([0, 1], lambda n: {"x": n}),
        sharded([0, 1], lambda n: (yield {"x": n})),
        ROWS,
    ),
    (
        "Drop the source instead",
        lambda: jf.concatenate([jf.from_shards([1], range, exclude=[1]), jf.arange(2)]),
        lambda: jf.concatenate([jf.arange(2)]),
        [0, 1],
    ),
    (
        "two columns named 'x'. Rename one",
        lambda: jf.from_table(TWICE),
        lambda: jf.from_table(TWICE.set_axis(["x", "y"], axis=1)),
        [{"x": 1, "y": 2}],
    ),
    (
        "or load it with np.asarray",
        lambda: jf.from_arrays({"x": Foreign()}, lazy=True),
        lambda: jf.from_arrays({"x": np.asarray(Foreign())}, lazy=True),
        ROWS,
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_rows(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)


@pytest.mark.parametrize(
    "empty",
    [
        lambda spec: jf.from_source([], spec),
        lambda spec: jf.from_generator(list, spec),
        lambda spec: jf.from_shards([0], range, spec),
    ],
    ids=["from_source", "from_generator", "from_shards"],
)
def test_a_source_with_no_rows_is_given_its_spec(empty):
    refused("has no rows to take a spec from. Pass spec=", lambda: empty(None).spec)
    assert empty(INT).spec == INT and listed(empty(INT).batch(2)) == []


def test_a_shard_resumes_once_it_yields_its_rows_again():
    def plan(count):
        return jf.from_shards([0], lambda _: range(count)).batch(100)

    before, state = checkpoint(plan(9000), 50)
    refused("must always yield the same rows", lambda: rest(plan(9), state))
    assert np.ravel(before + rest(plan(9000), state)).tolist() == list(range(9000))


def test_an_interrupted_generator_starts_afresh_in_a_new_iterator():
    interruptions = [KeyboardInterrupt()]

    def generate():
        yield from range(2)
        if interruptions:
            raise interruptions.pop()
        yield from range(2, 4)

    with iter(plan := jf.from_generator(generate, INT).batch(4)) as batches:
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        refused("Make a new iterator", lambda: batches)
    assert listed(plan) == [[0, 1, 2, 3]]


@pytest.mark.slow
def test_a_hugging_face_column_with_a_null_is_mended_or_removed(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for owner, name in (socket, "getaddrinfo"), (socket.socket, "connect"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("It needs no network."))
    import datasets

    def batches(dataset):
        return jf.from_source(dataset).batch(2)

    table = pa.table({"x": [0, 1], "y": [2, None]})
    holed, words = datasets.Dataset(table), "Mend or remove that column"
    follow(words, batches, holed, holed.remove_columns("y"), [{"x": [0, 1]}])
    mended = datasets.Dataset(table.set_column(1, "y", table["y"].fill_null(3)))
    assert listed(batches(mended)) == [{"x": [0, 1], "y": [2, 3]}]


def lazily(arrays):
    return jf.from_arrays(arrays, lazy=True)


def test_entries_of_varying_length_are_stored_on_one_axis_or_left_out(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(2)
        file.create_dataset("grid", (2, 1), h5py.vlen_dtype("i8"))
        line = file.create_dataset("line", (2,), h5py.vlen_dtype("i8"))
        line[0], line[1] = [1], [2, 3]
        follow("Store it with one axis", lazily, file["grid"], line, [[1], [2, 3]])
        follow("or leave it out", lazily, file, {"x": file["x"]}, ROWS)


def test_an_hdf5_file_object_is_kept_open_or_opened_by_its_path(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(2)
    with h5py.File(io.BytesIO(path.read_bytes())) as file:
        plan, words = lazily(file).batch(2), "Keep it open and use Threads"
        follow(words, plan.iterate, jf.Processes(1), jf.Threads(2), [{"x": [0, 1]}])
    refused("or open it by its path", lambda: plan)
    with h5py.File(path) as file:
        plan = lazily(file)
    assert listed(plan) == ROWS


def test_variables_of_a_dataset_are_chosen_and_transposed():
    import xarray

    data = xarray.Dataset({"x": (("lat", "time"), [[1, 2]]), "y": ("time", [3, 4]), "z": 0})
    chosen, rows = data[["x", "y"]].transpose("time", ...), [{"x": [1], "y": 3}, {"x": [2], "y": 4}]
    for read in (jf.from_arrays, lazily):
        follow('data[names].transpose("time", ...)', read, data, chosen, rows)


@pytest.mark.slow
def test_a_tensorstore_in_memory_is_copied_or_stored_in_files(tmp_path):
    import tensorstore

    def stored(place):
        spec = {"driver": "zarr", "kvstore": place}
        array = tensorstore.open(spec, create=True, shape=[2], dtype="int64").result()
        array[...] = [1, 2]
        return array

    def in_a_process(plan):
        return plan.map(np.negative).batch(2).iterate(jf.Processes(1))

    held, filed = stored("memory://"), stored(f"file://{tmp_path}")
    follow("Store it in files", in_a_process, lazily(held), lazily(filed), [[-1, -2]])
    follow("leave out lazy=True", in_a_process, lazily(held), jf.from_arrays(held), [[-1, -2]])
