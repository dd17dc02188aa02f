"""Saves and caches that are refused or damaged."""

import os
import shutil

import numpy as np
import pytest

import jaxfeed as jf
from tests.cures.following import checkpoint, failure, refused, rest
from tests.streams.corpora import ids
from tests.support import listed

ROWS = jf.arange(200).map(lambda n: {"id": n, "wide": np.full(1000, n)})
SHARD = "shard-000001-000000"


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def replace(path):
    shutil.copy(path.with_name("shard-000000-000000.npz"), path)


@pytest.mark.parametrize("spoil", [flip, replace])
def test_a_damaged_shard_is_saved_again_and_the_run_goes_on(tmp_path, spoil):
    ROWS.save(tmp_path)
    spoil(path := tmp_path / f"{SHARD}.npz")
    before, state = failure("delete it and run the save again", jf.load(tmp_path).batch(4))
    path.unlink()
    ROWS.save(tmp_path)
    assert before and ids(before + rest(jf.load(tmp_path).batch(4), state)) == list(range(200))


@pytest.mark.parametrize("name", ["saved.json", "shards.json", f"{SHARD}.json"])
def test_a_damaged_description_is_deleted_and_saved_again(tmp_path, name):
    ROWS.save(tmp_path)
    before, state = checkpoint(jf.load(tmp_path).batch(4), 3)
    if name.startswith("shard-"):
        (tmp_path / "shards.json").unlink()
    flip(tmp_path / name)
    refused("delete it and save again", lambda: jf.load(tmp_path))
    (tmp_path / name).unlink()
    ROWS.save(tmp_path)
    assert ids(before + rest(jf.load(tmp_path).batch(4), state)) == list(range(200))


@pytest.mark.parametrize("name", ["0.values", "manifest.json"])
def test_a_damaged_cache_is_deleted_and_the_run_goes_on(tmp_path, name):
    before, state = checkpoint(ROWS.cache(tmp_path).batch(4), 3)
    (path,) = tmp_path.glob(f"*/{name}")
    path.write_bytes(path.read_bytes()[:-1])
    refused("Delete that folder, and it will be built again", lambda: ROWS.cache(tmp_path))
    shutil.rmtree(path.parent)
    assert ids(before + rest(ROWS.cache(tmp_path).batch(4), state)) == list(range(200))


def test_what_is_endless_is_stored_before_it_repeats(tmp_path):
    rows = jf.arange(2)
    refused("Cache, then repeat", lambda: rows.repeat().cache(tmp_path / "a"))
    refused("Save, then repeat", lambda: rows.repeat().save(tmp_path / "b"))
    rows.save(tmp_path / "b")
    for stored in (rows.cache(tmp_path / "a"), jf.load(tmp_path / "b")):
        assert listed(stored.repeat().take(3)) == [0, 1, 0]


def test_a_save_of_a_save_goes_to_another_path_and_both_are_joined(tmp_path):
    jf.arange(2).save(one := tmp_path / "a")
    rows = jf.load(one).map(lambda n: n + 2)
    refused("Save to another path", lambda: rows.save(one, overwrite=True))
    rows.save(other := tmp_path / "b")
    refused("load each, and join them with jf.concatenate", lambda: jf.load([one, other]))
    assert listed(jf.concatenate([jf.load(one), jf.load(other)])) == [0, 1, 2, 3]


def test_parts_save_what_they_can_into_a_folder_that_was_cleared(tmp_path):
    rows, out = jf.from_shards(range(4), lambda n: [n]), tmp_path / "out"
    jf.arange(9).save(out)
    refused("Delete the old save first", lambda: rows.save(out, part=(0, 2), overwrite=True))
    shutil.rmtree(out)
    refused("apply the rest to jf.load", lambda: rows.take(3).save(out, part=(0, 2)))
    for part in range(2):
        rows.save(out, part=(part, 2))
    assert listed(jf.load(out).take(3)) == [0, 1, 2]


def test_parts_with_their_own_copies_share_a_version(tmp_path):
    def save(folder, part, **options):
        (path := tmp_path / f"{part}/a.txt").parent.mkdir(exist_ok=True)
        path.write_text("a\n" * 200)
        os.utime(path, (part, part))
        jf.read_text(path).save(tmp_path / folder, part=(part, 2), **options)

    save("plain", 0)
    refused("give all parts one version= from the start", lambda: save("plain", 1))
    for part in range(2):
        save("tagged", part, version=1)
    assert list(jf.load(tmp_path / "tagged")) == ["a"] * 200
