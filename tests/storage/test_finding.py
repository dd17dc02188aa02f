"""Which files a reader takes, and what it says of the others."""

import ast
import gzip
import json
import os
import pathlib
import re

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


def test_what_is_plainly_no_data_is_counted(tmp_path, place):
    others = "make.py .old/c.txt _more/d.txt README.md LICENSE.txt Makefile"
    texts(tmp_path, "a.txt", *others.split())
    assert list(data := jf.read_text(place())) == ["a.txt"] and skipped(data) == 4
    assert list(jf.read_text(place() + "/*.txt")) == ["a.txt"]
    assert list(jf.read_text(place() + "/README*")) == ["README.md"]


@pytest.mark.parametrize(
    "name", ["b.json", "b.json.gz", "b.jsonl.lz4", "part-00001", "b.jl", "metamath.json"]
)
def test_a_file_that_may_be_a_shard_is_not_passed_over(tmp_path, place, name):
    saved(tmp_path / "a.jsonl", '{"x": 1}'), texts(tmp_path, "stats.json", "notes.txt")
    assert xs(jf.read_jsonl(place())) == [1]
    texts(tmp_path, name)
    saved(tmp_path / "c.jsonl.gz", gzip.compress(b'{"x": 2}'))
    with pytest.raises(jf.DataError, match=f"{name}.*may or may not be data") as caught:
        jf.read_jsonl(place())
    without, others = map(ast.literal_eval, re.findall(r"\[.*?\]", str(caught.value)))
    assert xs(jf.read_jsonl(without)) == [1, 2] and name in list(jf.read_text(others))


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("train-0.txt validation-0.txt", "splits .'train', 'val'."),
        ("valid.txt test.txt", "splits"),
        ("TrainData.txt testset.txt", "splits"),
        ("train_test_split/train.txt train_test_split/test.txt", "splits"),
        ("a.txt a.txt.gz", "come twice"),
        ("a.txt.xz a.txt.gz", "come twice"),
        ("a-0000-of-0003.txt a-0002-of-0003.txt", "2 of 3 shards.*a-0001-of-0003"),
        ("a_1_of_3.txt a_3_of_3.txt", "a_2_of_3"),
        ("a-00-of-99999999999.txt", "a-01-of"),
        ("a-0-of-1.txt a-0-of-2.txt a-1-of-2.txt", "two sets"),
        (f"a-0-of-1-{'a' * 16}.txt a-0-of-1-{'b' * 16}.txt", "two sets"),
    ],
)
def test_files_that_are_not_one_whole_set_are_read_only_by_name(tmp_path, place, names, words):
    texts(tmp_path, *names.split())
    for given in (folder := place(), folder + "/**/*"):
        with pytest.raises(jf.DataError, match=words):
            jf.read_text(given)
    assert list(jf.read_text([f"{folder}/{name}" for name in names.split()])) == names.split()


def test_a_pattern_may_choose_some_numbered_shards(tmp_path, place):
    texts(tmp_path, *(f"a-{n}-of-4.txt" for n in range(1, 5)))
    assert len(jf.read_text(place())) == 4 and len(jf.read_text(place() + "/a-[12]-*")) == 2


def test_shards_of_an_earlier_save_to_disk_are_left_out(tmp_path, place):
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(9)})
    rows.save_to_disk(tmp_path, num_shards=3)
    rows.select([7, 8]).save_to_disk(tmp_path, num_shards=1)
    assert xs(jf.read_arrow(place())) == [7, 8]
    datasets.DatasetDict(fit=rows, holdout=rows).save_to_disk(tmp_path / "both")
    with pytest.raises(jf.DataError, match="has the splits"):
        jf.read_arrow(place() + "/both")


def test_data_that_is_named_a_little_like_a_licence_is_read(tmp_path):
    texts(tmp_path, "license_plates.txt", "readme_0001.txt", "LICENSE-MIT.txt", "readme.de.txt")
    assert list(jf.read_text(tmp_path)) == ["license_plates.txt", "readme_0001.txt"]


def test_image_folders_that_would_give_wrong_labels_are_refused(tmp_path):
    for name in ("seg_train/a", "seg_train/b", "seg_test/b"):
        (tmp_path / name / "images").mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / name / "images/1.png")
    cases = {"": "splits", "seg_test": "lacks the class", "seg_train/**/*.png": "one label"}
    for given, words in cases.items():
        with pytest.raises(jf.DataError, match=words):
            jf.read_images(tmp_path / given)
    assert [row["label"] for row in jf.read_images(tmp_path / "seg_train")] == [0, 1]


def test_folders_that_a_pattern_matches(tmp_path, place):
    texts(tmp_path, "1.txt", "2.txt/part-0.txt", "3/a.txt", "4.txt/_SUCCESS")
    assert list(data := jf.read_text(place() + "/*")) == ["1.txt", "2.txt/part-0.txt"]
    assert skipped(data) == 1
    assert len(data := jf.read_text(place() + "/**/*.txt")) == 3 and skipped(data) == 0


def test_braces_brackets_and_sets(tmp_path, place):
    texts(tmp_path, "v[1]/a0.txt", "v[1]/b1.txt", "v[1]/b2.txt", "v[1]/c1.txt")
    folder, names = place() + "/v[1]", ["v[1]/b1.txt", "v[1]/b2.txt", "v[1]/c1.txt"]
    assert list(jf.read_text(folder + "/[bc]*.txt")) == names
    assert list(jf.read_text(folder + "/{c,b}{1..1}.txt")) == [names[2], names[0]]
    assert list(jf.read_text(folder + "/{c*,{b1,z*}}.txt")) == [names[2], names[0]]
    assert list(jf.read_text({f"{place()}/{name}" for name in names})) == names


