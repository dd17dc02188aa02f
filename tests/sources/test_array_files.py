import gzip
import os
import pathlib
import shutil

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import described, listed, until_error

linux_only = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")


def tokens(paths, length=4):
    return jf.read_tokens(paths, dtype="uint16", length=length)


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, start, stop in [("b", 100, 110), ("a", 0, 9), ("c", 200, 204)]:
        np.arange(start, stop, dtype="u2").tofile(folder / f"{name}.bin")
    return folder


def test_rows_come_from_sorted_files_and_the_rest_is_counted(shards):
    ds = tokens(shards / "*.bin")
    assert ds.spec == jf.Spec((4,), "uint16")
    assert listed(ds) == [list(range(start, start + 4)) for start in (0, 4, 100, 104, 200)]
    assert iter(ds.batch(2)).stats()["unused_tokens"] == 3
    assert tokens([shards / "c.bin", str(shards / "[ab].bin")])[1][0] == 0


@pytest.mark.parametrize("copies", [1, 2])
def test_tokens_widen_as_they_are_gathered(tmp_path, copies):
    data = np.arange(600_000).astype("u2").reshape(-1, 1000)
    data.tofile(path := tmp_path / "t.bin")
    ds = jf.read_tokens([path] * copies, dtype="u2", length=1000, astype="i4")
    found = ds[index := np.random.default_rng(0).permutation(len(ds))]
    assert found.dtype == np.int32 and (found == data[index % 600]).all()
    with pytest.raises(jf.SpecError, match="cannot hold every uint16"):
        jf.read_tokens(path, dtype="u2", length=1000, astype="i2")


@pytest.mark.parametrize("width", [3, 10_000])
def test_a_shuffle_across_files_equals_one_across_an_array(tmp_path, width):
    data = np.random.default_rng(0).integers(1000, size=(30, width), dtype="u2")
    for number, piece in enumerate(np.split(data, [7, 7, 20])):
        np.save(tmp_path / f"{number}.npy", piece)
    found, expected = jf.read_npy(tmp_path / "*.npy"), jf.from_arrays(data)
    assert listed(found.shuffle(0).batch(8)) == listed(expected.shuffle(0).batch(8))


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(24).reshape(4, 3, 2)),
        np.arange(4, dtype=">f4"),
        np.array(["a", "bé"]),
        np.zeros((0, 3)),
        np.zeros((3, 0)),
    ],
)
def test_npy_reads_as_numpy_does(tmp_path, array):
    np.save(path := tmp_path / "odd [1].npy", array)
    assert listed(jf.read_npy(path)) == array.tolist()
    assert listed(jf.read_npy([path, path])) == array.tolist() * 2


def test_npy_files_may_differ_in_row_shape_but_not_dtype(tmp_path):
    for name, array in {"a": np.ones((1, 2)), "b": np.ones((1, 3)), "c": np.ones(1, "i4")}.items():
        np.save(tmp_path / name, array)
    assert listed(jf.read_npy(tmp_path / "[ab].npy")[np.array([1, 0])]) == [[1] * 3, [1] * 2]
    with pytest.raises(jf.SpecError, match=r"c\.npy' holds int32"):
        jf.read_npy(tmp_path / "*.npy")


def test_a_npy_header_is_never_read_as_tokens(tmp_path):
    np.save(path := tmp_path / "t.npy", np.arange(8, dtype="u2"))
    assert listed(tokens(path)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(jf.DataError, match="holds uint16, not int32"):
        jf.read_tokens(path, dtype="int32", length=2)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.bin", b"", "is empty"),
        ("x.bin", b"123456789", "cut short"),
        ("x.bin", b"1234", "too few for one row"),
        ("x.bin.GZ", gzip.compress(b"0" * 64, mtime=0), "Unpack it"),
    ],
)
def test_bad_token_files_are_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jf.DataError, match=f"{name}.*{words}"):
        tokens(tmp_path / name)


def test_bad_paths_are_named(tmp_path):
    for path, words in [(tmp_path / "no", "not exist"), (tmp_path / "*", "no file"), ([], "empty")]:
        with pytest.raises(FileNotFoundError, match=words):
            tokens(path)
    with pytest.raises(jf.DataError, match="is a directory"):
        tokens(tmp_path)


def test_npy_cut_at_any_byte_is_refused(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(3))
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(jf.DataError, match=r"x\.npy.*cut short"):
            jf.read_npy(path)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]))
    with pytest.raises(jf.DataError, match="pickled"):
        jf.read_npy(tmp_path / "x.npy")


def test_a_file_cut_during_the_run_is_an_error_not_a_crash(tmp_path):
    np.zeros(1 << 20, "u2").tofile(path := tmp_path / "x.bin")
    batches = tokens(path, 4096).batch(2).iterate(jf.Threads(0))
    next(batches)
    os.truncate(path, 10)
    with pytest.raises(jf.DataError, match="has 10 bytes, but had 2097152"):
        list(batches)


def test_an_error_names_the_file_and_its_row(shards):
    ds = tokens(shards / "*.bin").map(lambda row: 1 // (int(row[0]) - 104))
    _, error = until_error(iter(ds.shuffle(0).batch(1)))
    assert f"row 1 of {str(shards / 'b.bin')!r}" in described(error)


def test_state_survives_a_move_but_not_a_rename(shards, tmp_path):
    state = iter(tokens(shards / "*.bin")).get_state()
    moved = shutil.move(shards, tmp_path / "elsewhere")
    iter(tokens(moved / "*.bin")).set_state(state)
    (moved / "c.bin").rename(moved / "d.bin")
    with pytest.raises(jf.StateError, match='"files" digest'):
        iter(tokens(moved / "*.bin")).set_state(state)


@linux_only
def test_shards_hold_no_descriptors_and_are_unmapped_at_close(tmp_path):
    for number in range(300):
        np.arange(8, dtype="u2").tofile(tmp_path / f"{number}.bin")
    before = len(os.listdir("/proc/self/fd"))
    maps = pathlib.Path("/proc/self/maps")
    with iter(tokens(tmp_path / "*.bin").shuffle(0).repeat().batch(600)) as batches:
        held = next(batches)
        assert maps.read_text().count(str(tmp_path)) >= 300
        assert len(os.listdir("/proc/self/fd")) <= before + 2
    assert str(tmp_path) not in maps.read_text()
    assert held.sum() == 300 * 28
