"""Files that a reader refuses, and the option or the repair that it names."""

import datetime
import glob
import gzip
import io
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.formats.writing import encoded, example, framed, picture, saved, tar
from tests.support import listed
from tests.tfds import preparing


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def parquet(columns, **options):
    pq.write_table(pa.table(columns), out := io.BytesIO(), **options)
    return out.getvalue()


def tokens(path, dtype="u2", length=2, **options):
    return jf.read_tokens(path, dtype=dtype, length=length, **options)


def csv(text, words, cure, rows):
    return words, jf.read_csv, text, {}, cure, rows


PAIR = np.array([1, 2], "u2")
LLM_C = bytes(np.pad(np.int32([20240520, 1, 2]), (0, 253))) + bytes(PAIR)
OLD = parquet(
    {"x": [1], "t": [datetime.datetime(1500, 1, 2)]},
    use_deprecated_int96_timestamps=True,
    store_schema=False,
)
APART = tar((name, b"x") for name in ["a.x", "b.x", "a.y", "b.y"])
# Each is the advice, a reader, its file, the options that are refused and the cure, and the rows.
OPTIONS = [
    csv("Report\na,b\nx,y\n", "pass skip_lines=", {"skip_lines": 1}, [{"a": "x", "b": "y"}]),
    csv("x,1\ny,2\n", "pass header=True", {"header": True}, [{"x": "y", "1": 2}]),
    csv(
        "x,1\ny,2\n", "pass names=", {"names": ["a", "b"]}, [{"a": "x", "b": 1}, {"a": "y", "b": 2}]
    ),
    csv("a,b;c\nx,y;z\n", "Pass delimiter=", {"delimiter": ";"}, [{"a,b": "x,y", "c": "z"}]),
    csv(
        "a,a\n1,2\n",
        "Pass names= and header=True",
        {"names": ["a", "b"], "header": True},
        [{"a": 1, "b": 2}],
    ),
    csv("a,b\nx,12%\n", "pass types=", {"types": {"b": str}}, [{"a": "x", "b": "12%"}]),
    csv('a,b\nx,"1,234"\n', 'pass decimal=","', {"decimal": ","}, [{"a": "x", "b": 1.234}]),
    csv("a;b\nx;1.234\n", 'Pass decimal="."', {"decimal": "."}, [{"a": "x", "b": 1.234}]),
    csv("a;b\nx;1.234\n", "as str", {"types": {"b": str}}, [{"a": "x", "b": "1.234"}]),
    csv(b"a,\xe9\n1,2\n", 'encoding="cp1252"', {"encoding": "cp1252"}, [{"a": 1, "é": 2}]),
    csv(
        "a,b\n1,2\n".encode("utf-16-le"),
        'encoding="utf-16-le"',
        {"encoding": "utf-16-le"},
        [{"a": 1, "b": 2}],
    ),
    ("Omit header=", tokens, bytes(PAIR), {"header": "llm.c"}, {}, [[1, 2]]),
    ("Pass that as dtype=", tokens, npy(PAIR), {"dtype": "i4"}, {}, [[1, 2]]),
    (
        "Pass that as dtype=",
        tokens,
        LLM_C,
        {"header": "llm.c", "dtype": "u4"},
        {"header": "llm.c"},
        [[1, 2]],
    ),
    ("lower length", tokens, bytes(PAIR), {"length": 4}, {"length": 1}, [[1], [2]]),
    ("dtype= is wrong", tokens, bytes(PAIR) + b"\3\0", {"dtype": "u4"}, {}, [[1, 2]]),
    ("Choose a wider type", tokens, bytes(PAIR), {"astype": "i2"}, {"astype": "i4"}, [[1, 2]]),
    ("Leave it out of columns=", jf.read_parquet, OLD, {}, {"columns": ["x"]}, [{"x": 1}]),
    (
        "Omit it, or make the tar",
        jf.read_webdataset,
        APART,
        {"stream": True},
        {"columns": ["__key__"]},
        [{"__key__": "a"}, {"__key__": "b"}],
    ),
    (
        "Omit it",
        jf.read_tfrecord,
        framed([b"a"]),
        {"split": "train"},
        {},
        [b"a"],
    ),
    (
        "Give its Spec the dtype bytes",
        lambda path, dtype=str: jf.read_tfrecord(path, {"x": jf.Spec((), dtype)}),
        framed([example({"x": [b"\xff"]})]),
        {},
        {"dtype": bytes},
        [{"x": b"\xff"}],
    ),
]


@pytest.mark.parametrize("case", OPTIONS, ids=[case[0] for case in OPTIONS])
def test_the_advised_option_gives_the_rows(case, tmp_path):
    words, read, data, given, cure, rows = case
    path = saved(tmp_path / "a", data)
    follow(words, lambda options: read(path, **options), given, cure, rows)


