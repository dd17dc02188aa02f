"""A cache or a save never gives the rows of other code, other inputs or another plan."""

import functools
import json
import os
import pathlib
import threading
import types
import zlib

import numpy as np
import pytest
from absl import flags

import jaxfeed as jf
from tests.support import listed


def in_module(factor):
    settings = types.ModuleType("settings")
    settings.FACTOR = factor
    return lambda n: n * settings.FACTOR


def in_helper(factor):
    module = {"__name__": "cleaning"}
    exec(f"def inner(n): return n * {factor}\ndef outer(n): return inner(n)", module)
    return module["outer"]


def in_object(factor):
    class Scale:
        def __call__(self, n):
            return n * self.table["factor"]

    (scale := Scale()).table = {"factor": factor}
    return scale


def in_class(factor):
    class Scale:
        _FACTOR = factor

        def __call__(self, n):
            return n * self._FACTOR

    return Scale()


def in_cached_method(factor):
    module = {"__name__": "cleaning", "functools": functools}
    exec(f"@functools.cache\ndef factor(): return {factor}", module)
    steps = [module["factor"]]
    return lambda n: n * steps[0]()


def in_flags(factor):
    flags.DEFINE_integer("factor", factor, "", flag_values=(values := flags.FlagValues()))
    values.mark_as_parsed()
    return lambda n: n * values.factor


def in_environment(factor):
    os.environ["JAXFEED_TEST_FACTOR"] = str(factor)
    return lambda n: n * int(os.environ["JAXFEED_TEST_FACTOR"])


def in_file_of_config(factor):
    in_file(factor)
    config = {"paths": ["factor.txt"]}
    return lambda n: n * int(pathlib.Path(config["paths"][0]).read_text())


def in_array(factor):
    return functools.partial(np.dot, np.array(factor))


def in_file(factor):
    (path := pathlib.Path("factor.txt")).write_text(str(factor))
    return lambda n: n * int(path.read_text())


def in_named_file(factor):
    in_file(factor)
    return lambda n: n * int(pathlib.Path("factor.txt").read_text())


@pytest.mark.parametrize(
    "scaling", [function for name, function in globals().items() if name.startswith("in_")]
)
def test_a_cache_is_rebuilt_and_a_save_refused(scaling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXFEED_TEST_FACTOR", "")
    (rows := jf.arange(3).map(scaling(2))).save("saved")
    rows.save("saved")
    assert listed(rows.cache("cache")) == [0, 2, 4]
    rows = jf.arange(3).map(scaling(30))
    assert listed(rows.cache("cache")) == [0, 30, 60]
    with pytest.raises(jf.SpecError, match="another plan.*overwrite=True"):
        rows.save("saved")
    rows.save("saved", overwrite=True)
    assert listed(jf.load("saved")) == [0, 30, 60]


def test_what_cannot_be_hashed_needs_a_version(tmp_path):
    lock = threading.Lock()
    with pytest.raises(jf.SpecError, match="lock in stage 1 .*version="):
        jf.arange(2).map(lambda n: n + lock.locked()).cache(tmp_path)
    assert len(jf.arange(2).map(lambda n: n + lock.locked(), version=1).cache(tmp_path)) == 2
    for version in (1, 2):
        assert (
            len(jf.arange(2).map(lambda n: n + lock.locked()).cache(tmp_path, version=version)) == 2
        )
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "read",
    [
        jf.read_text,
        functools.partial(jf.read_text, stream=True),
        lambda paths: jf.from_shards(paths, lambda path: [pathlib.Path(path).read_text()]),
    ],
)
def test_a_change_to_any_input_is_noticed(read, tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in range(9)]
    for path in paths:
        path.write_text("a")
        os.utime(path, (1, 1))
    read(list(map(str, paths))).save(tmp_path / "saved")
    assert "".join(read(list(map(str, paths))).cache(tmp_path / "cache")) == "a" * 9
    paths[4].write_text("b")
    assert "".join(read(list(map(str, paths))).cache(tmp_path / "cache")) == "aaaabaaaa"
    with pytest.raises(jf.SpecError, match="another plan, which differs in the"):
        read(list(map(str, paths))).save(tmp_path / "saved")


def test_a_save_that_is_replaced_while_it_runs_stops(tmp_path):
    def replacing(n):
        if n == 130:
            jf.arange(5).save(tmp_path, overwrite=True)
        return n

    rows = jf.arange(256).map(replacing, spec=jf.Spec((), "i8"), version=1)
    with pytest.raises(jf.DataError, match="Another save has replaced"):
        rows.save(tmp_path, executor=jf.Threads(0))
    assert listed(jf.load(tmp_path)) == list(range(5))


def test_a_sound_shard_in_anothers_place_is_refused(tmp_path):
    jf.arange(6400).save(tmp_path)
    first, second, *_ = sorted(tmp_path.glob("*.npz"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(jf.DataError, match="replaced by another shard"):
        list(jf.load(tmp_path))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("saved.json", lambda saved: saved.update(tasks=10**10)),
        ("shards.json", lambda saved: saved["shards"][0].update(rows=10**12)),
    ],
)
def test_counts_in_a_manifest_are_not_trusted(tmp_path, name, edit):
    jf.arange(100).save(tmp_path)
    value = json.loads((tmp_path / name).read_text())
    (tmp_path / "shards.json").unlink()
    del value["checksum"]
    edit(value)
    value["checksum"] = zlib.crc32(json.dumps(value).encode())
    (tmp_path / name).write_text(json.dumps(value))
    with pytest.raises(jf.DataError):
        jf.load(tmp_path)[10**11]


def test_a_cache_is_built_on_a_mount_that_cannot_rename_folders(tmp_path, monkeypatch):
    def refuse(old, new):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(os, "rename", refuse)
    for _ in range(2):
        assert listed(jf.arange(3).cache(tmp_path)) == [0, 1, 2]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("scaling", [in_helper, in_cached_method])
def test_workers_whose_code_differs_are_no_replicas(scaling):
    plans = [jf.from_arrays(np.zeros(8, int)).map(scaling(n)).batch(4) for n in (2, 3)]
    with jf.Worker(plans[0]) as one, jf.Worker(plans[1]) as two:
        with pytest.raises(jf.WorkerError, match="the code of their functions"):
            jf.connect([one.address, two.address])
