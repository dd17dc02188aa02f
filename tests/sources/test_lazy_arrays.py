"""`from_arrays` of h5py, Zarr and TensorStore arrays."""

import collections

import h5py
import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.sources import memory
from tests.support import as_host, listed, resumed, take, until_error

VALUES = np.arange(103 * 6, dtype=np.float32).reshape(103, 2, 3)
KINDS = [
    "h5py",
    "contiguous h5py",
    "zarr",
    "sharded zarr",
    "wrapped zarr",
    "tensorstore",
    "sliced tensorstore",
]


def stored(kind, folder):
    if "h5py" in kind:
        chunks = None if "contiguous" in kind else (8, 1, 3)
        file = h5py.File(folder / "a.h5", "w")  # which stays open, and so is locked
        return file.create_dataset("x", data=VALUES.astype(">f4"), chunks=chunks)
    values = np.concatenate([VALUES[:3], VALUES]) if "sliced" in kind else VALUES
    shards = (32, 2, 3) if "sharded" in kind else None
    array = zarr.create_array(folder / "a", data=values, chunks=(8, 1, 3), shards=shards)
    if "wrapped" in kind:  # which TensorStore cannot read in Zarr's place
        return zarr.open_array(zarr.storage.WrapperStore(array.store))
    if "zarr" in kind:
        return array
    opened = ts.open({"driver": "zarr3", "kvstore": f"file://{folder}/a"}).result()
    return opened[len(values) - len(VALUES) :]


@pytest.fixture(scope="module", params=KINDS)
def array(request, tmp_path_factory):
    return stored(request.param, tmp_path_factory.mktemp("arrays"))


def both(array):
    ids = np.arange(len(VALUES))
    return (jf.from_arrays({"x": x, "id": ids}, lazy=True) for x in (array, VALUES))


@settings(max_examples=8)
@given(st.lists(st.integers(0, 102), min_size=1, max_size=40), st.sampled_from([1, 5, 8, 16]))
def test_rows_are_those_of_the_array_in_memory(array, rows, block):
    for plan in (lambda ds: ds.select(rows), lambda ds: ds[rows[0] :].shuffle(0, block)):
        lazy, held = (plan(ds).batch(19) for ds in both(array))
        assert listed(lazy) == listed(held)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_a_list_beside_a_stored_array_refuses_to_add_a_list(lazy, batched):
    rows = jf.from_arrays({"x": zarr.array(np.arange(2)), "ids": [[1, 2], [3, 4]]}, lazy=lazy)

    def with_end(given):
        return [ids + [9] for ids in given["ids"]] if batched else given["ids"] + [9]  # noqa: RUF005

    with pytest.raises(TypeError, match=r"np\.concatenate"):
        rows.map(with_end, batched=batched)[0]


def test_it_resumes_and_hosts_read_their_rows(array):
    lazy, held = (ds.batch(20, remainder="drop") for ds in both(array))
    with iter(lazy) as batches:
        take(batches, 2)
        assert listed(resumed(lazy, batches.get_state())) == listed(batches)
    assert listed(as_host(lazy, 1, 2)) == listed(as_host(held, 1, 2))


def test_worker_processes_open_the_arrays_again(tmp_path_factory):
    arrays = {kind: stored(kind, tmp_path_factory.mktemp("arrays")) for kind in KINDS}
    plan = jf.from_arrays(arrays, lazy=True).shuffle(0, 8).batch(16)
    expected = jf.from_arrays(dict.fromkeys(KINDS, VALUES)).shuffle(0, 8).batch(16)
    with plan.iterate(jf.Processes(1)) as batches:
        assert listed(batches) == listed(expected)


class CountingStore(zarr.storage.WrapperStore):
    fetched = collections.Counter()  # noqa: RUF012

    async def get(self, key, prototype, byte_range=None):
        self.fetched[key] += key.startswith("c/")
        return await super().get(key, prototype, byte_range)


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize(
    "plan",
    [
        lambda ds: ds.batch(5),
        lambda ds: ds.batch(21),
        lambda ds: ds.shuffle(0, block=8, window=32).batch(5),
        lambda ds: ds.shuffle(0).batch(103),
    ],
)
def test_each_chunk_is_fetched_once(tmp_path, plan, threads):
    stored("zarr", tmp_path)
    array = zarr.open_array(CountingStore(zarr.storage.LocalStore(tmp_path / "a")))
    CountingStore.fetched.clear()
    batches = plan(jf.from_arrays(array, lazy=True))
    assert not CountingStore.fetched
    iter(batches).get_state()  # samples the first row
    CountingStore.fetched.clear()
    assert sum(map(len, batches.iterate(jf.Threads(threads)))) == 103
    assert list(CountingStore.fetched.values()) == [1] * 26


