"""Places, formats and rows that `save`, `load` and `cache` refuse."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.saving import cache, save_format
from tests.cures.following import follow, refused
from tests.formats.writing import saved
from tests.support import listed

ROWS, NUMBERS = jf.arange(3), [0, 1, 2]


def cached(path, rows=ROWS, **options):
    return rows.cache(path, **options)


def loaded(path, rows=ROWS, **options):
    rows.save(path, **options)
    return jf.load(path)


either_way = pytest.mark.parametrize("stored", [cached, loaded])


@pytest.mark.parametrize(
    ("words", "stored", "wrong"),
    [
        ("Pass the path of a folder", loaded, "{}/file"),
        ("To use another folder, save to another path", loaded, "{}/link"),
        ("To use another folder, give cache another path", cached, "{}/file"),
        ("Pass a local or mounted folder", cached, "memory://rows"),
    ],
)
def test_rows_are_stored_in_another_place(tmp_path, words, stored, wrong):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("absent/folder")
    follow(words, stored, wrong.format(tmp_path), tmp_path / "rows", NUMBERS)


@either_way
def test_room_is_made_on_a_full_disk(tmp_path, monkeypatch, stored):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        refused("The disk is full: make room", lambda: stored(tmp_path))
    assert listed(stored(tmp_path)) == NUMBERS


def test_load_gets_the_path_that_save_got(tmp_path):
    ROWS.save(tmp_path / "rows")
    follow("Pass the path that was given to save", jf.load, tmp_path, tmp_path / "rows", NUMBERS)


@pytest.mark.parametrize(("stored", "module"), [(cached, cache), (loaded, save_format)])
def test_a_later_format_is_read_by_the_release_that_wrote_it(tmp_path, monkeypatch, stored, module):
    def in_release(version):
        monkeypatch.setattr(module, "FORMAT_VERSION", version)
        return stored(tmp_path)

    in_release(2)
    follow("Upgrade jaxfeed", in_release, 1, 2, NUMBERS)


def test_a_cache_in_a_later_format_is_deleted(tmp_path):
    cached(tmp_path)
    (path,) = tmp_path.glob("*/manifest.json")
    saved(path, json.dumps(json.loads(path.read_text()) | {"version": 2}))
    refused("or: Delete that folder", lambda: cached(tmp_path))
    shutil.rmtree(path.parent)
    assert listed(cached(tmp_path)) == NUMBERS


def test_a_cache_that_was_removed_comes_back_with_the_plan(tmp_path):
    rows = cached(tmp_path / "rows")
    shutil.rmtree(tmp_path / "rows")
    refused("Build the plan again, which restores it", lambda: rows)
    assert listed(cached(tmp_path / "rows")) == NUMBERS


def test_a_shard_that_was_removed_is_saved_again(tmp_path):
    rows = loaded(tmp_path)
    next(tmp_path.glob("*.npz")).unlink()
    refused("if it is part of a save, run that again first", lambda: rows)
    assert listed(loaded(tmp_path)) == NUMBERS


@pytest.mark.parametrize("cure", ["copy", "delete the save", "delete the shard"])
def test_a_save_that_its_description_does_not_fit(tmp_path, cure):
    ROWS.save(out := tmp_path / "rows")
    shutil.copytree(out, tmp_path / "sound")
    described = json.loads((out / "shards.json").read_text())
    del described["checksum"]
    described["shards"][0]["arrays"]["0.values"] += 9999
    saved(out / "shards.json", save_format.sealed(described))
    refused("Copy the save again, or delete it and save again", lambda: jf.load(out))
    if cure == "copy":
        shutil.copytree(tmp_path / "sound", out, dirs_exist_ok=True)
    else:
        shutil.rmtree(out) if cure == "delete the save" else next(out.glob("*.npz")).unlink()
        ROWS.save(out)
    assert listed(jf.load(out)) == NUMBERS


@either_way
@pytest.mark.parametrize("owner", ["source", "store"])
def test_rows_from_urls_get_a_version(tmp_path, stored, owner):
    def read(version):
        versions = {owner: version}
        rows = jf.from_shards(["memory://a"], contents.get, version=versions.get("source"))
        options = {"overwrite": True} if stored is loaded else {}
        return stored(tmp_path, rows, version=versions.get("store"), **options)

    contents = {"memory://a": [1]}
    follow("Give it a version=, and change that", read, None, 1, [1])
    contents["memory://a"] = [2]
    assert listed(read(2)) == [2]


@either_way
@pytest.mark.parametrize(
    ("rows", "plainly"),
    [
        (jf.from_source([np.array([1]), np.array([[2]])], jf.Spec(None, "i8")), np.ravel),
        (jf.from_arrays(np.array([[1], [2]]).view([("x", "i8")])), lambda row: row["x"]),
    ],
    ids=["rank", "dtype"],
)
def test_rows_get_one_rank_and_a_plain_dtype(tmp_path, stored, rows, plainly):
    words = "Give it one rank and a plain dtype in a map"
    follow(words, lambda plan: stored(tmp_path, plan), rows, rows.map(plainly), [[1], [2]])


def test_saves_that_run_at_once_get_a_path_each(tmp_path):
    def both(other):
        def with_another_save(shard):
            ROWS.save(tmp_path / other, overwrite=True)
            return [shard]

        rows = jf.from_shards([7], with_another_save, jf.Spec((), "i8"), version=1)
        first = loaded(tmp_path / "a", rows, overwrite=True)
        return [*first, *jf.load(tmp_path / other)]

    follow("Give each a path", both, "a", "b", [7, *NUMBERS])