def linked(dereference):
    first, link = tarfile.TarInfo("a.x"), tarfile.TarInfo("b.x")
    link.type, link.linkname = (tarfile.REGTYPE, "") if dereference else (tarfile.LNKTYPE, "a.x")
    return first.tobuf() + link.tobuf() + bytes(1024)


def stream_of_x(path):
    return jf.read_webdataset(path, ["x"], stream=True)


TABLE = parquet({"x": [1]})
# Each is the advice, a reader, the file before and after the repair, and the rows.
REPAIRS = [
    ("Write it again", tokens, b"", bytes(PAIR), [[1, 2]]),
    ("Write it with np.save", jf.read_npy, bytes(PAIR), npy(PAIR), [1, 2]),
    ("with one np.save", jf.read_npy, npy(PAIR[:1]) + npy(PAIR[1:]), npy(PAIR), [1, 2]),
    ("Save numbers", jf.read_npy, npy(PAIR.astype(object)), npy(PAIR), [1, 2]),
    ("Save rows along axis 0", jf.read_npy, npy(PAIR[0]), npy(PAIR[:1]), [1]),
    ("Write or copy it again", jf.read_parquet, TABLE[:-9], TABLE, [{"x": 1}]),
    ("Remove that line", jf.read_csv, b"a,b\n1,x\na,b\n", b"a,b\n1,x\n", [{"a": 1, "b": "x"}]),
    (
        'write a quote as ""',
        jf.read_csv,
        b'a,b\n1,"x"y"\n',
        b'a,b\n1,"x""y"\n',
        [{"a": 1, "b": 'x"y'}],
    ),
    (
        "--sort=name",
        stream_of_x,
        APART,
        tar((name, b"x") for name in ["a.x", "a.y", "b.x", "b.y"]),
        [{"x": b"x"}] * 2,
    ),
    ("--hard-dereference", stream_of_x, linked(False), linked(True), [{"x": b""}] * 2),
]


@pytest.mark.parametrize("case", REPAIRS, ids=[case[0] for case in REPAIRS])
def test_the_advised_repair_gives_the_rows(case, tmp_path):
    words, read, wrong, right, rows = case
    follow(words, lambda data: read(saved(tmp_path / "a", data)), wrong, right, rows)


@pytest.mark.parametrize(
    ("names", "words", "pattern"),
    [
        ("train-0.txt validation-0.txt", "a pattern that matches only its files", "train-*"),
        ("a.txt a.txt.gz", "a pattern for one kind", "*.txt"),
        ("a-0-of-1.txt a-0-of-2.txt a-1-of-2.txt", "a pattern for one", "*-of-1.txt"),
        ("a-0-of-3.txt a-2-of-3.txt", "Fetch the rest", "a-0-*"),
    ],
)
def test_files_that_are_not_one_set_are_chosen_or_listed(tmp_path, names, words, pattern):
    for name in (names := names.split()):
        saved(tmp_path / name, name)
    refused(words, lambda: jf.read_text(tmp_path, stream=True))
    assert list(jf.read_text(tmp_path / pattern, stream=True)) == names[:1]
    assert list(jf.read_text(sorted(glob.glob(f"{tmp_path}/*")), stream=True)) == names


