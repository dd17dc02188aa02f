"""`sliding(within=)` on TFDS rows, which reads steps by an index."""

import gzip
import os
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.readers.tfds import tfds_steps
from tests.formats import writing
from tests.plan.test_sliding import runs_within
from tests.support import counts, listed, plain, until_error
from tests.tfds.preparing import (
    EPISODE,
    FORMATS,
    IMAGE,
    episode,
    episodes,
    features,
    prepared,
    sequence,
    tensor,
)

LENGTHS = [5, 0, 1, 12, 3, 7]


@pytest.fixture(scope="module", params=[*FORMATS, "unpacked"])
def rows(request, tmp_path_factory):
    form, packed = request.param.replace("unpacked", "tfrecord"), request.param != "unpacked"
    folder = episodes(tmp_path_factory.mktemp("episodes"), LENGTHS, form, packed=packed)
    return jf.read_tfds(folder, "train[1:]+train[:1]", nulls="zero").shuffle(1)


@settings(max_examples=12)
@given(length=st.integers(1, 8), stride=st.integers(1, 4), pad=st.booleans())
def test_runs_are_slices_of_whole_rows(rows, length, stride, pad):
    runs, expected = (
        rows.sliding(length, stride, within="steps", pad=pad),
        runs_within(rows, length, stride, pad),
    )
    assert listed(runs) == expected
    assert plain(runs[len(runs) - 1]) == expected[-1]


def test_only_the_steps_of_a_run_are_fetched_and_decoded(tmp_path, store, monkeypatch):
    store.put(f"{episodes(tmp_path, [200, 200], image_bytes=10_000)}/", "/data", recursive=True)
    runs = jf.read_tfds("counted://data").sliding(3, within="steps")
    expected = plain(jf.read_tfds(tmp_path).map(lambda row: row).sliding(3, within="steps")[300])
    unpackers, unpacker = [], zlib.decompressobj
    monkeypatch.setattr(zlib, "decompressobj", lambda: unpackers.append(1) or unpacker())
    store.reads.clear()
    assert plain(runs[300]) == expected
    assert len(unpackers) == 3
    assert 30_000 < sum(store.reads) < 50_000

    store.reads.clear()
    assert len(jf.read_tfds("counted://data").sliding(5, within="steps")) == 2 * 196
    assert sum(store.reads) < 100_000  # the scan was kept


def test_whole_records_are_unpacked_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds_steps, "_WHOLE_BYTES", 2000)
    rows = jf.read_tfds(episodes(tmp_path, LENGTHS, "parquet"), columns=["id", "steps/action"])
    runs = [plan.sliding(2, within="steps").shuffle(0).batch(9) for plan in (rows, rows.map(dict))]
    assert listed(runs[0]) == listed(runs[1])


def test_a_run_is_padded_as_its_whole_row_is(tmp_path):
    described = features(steps=sequence(sequence(tensor("int8"))))
    lists = {"steps/ragged_flat_values": [1, 2, 3, 4], "steps/ragged_row_lengths_0": [1, 3]}
    rows = jf.read_tfds(prepared(tmp_path, described, {"train": [lists]}), nulls="zero")
    assert listed(rows.sliding(1, within="steps")) == [
        {"steps": [[1, 0, 0]]},
        {"steps": [[2, 3, 4]]},
    ]


@pytest.mark.parametrize(
    "described", [tensor("int8", 4), tensor("int8", None), tensor("int8", 4, encoding="bytes")]
)
def test_runs_along_a_tensor(described, tmp_path):
    values = [bytes(range(4))] if "encoding" in described["tensor"] else [0, 1, 2, 3]
    rows = jf.read_tfds(prepared(tmp_path, features(x=described), {"train": [{"x": values}]}))
    assert listed(rows.sliding(3, within="x")) == [{"x": [0, 1, 2]}, {"x": [1, 2, 3]}]


def test_bad_episodes_are_named_or_skipped(tmp_path):
    short = episode(2, 4) | {"steps/count": [1]}
    examples = [episode(0, 3), b"\xff", short, episode(3, 2), episode(4, 1)]
    prepared(tmp_path, EPISODE, {"train": examples})
    with pytest.raises(jf.DataError, match=r"record 1 of .*well-formed"):
        jf.read_tfds(tmp_path).sliding(2, within="steps")
    with pytest.raises(jf.DataError, match=r'(?s)has 4 steps.*"count"\] has 1.*record 2 of'):
        jf.read_tfds(tmp_path, on_error="skip").sliding(2, within="steps")
    rows = jf.read_tfds(tmp_path, "train[:2]+train[3:]", on_error="skip")
    with iter(rows.sliding(2, within="steps")) as runs:
        assert [run["id"] for run in runs] == [0, 0, 3]
        assert (counts(runs)["bad_records"], counts(runs)["dropped_rows"]) == (1, 1)


