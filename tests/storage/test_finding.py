"""Which files a reader takes, and what it says of the others."""

import json
import os
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jaxfeed as jf
from tests.formats.writing import example, framed, saved, tar
from tests.support import listed


def texts(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def skipped(data):
    return iter(data).stats()["skipped_files"]


def table(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": list(values)}), path)


def xs(data):
    return [row["x"] for row in listed(data)]


@pytest.fixture(params=["disk", "store"])
def place(request, tmp_path):
    """Returns the folder's path, or the URL of a copy of it."""

    def where():
        if request.param == "disk":
            return str(tmp_path)
        import fsspec

        for path in filter(pathlib.Path.is_file, tmp_path.rglob("*")):
            fsspec.filesystem("memory").pipe_file(str(path), path.read_bytes())
        return f"memory://{tmp_path}"

    return where


def test_markers_are_passed_over_in_silence(tmp_path, place, caplog):
    markers = "_SUCCESS _committed_12 _started_12 _metadata .DS_Store .a.crc _temporary/0.txt"
    texts(tmp_path, "a.txt", *markers.split())
    for data in (jf.read_text(folder := place()), jf.read_text(folder + "/*")):
        assert list(data) == ["a.txt"] and skipped(data) == 0
    assert not caplog.text


def test_anything_else_is_counted_and_mentioned_once(tmp_path, place, caplog):
    texts(tmp_path, "a.txt", "b.text", ".old/c.txt", "_more/d.txt", "README.md")
    data = jf.read_text(place())
    assert list(data) == ["a.txt"] and skipped(data) == 3
    assert len(caplog.records) == 1 and "b.text" in caplog.text


def test_folders_that_a_pattern_matches(tmp_path, place, caplog):
    texts(tmp_path, "1.txt", "2.txt/part-0.txt", "3/a.txt", "4.txt/_SUCCESS")
    assert list(data := jf.read_text(place() + "/*")) == ["1.txt", "2.txt/part-0.txt"]
    assert skipped(data) == 1 and "/3'" in caplog.text
    assert len(data := jf.read_text(place() + "/**/*.txt")) == 3 and skipped(data) == 0


def test_braces_brackets_and_sets(tmp_path, place):
    texts(tmp_path, "v[1]/a0.txt", "v[1]/b1.txt", "v[1]/b2.txt", "v[1]/c1.txt")
    folder, names = place() + "/v[1]", ["v[1]/b1.txt", "v[1]/b2.txt", "v[1]/c1.txt"]
    assert list(jf.read_text(folder + "/[bc]*.txt")) == names
    assert list(jf.read_text(folder + "/{c,b}{1..1}.txt")) == [names[2], names[0]]
    assert list(jf.read_text(folder + "/{c*,{b1,z*}}.txt")) == [names[2], names[0]]
    assert list(jf.read_text({f"{place()}/{name}" for name in names})) == names


def test_splits_that_are_read_together(tmp_path, caplog):
    texts(tmp_path, "train-0.txt", "validation-0.txt", "latest.txt")
    jf.read_text(tmp_path / "tr*")
    assert not caplog.text
    assert len(jf.read_text(tmp_path)) == 3 and "['train', 'val']" in caplog.text


def test_splits_are_not_classes(tmp_path):
    for name in ("train/cat/1.pgm", "valid/cat/1.pbm"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / name)
    with pytest.raises(jf.DataError, match="look like splits"):
        jf.read_images(tmp_path)
    assert len(jf.read_images(tmp_path / "train")) == 1
    assert [r["label"] for r in jf.read_images(tmp_path, classes={"valid", "train"})] == [0, 1]


@pytest.mark.parametrize("reader", [jf.read_text, jf.read_parquet, jf.read_npy, jf.read_tfrecord])
def test_a_pointer_file_is_refused(reader, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    with pytest.raises(jf.DataError, match="git lfs pull"):
        reader(saved(tmp_path / "a", pointer))


def test_a_delta_table_gives_its_live_files(tmp_path, place):
    for number in range(4):
        table(tmp_path / f"day=a b/{number}.parquet", number)
    add = [{"path": f"day=a%20b/{number}.parquet"} for number in range(4)]
    (log := tmp_path / "_delta_log").mkdir()
    pq.write_table(pa.table({"add": add[:2]}), log / f"{9:020}.checkpoint.parquet")
    actions = [{"remove": add[0]}, {"add": add[2]}]
    saved(log / f"{10:020}.json", "\n".join(map(json.dumps, actions)))
    assert xs(jf.read_parquet(place())) == xs(jf.read_parquet(place() + "/day=a b/*")) == [1, 2]
    assert xs(jf.read_parquet(place() + "/day=a b/3.parquet")) == [3]
    assert (
        xs(jf.read_parquet(os.path.dirname(place()) + f"/{{{tmp_path.name},{tmp_path.name}}}"))
        == [1, 2] * 2
    )
    saved(log / f"{11:020}.json", json.dumps({"add": {"path": "absent.parquet"}}))
    with pytest.raises(jf.DataError, match="absent.parquet.* is a live file"):
        jf.read_parquet(place())
    saved(log / f"{11:020}.json", json.dumps({"add": add[1] | {"deletionVector": {"n": 1}}}))
    with pytest.raises(jf.DataError, match="deletion vectors"):
        jf.read_parquet(place())


def test_token_files_with_other_things_in_them(tmp_path, caplog):
    header = np.array([20240520, 1, 4], "i4").tobytes()
    assert len(jf.read_tokens(saved(tmp_path / "a", header), dtype="u2", length=2)) == 3
    assert "llm.c" in caplog.text
    with pytest.raises(jf.DataError, match="Megatron"):
        jf.read_tokens(saved(tmp_path / "b", b"MMIDIDX\0\0\0"), dtype="u2", length=2)


def test_tar_members_that_are_passed_over(tmp_path, caplog):
    members = [("0.a", b"x"), (".set/1.a", b"y"), ("bare", b"z"), ("._0.a", b"")]
    path = saved(tmp_path / "a.tar", tar(members))
    for times in (1, 2):  # from the index, too
        assert len(data := jf.read_webdataset(path)) == 1 and skipped(data) == 2
        assert caplog.text.count(".set/1.a") == times


def test_tfds_names_with_hyphens_and_a_misspelt_feature(tmp_path, caplog):
    for number, split in enumerate(["train", "test", "test-hard"]):
        saved(
            tmp_path / f"my-set-{split}.tfrecord-00000-of-00001", framed([example({"x": [number]})])
        )
    spec = jf.Spec((None,), "i8")
    assert xs(jf.read_tfrecord(tmp_path, {"x": spec}, split="test-hard")) == [[2]]
    assert xs(jf.read_tfrecord(tmp_path, {"x": spec}, split="test")) == [[1]] and not caplog.text
    jf.read_tfrecord(tmp_path, {"x": spec, "why": spec}, split="train")
    assert "['why']" in caplog.text
