"""Datasets of TensorFlow Datasets that are damaged, or that hold what cannot be read."""

import functools
import json
import os
import shutil
import zlib

import pytest

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.cures.following import follow, refused
from tests.formats.writing import saved
from tests.support import listed
from tests.tfds.preparing import IMAGE, TEXT, features, numbered, prepared, sequence, tensor

AGAIN, IDS = "Prepare or copy the dataset again", [{"id": n} for n in range(20)]
ID = {"id": jf.Spec((), "i8")}
READERS = {"tfrecord": jf.read_tfrecord, "array_record": jf.read_array_record}
SQUARE, PACKED = tensor("uint8", None, None, encoding="zlib"), zlib.compress(b"\1\2")
SOUND = {"x/value": [PACKED], "x/shape": [1, 2]}
NESTED = {"x/ragged_flat_values": [1, 2], "x/ragged_row_lengths_0": [2]}


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (SQUARE, b"\xff", SOUND),
        (SQUARE, SOUND | {"x/shape": [1]}, SOUND),
        (SQUARE, SOUND | {"x/shape": [1, -2]}, SOUND),
        (SQUARE, SOUND | {"x/value": [b"text"]}, SOUND),
        (SQUARE, SOUND | {"x/value": [PACKED[:-2]]}, SOUND),
        (sequence(sequence(tensor("int8"))), NESTED | {"x/ragged_row_lengths_0": [3]}, NESTED),
    ],
)
def test_a_dataset_with_a_damaged_record_is_prepared_again(tmp_path, kind, wrong, right):
    def read(example):
        return jf.read_tfds(prepared(tmp_path, features(x=kind), {"train": [example]}))

    follow(AGAIN, read, wrong, right, [{"x": [[1, 2]]}])


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
def test_a_description_of_something_else_is_copied_again(tmp_path, name):
    def read(data):
        return jf.read_tfds(saved(tmp_path / name, data).parent)

    sound = (numbered(tmp_path) / name).read_bytes()
    follow(f"{name}' does not describe", read, '{"other": 1}', sound, IDS)


def test_features_of_another_dataset_are_replaced(tmp_path):
    def read(kind):
        return jf.read_tfds(saved(path, json.dumps(features(id=kind))).parent)

    path = numbered(tmp_path) / "features.json"
    follow("Check that features.json belongs to these shards", read, TEXT, tensor("int64"), IDS)


def test_shards_of_a_larger_dataset_are_prepared_again(tmp_path):
    smaller = (numbered(tmp_path, 9) / "dataset_info.json").read_bytes()
    saved(numbered(tmp_path) / "dataset_info.json", smaller)
    refused("Prepare or copy both again", lambda: jf.read_tfds(tmp_path))
    assert listed(jf.read_tfds(numbered(tmp_path))) == IDS


def test_the_folder_of_a_prepared_dataset_is_passed(tmp_path):
    numbered(tmp_path / "set/1.0.0")
    words = "Pass the folder of a dataset that TFDS has prepared"
    for wrong in (tmp_path / "absent", saved(tmp_path / "downloads/a.zip", "a").parent):
        follow(words, jf.read_tfds, wrong, tmp_path / "set", IDS)


def test_one_of_several_versions_is_read_by_the_suggested_pattern(tmp_path):
    numbered(tmp_path / "1.0.0"), numbered(tmp_path / "2.0.0", 9)
    with pytest.raises(jf.DataError, match="Pass one, without split=, such as") as raised:
        jf.read_tfrecord(tmp_path, ID, split="train")
    assert listed(jf.read_tfrecord(str(raised.value).split("'")[-2], ID)) == IDS


@pytest.mark.parametrize("form", READERS)
class TestTheReaderOfTheShards:
    def test_reads_text_as_bytes(self, tmp_path, form):
        described = features(id=tensor("int64"), x=TEXT)
        prepared(tmp_path, described, {"train": [{"id": [0], "x": [b"\xff"]}]}, form)
        words = (
            "Leave it out of columns=, or read it as bytes with read_tfrecord or read_array_record"
        )
        follow(words, functools.partial(jf.read_tfds, tmp_path, "train"), None, ["id"], IDS[:1])
        assert listed(READERS[form](tmp_path, {"x": jf.Spec((), bytes)})) == [{"x": b"\xff"}]

    @pytest.mark.parametrize("described", [sequence(TEXT), tensor("int64"), None])
    def test_needs_no_named_features(self, tmp_path, form, described):
        path = saved(numbered(tmp_path, form=form) / "features.json", json.dumps(described))
        if described is None:
            path.unlink()
        refused("read_tfrecord or read_array_record", lambda: jf.read_tfds(tmp_path))
        assert listed(READERS[form](tmp_path, ID, split="train")) == IDS


@pytest.mark.parametrize("size", [999, None])
def test_a_tensor_that_unpacks_to_too_much_is_left_out(tmp_path, monkeypatch, size):
    monkeypatch.setattr(limits, "RECORD_BYTES", 500)
    described = features(id=tensor("int64"), x=tensor("uint8", size, encoding="zlib"))
    prepared(tmp_path, described, {"train": [{"id": [0], "x": [zlib.compress(bytes(999))]}]})
    read = functools.partial(jf.read_tfds, tmp_path, "train")
    follow("500 bytes. Leave it out", read, None, ["id"], IDS[:1])


class TestSteps:
    RUNS = ({"steps": [b"one", b"two"]}, {"steps": [b"two", b"three"]})

    @pytest.fixture
    def runs(self, tmp_path, monkeypatch):
        monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
        episodes = {"train": [{"steps": [b"one", b"two", b"three"]}]}
        folder = prepared(tmp_path / "set", features(steps=sequence(IMAGE)), episodes)
        return lambda: jf.read_tfds(folder).sliding(2, within="steps")

    def test_are_read_from_a_new_copy_of_their_shard(self, runs, tmp_path):
        built, (shard,) = runs(), tmp_path.glob("set/set-*")
        sound, status = shard.read_bytes(), shard.stat()
        saved(shard, sound.replace(b"three", b"thre?"))
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
        refused("Copy the shard again", lambda: built)
        saved(shard, sound)
        assert listed(runs()) == [*self.RUNS]

    def test_are_indexed_again(self, runs, tmp_path):
        built, (index,) = runs(), tmp_path.rglob("cuts")
        saved(index, b"\x7f" * index.stat().st_size)
        refused("Delete jaxfeed's cache folder", lambda: built)
        shutil.rmtree(tmp_path / "cache")
        assert listed(runs()) == [*self.RUNS]