@pytest.mark.parametrize(
    ("damaged", "sound_runs"), [(bytes([1, 4]) + bytes(999), 9), (b"task 1", 7)]
)
def test_damage_after_the_scan_is_found(damaged, sound_runs, tmp_path):
    (shard,) = episodes(tmp_path, [9, 9], shards=1, image_bytes=2000).glob("set-*")
    runs, before = jf.read_tfds(tmp_path).sliding(3, within="steps"), shard.stat()
    shard.write_bytes(shard.read_bytes().replace(damaged, damaged[:-1] + b"?"))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    found, error = until_error(iter(runs))
    assert len(found) == sound_runs
    assert isinstance(error, jf.DataError) and "record 1 of" in str(error)


def test_absent_lists_and_compressed_shards(tmp_path):
    empty = {"steps/seen/words/ragged_flat_values": [], "tags": []}
    empty["steps/seen/words/ragged_row_lengths_0"] = [0] * 3
    prepared(tmp_path, EPISODE, {"train": [episode(0, 2), episode(1, 3) | empty]})
    (shard,) = tmp_path.glob("set-*")
    shard.write_bytes(gzip.compress(shard.read_bytes()))
    rows = jf.read_tfds(tmp_path)
    assert listed(rows.sliding(2, within="steps")) == runs_within(rows, 2, 1, False)


def test_mangled_records_give_the_runs_of_their_whole_rows_or_are_skipped(tmp_path):
    rng, sound = np.random.default_rng(0), writing.example(episode(1, 4))
    records = np.tile(np.frombuffer(sound, np.uint8), (300, 1))
    records[np.arange(300), rng.integers(len(sound), size=300)] = rng.integers(256, size=300)
    prepared(tmp_path, EPISODE, {"train": list(map(bytes, records))})
    rows = jf.read_tfds(tmp_path, on_error="skip")
    leaves = ([s["action"], s["count"], *s["seen"].values()] for s in (r["steps"] for r in rows))
    rows = rows.select([len(set(map(len, each))) == 1 for each in leaves])
    assert 30 < len(rows) < 300
    assert repr(listed(rows.sliding(3, within="steps"))) == repr(runs_within(rows, 3, 1, False))


@pytest.mark.parametrize("form", FORMATS)
def test_strings_of_every_size_of_header_are_whole_and_are_let_go(form, tmp_path):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 2, 127, 128, 129, 16383, 16384, 0, 1]
    front, wrist = ([rng.bytes(size) for size in each] for each in (sizes, sizes[::-1]))
    step = features(front=IMAGE, time=tensor("int64"), wrist=tensor("string"))
    example = {"steps/front": front, "steps/time": sizes, "steps/wrist": wrist}
    prepared(tmp_path, features(steps=sequence(step)), {"train": [example] * 2}, form, shards=2)
    rows = jf.read_tfds(tmp_path)
    batch = rows.sliding(3, within="steps").batch(16)[0]["steps"]
    for name, strings in ("front", front), ("wrist", wrist):
        assert batch[name].tolist() == [strings[at : at + 3] for at in range(8)] * 2
    made, usual = batch["front"][5, 0], rng.bytes(129)
    del batch
    assert hash(made) == hash(front[5]) and sys.getrefcount(made) == sys.getrefcount(usual)


def test_damage_to_any_byte_of_a_string_is_found(tmp_path):
    described = features(steps=sequence(IMAGE))
    prepared(tmp_path, described, {"train": [{"steps": [b"first", b"", b"x" * 130]}]})
    runs, (shard,) = jf.read_tfds(tmp_path).sliding(3, within="steps"), tmp_path.glob("set-*")
    sound, status = shard.read_bytes(), shard.stat()
    start = sound.index(b"first") - 2
    for place in [*range(start, start + 14), start + 141]:
        with shard.open("r+b") as file:
            file.write(sound[:place] + bytes([sound[place] ^ 0x80]) + sound[place + 1 :])
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(jf.DataError, match="damaged since"):
            runs[0]