def test_the_rest_of_a_set_is_fetched(tmp_path):
    saved(tmp_path / "a-0-of-2.txt", "a")
    refused("Fetch the rest", lambda: jf.read_text(tmp_path))
    saved(tmp_path / "a-1-of-2.txt", "b")
    assert list(jf.read_text(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("read", [tokens, jf.read_npy])
def test_the_pattern_that_is_suggested_for_a_folder_reads_it(tmp_path, read):
    saved(tmp_path / "a.tokens", npy(PAIR[None]))
    with pytest.raises(jf.DataError, match="pattern such as") as raised:
        read(tmp_path)
    assert listed(read(str(raised.value).split("'")[-2])) == [[1, 2]]


def test_shards_are_left_out_of_a_dataset_by_its_paths_and_of_a_stream_by_name(tmp_path):
    first, _ = (saved(tmp_path / f"{name}.txt", name) for name in "ab")
    refused("leave those files out of the paths", lambda: jf.read_text(tmp_path, exclude="b.txt"))
    assert list(jf.read_text([first])) == ["a"]

    def read(exclude):
        return jf.read_text(tmp_path, stream=True, exclude=exclude)

    for cure in ("b.txt", tmp_path / "b.txt", "b*"):
        follow("Give a shard's path or name, or a pattern", read, "b", cure, ["a"])


@pytest.mark.parametrize("other", [{"x": [2]}, {"x": [2], "y": ["a"]}], ids=["missing", "type"])
def test_a_column_on_which_files_differ_is_left_out(tmp_path, other):
    saved(tmp_path / "0.parquet", parquet({"x": [1], "y": [1]}))
    saved(tmp_path / "1.parquet", parquet(other))
    words, rows = "Leave it out of columns=", [{"x": 1}, {"x": 2}]
    follow(words, lambda columns: jf.read_parquet(tmp_path, columns), None, ["x"], rows)


def test_npy_files_of_two_dtypes_are_read_apart(tmp_path):
    one, other = saved(tmp_path / "a", npy(PAIR)), saved(tmp_path / "b", npy(np.int32([3])))
    refused("cast one with map, and concatenate", lambda: jf.read_npy([one, other]))
    assert list(jf.concatenate([jf.read_npy(one).map(np.int32), jf.read_npy(other)])) == [1, 2, 3]


def test_tokens_in_fortran_order_are_read_as_rows(tmp_path):
    path = saved(tmp_path / "a.npy", npy(np.asfortranarray([PAIR, PAIR + 2])))
    follow("with read_npy", lambda read: read(path), tokens, jf.read_npy, [[1, 2], [3, 4]])


def test_a_bin_file_without_its_index_is_read_as_tokens(tmp_path):
    path = saved(tmp_path / "a.bin", bytes(PAIR))
    refused("use read_tokens", lambda: jf.read_megatron(tmp_path))
    assert listed(tokens(path)) == [[1, 2]]


def test_compressed_tokens_are_unpacked(tmp_path):
    path = saved(tmp_path / "a.bin.gz", gzip.compress(bytes(PAIR)))
    unpacked = saved(tmp_path / "a.bin", gzip.decompress(path.read_bytes()))
    follow("Unpack it first", tokens, path, unpacked, [[1, 2]])


def test_a_damaged_index_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(cache := tmp_path / "cache"))
    rows = jf.read_text(path := saved(tmp_path / "a", "a\n"))
    next(cache.rglob("table")).write_bytes(b"\1" * 8 + b"\2" * 16)
    refused("Delete jaxfeed's cache folder", lambda: rows)
    shutil.rmtree(cache)
    assert list(jf.read_text(path)) == ["a"]


def test_a_cache_that_cannot_be_written_is_moved(tmp_path, monkeypatch):
    def read(cache):
        monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / cache))
        return jf.read_text(tmp_path / "a")

    saved(tmp_path / "a", "a")
    follow("set JAXFEED_CACHE", read, "a", "cache", ["a"])


def test_folders_of_images_get_their_labels(tmp_path):
    def labels(paths=tmp_path, **options):
        return [row["label"] for row in jf.read_images(paths, **options)]

    for name in ("cat/1.png", "emu/1.png"):
        saved(tmp_path / name, encoded(picture(2, 2), "PNG"))
    refused("Add it, or pass a pattern that leaves it out", lambda: labels(classes=["emu"]))
    assert labels(tmp_path / "emu/*", classes=["emu"]) == [0]
    (tmp_path / "dog").mkdir()
    refused("list the classes in classes=", labels)
    assert labels(classes=["cat", "dog", "emu"]) == [0, 2]
    (tmp_path / "dog").rmdir()
    saved(tmp_path / "loose.png", b"x")
    refused(f"Move it, or pass '{tmp_path}/*/*'", labels)
    assert labels(f"{tmp_path}/*/*") == [0, 1]


@pytest.mark.parametrize(
    ("name", "is_cut"),
    [
        ("features.json", False),
        ("features.json", True),
        ("dataset_info.json", True),
        ("set-train.tfrecord-00001-of-00003", False),
    ],
)
def test_a_tfds_folder_is_copied_again(tmp_path, name, is_cut):
    path = preparing.numbered(tmp_path / "set") / name
    sound = path.read_bytes()
    path.write_bytes(sound[:-9]) if is_cut else path.unlink()
    with pytest.raises(jf.DataError, match="[Cc]opy"):
        list(jf.read_tfds(path.parent))
    path.write_bytes(sound)
    assert [row["id"] for row in jf.read_tfds(path.parent)] == list(range(20))


def test_tfds_shards_are_read_without_their_features_or_a_missing_one(tmp_path):
    folder, features = preparing.numbered(tmp_path), {"id": jf.Spec((), "i8")}
    (folder / "features.json").unlink()
    refused("Without it, use read_tfrecord", lambda: jf.read_tfds(folder))
    assert [row["id"] for row in jf.read_tfrecord(folder, features, split="train")] == [*range(20)]
    (folder / "set-train.tfrecord-00002-of-00003").unlink()
    refused("pass a list of them", lambda: jf.read_tfrecord(folder, features, split="train"))
    rows = jf.read_tfrecord(sorted(folder.glob("set-train*")), features)
    assert [row["id"] for row in rows] == list(range(len(rows))) and 0 < len(rows) < 20