def test_a_split_that_would_number_its_classes_differently_is_refused(tmp_path, place):
    for name in ("train/a", "train/b", "train/c", "val/b", "val/c", "test/a", "test/b"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / name / "1.png")
    for given in ("/val", "/val/*/*.png"):
        with pytest.raises(jf.DataError, match="lacks the class 'a'.*classes="):
            jf.read_images(place() + given)
    for split, classes, labels in (("val", ["a", "b", "c"], [1, 2]), ("test", None, [0, 1])):
        assert [r["label"] for r in jf.read_images(f"{place()}/{split}", classes=classes)] == labels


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


def test_a_delta_checkpoint_counts_only_if_whole_and_mapped_columns_are_refused(tmp_path):
    (log := tmp_path / "_delta_log").mkdir()
    adds = [{"path": f"{number}.parquet"} for number in range(3)]
    for number, add in enumerate(adds):
        table(tmp_path / add["path"], number)
        saved(log / f"{number:020}.json", json.dumps({"add": add}))
    pq.write_table(pa.table({"add": adds[:1]}), log / f"{2:020}.checkpoint.{1:010}.{2:010}.parquet")
    assert xs(jf.read_parquet(tmp_path)) == [0, 1, 2]
    mapped = {"metaData": {"configuration": {"delta.columnMapping.mode": "id"}}}
    saved(log / f"{3:020}.json", json.dumps(mapped))
    with pytest.raises(jf.DataError, match="column mapping"):
        jf.read_parquet(tmp_path)


@pytest.mark.parametrize("log", ["metadata/v2.metadata.json", "data/.hoodie/hoodie.properties"])
def test_iceberg_and_hudi_tables_are_read_only_by_their_files(tmp_path, place, log):
    table(tmp_path / "data/day=1/a.parquet", 1), texts(tmp_path, log)
    for given in ("", "/data", "/data/*/*.parquet"):
        with pytest.raises(jf.DataError, match="Iceberg or Hudi"):
            jf.read_parquet(place() + given)
    assert xs(jf.read_parquet([place() + "/data/day=1/a.parquet"])) == [1]


@pytest.mark.parametrize("stream", [False, True])
def test_partition_columns_come_from_the_folders_names(tmp_path, place, stream):
    written = {"x": [1, 2, 3], "code": ["01", "02", "a/b c"], "year": [2020, 2021, None]}
    pq.write_to_dataset(pa.table(written), tmp_path, partition_cols=["code", "year"])
    rows = listed(jf.read_parquet(place(), nulls={"year": -1}, stream=stream))
    assert pa.Table.from_pylist(rows).to_pydict() == written | {"year": [2020, 2021, -1]}
    one = place() + "/code=01"
    assert listed(jf.read_parquet(one, stream=stream)) == [{"x": 1, "year": 2020}]
    assert listed(jf.read_parquet(one, ["code"], stream=stream)) == [{"code": "01"}]
    table(tmp_path / "code=01/old.parquet", 0)
    with pytest.raises(jf.DataError, match="'year' is null"):
        list(jf.read_parquet(place() + "/code=01", stream=stream))


@pytest.mark.parametrize(
    ("name", "head", "words"),
    [
        ("a", b"PAR1", "Parquet"),
        ("meta.pkl", b"", "another kind"),
        ("a", b"MMIDIDX\0", "Megatron"),
    ],
)
def test_token_files_with_other_things_in_them(tmp_path, name, head, words):
    with pytest.raises(jf.DataError, match=words):
        jf.read_tokens(saved(tmp_path / name, head + bytes(8)), dtype="u2", length=2)


@pytest.mark.parametrize("stream", [False, True])
def test_tar_members_in_hidden_folders_are_read_and_hidden_ones_counted(tmp_path, stream):
    names = ["0.a", "job/.set/1.a", "bare", "._0.a", "__MACOSX/0.a", "2.a"]
    path = saved(tmp_path / "a.tar", tar([(name, b"x") for name in names]))
    with iter(jf.read_webdataset(path, stream=stream)) as rows:
        assert [row["__key__"] for row in rows] == ["0", "job/.set/1", "2"]
        assert rows.stats()["skipped_files"] == 1


def test_tfds_names_with_hyphens_and_a_misspelt_feature(tmp_path, caplog):
    for number, split in enumerate(["train", "test", "test-hard"]):
        saved(
            tmp_path / f"my-set-{split}.tfrecord-00000-of-00001", framed([example({"x": [number]})])
        )
    spec = jf.Spec((None,), "i8")
    assert xs(jf.read_tfrecord(tmp_path, {"x": spec}, split="test-hard")) == [[2]]
    assert xs(jf.read_tfrecord(tmp_path, {"x": spec}, split="test")) == [[1]] and not caplog.text
    with pytest.raises(jf.SpecError, match="'why'.*defaults="):
        jf.read_tfrecord(tmp_path, {"x": spec, "why": spec}, split="train")
    rare = jf.read_tfrecord(tmp_path, {"why": spec}, split="train", defaults={"why": []})
    assert listed(rare) == [{"why": []}]