def test_text_and_rows_of_many_lengths_outlive_the_file_handle(tmp_path):
    words, runs = ["a", "bé", "", "cd", "e"], [np.arange(n, dtype="i4") for n in (1, 0, 3, 2, 1)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("word", data=words, chunks=(2,))
        file["fixed"] = np.array([b"a", b"bc", b"", b"d", b"e"])
        file.create_dataset("run", (5,), h5py.vlen_dtype("i4"), chunks=(2,))[:] = runs
        lazy, held = jf.from_arrays(file, lazy=True), jf.from_arrays(file)
    assert lazy.spec == held.spec
    assert listed(lazy.shuffle(0)) == listed(held.shuffle(0))
    assert listed(lazy[1:].padded_batch(2)) == listed(held[1:].padded_batch(2))
    texts = zarr.create_array({}, shape=(5,), dtype=str, chunks=(2,))
    texts[:] = words
    assert list(jf.from_arrays(texts, lazy=True)[1:]) == words[1:]


@pytest.mark.parametrize("kind", ["zarr", "wrapped zarr"])
def test_a_damaged_chunk_fails_after_the_good_batches(kind, tmp_path):
    array = stored(kind, tmp_path)
    (tmp_path / "a/c/5/1/0").write_bytes(b"damaged")
    good, error = until_error(iter(jf.from_arrays({"x": array}, lazy=True).batch(10)))
    assert len(good) == 4
    assert 'arrays["x"] at row 40 of from_arrays' in error.__notes__[0]


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", "c8", "M8[s]", "U3"])
def test_zarr_arrays_with_unwritten_chunks(tmp_path, zarr_format, dtype):
    group = zarr.open_group(tmp_path, zarr_format=zarr_format)
    fill = None if dtype[0] in "MU" else 1
    array = group.create_array("a/b", shape=(9, 2), dtype=dtype, chunks=(2, 1), fill_value=fill)
    array[:3] = np.arange(6).reshape(3, 2).astype(dtype)
    lazy, held = (jf.from_arrays(array, lazy=lazy).shuffle(0).batch(4) for lazy in (True, False))
    assert lazy.spec == held.spec and listed(lazy) == listed(held)


def test_columns_of_other_lengths_are_refused(tmp_path):
    with pytest.raises(jf.SpecError, match=r"arrays\[1\] has 2 rows, but arrays\[0\] has 103"):
        jf.from_arrays((stored("zarr", tmp_path), [1, 2]), lazy=True)


def test_arrays_that_another_process_cannot_open_are_refused():
    spec = {"driver": "zarr3", "kvstore": "memory://"}
    in_memory = ts.open(spec, create=True, dtype=ts.int32, shape=[4]).result()
    with h5py.File("unused", "w", driver="core", backing_store=False) as file:
        for array in (in_memory, file.create_dataset("x", data=np.arange(4))):
            with pytest.raises(Exception, match=r"memory://|not in a file on disk"):
                list(jf.from_arrays(array, lazy=True).batch(2).iterate(jf.Processes(1)))


def test_a_large_copy_warns_and_a_lazy_read_makes_none(tmp_path, monkeypatch, caplog):
    huge = zarr.create_array({}, shape=(10**9, 1000), dtype="f4", chunks=(4, 1000), fill_value=7)
    assert jf.from_arrays(huge, lazy=True)[10**9 - 1].sum() == 7000
    array = stored("zarr", tmp_path)
    jf.from_arrays(array)
    assert not caplog.text
    monkeypatch.setattr(memory, "_LARGE_COPY_BYTES", VALUES.nbytes - 1)
    copied = jf.from_arrays(array)
    assert "lazy=True" in caplog.text
    array[0] = -1
    np.testing.assert_array_equal(copied[0], VALUES[0])


def test_cache_tells_arrays_apart(tmp_path):
    for number in range(2):
        values = np.zeros(100, np.int32)
        values[1] = number  # a row that no sample holds
        array = zarr.create_array(tmp_path / f"{number}", data=values)
        assert jf.from_arrays(array, lazy=True).cache(tmp_path / "cache")[1] == number


@pytest.mark.parametrize("lazy", [False, True])
def test_a_zarr_group_is_a_dict_of_its_members(tmp_path, lazy):
    group = zarr.open_group(tmp_path / "g", mode="w")
    group.create_array("x", data=np.arange(5))
    group.create_group("inner").create_array("y", data=np.arange(5) * 2)
    assert jf.from_arrays(group, lazy=lazy)[3] == {"x": 3, "inner": {"y": 6}}
    assert jf.from_arrays((group["inner"], np.arange(5)), lazy=lazy)[3] == ({"y": 6}, 3)


@pytest.mark.parametrize("lazy", [False, True])
def test_packed_numbers_are_read_only_as_raw_ones(lazy):
    air = zarr.create_array({}, data=np.int16([5, 7]), attributes={"scale_factor": 0.1})
    with pytest.raises(jf.SpecError, match="scale_factor=0.1.*raw=True"):
        jf.from_arrays({"air": air}, lazy=lazy)
    assert list(jf.from_arrays(air, lazy=lazy, raw=True)) == [5, 7]
