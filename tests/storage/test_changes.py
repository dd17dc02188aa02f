"""Files, indexes and objects that change under a plan or a cache."""

import contextlib
import itertools
import json
import lzma
import os
import signal
import sys

import pytest

import jaxfeed as jf
from jaxfeed.saving.uses import Uses
from jaxfeed.storage import bus_errors, mapping
from jaxfeed.storage.stores import Store
from tests.formats.writing import saved
from tests.support import listed, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the handler of SIGBUS")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@linux_only
@pytest.mark.parametrize("read", ["read_text(path)", "read_tokens(path, dtype='u1', length=64)"])
@pytest.mark.parametrize("threads", [0, 2])
def test_a_file_cut_short_between_its_check_and_its_read(read, threads, tmp_path):
    program = f"""
        import os, sys, jaxfeed as jf
        from jaxfeed.storage.files import File
        path = sys.argv[1]
        batches = jf.{read}.shuffle(0).repeat().batch(64).iterate(jf.Threads({threads}))
        next(batches)
        File.check_unchanged = lambda file: None
        os.truncate(path, 0)
        try:
            for batch in batches:
                assert all(len(row) and row[0] for row in batch)
        except jf.DataError as error:
            print(error)
    """
    done = run_python(saved(tmp_path / "a", ("x" * 63 + "\n") * 9999), code=program)
    assert done.returncode == 0 and "cut short while" in done.stdout, done.stderr


@linux_only
def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    program = """
        import os, resource, sys, numpy as np, jaxfeed as jf
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        jf.read_text(sys.argv[1])[0]
        theirs = np.memmap(sys.argv[1], mode="r")
        os.truncate(sys.argv[1], 0)
        theirs.sum()
    """
    assert run_python(saved(tmp_path / "a", "x" * 9999), code=program).returncode == -signal.SIGBUS


def test_files_past_the_budget_of_mappings_are_read_and_none_is_mapped_twice(tmp_path, monkeypatch):
    rows = [[f"{file} {row} " * 9 for row in range(200)] for file in range(12)]
    data = jf.read_text([saved(tmp_path / str(n), "\n".join(r)) for n, r in enumerate(rows)])
    monkeypatch.setattr(mapping, "_MAX_MAPPED", len(bus_errors.guarded) + 5)
    mapped, map_at = [], mapping.map_at
    monkeypatch.setattr(mapping, "map_at", lambda *a: mapped.append(a) or map_at(*a))
    found = listed(data.shuffle(0).batch(100).iterate(jf.Threads(0)))
    assert sorted(itertools.chain(*found)) == sorted(itertools.chain(*rows))
    assert len(mapped) <= 5


def test_an_array_record_file_that_is_rewritten(tmp_path):
    from array_record.python import array_record_module

    def write(text):
        writer = array_record_module.ArrayRecordWriter(str(tmp_path / "a"), "group_size:1")
        for _ in range(999):
            writer.write(text)
        writer.close()

    write(b"one")
    os.utime(tmp_path / "a", (1, 1))
    rows = iter(jf.read_array_record(tmp_path / "a"))
    assert next(rows) == b"one"
    write(b"two")
    with pytest.raises(jf.DataError, match="written to"):
        list(rows)


@pytest.mark.parametrize("name", ["table", "data"])
def test_a_damaged_index_is_built_again(name, tmp_path, cache):
    jf.read_text(path := saved(tmp_path / "a", lzma.compress(b"a\nb\n")))
    (damaged,) = cache.rglob(name)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert list(jf.read_text(path)) == ["a", "b"]


def test_an_old_index_that_may_lack_a_stream_is_built_again(tmp_path, cache):
    jf.read_text(
        path := saved(tmp_path / "a", lzma.compress(b"a\n") + bytes(4) + lzma.compress(b"b\n"))
    )
    (entry,) = cache.rglob("entry.json")
    manifest = json.loads(entry.read_text())
    del manifest["checksums"]
    manifest["files"]["table"] = 24
    os.truncate(entry.with_name("table"), 24)
    entry.write_text(json.dumps(manifest))
    assert list(jf.read_text(path)) == ["a", "b"]


def test_small_indexes_are_not_synced(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fsync")
    assert len(jf.read_text([saved(tmp_path / str(n), "a") for n in range(9)])) == 9


def test_another_machine_may_be_building_the_same_index(tmp_path, cache):
    jf.read_text(path := saved(tmp_path / "a", "a"))
    (entry,) = cache.rglob("entry.json")
    entry.unlink()
    fresh, old = (entry.parent.with_name(f"partial-{n}-1-elsewhere") for n in "ab")
    fresh.mkdir()
    old.mkdir()
    os.utime(old, (1, 1))
    assert len(jf.read_text(path)) == 1 and fresh.exists() and not old.exists()


VOCABULARY = {}


def look_up(word):
    return VOCABULARY[word]


@pytest.mark.parametrize(
    "plan",
    [
        lambda version: jf.from_arrays(["a"]).map(lambda word: look_up(word), version=version),
        lambda version: jf.from_arrays(["a"]).map(VOCABULARY.get, version=version),
        lambda version: jf.from_source([0, VOCABULARY["a"]], version=version),
        lambda version: jf.from_generator(lambda: VOCABULARY.values(), version=version),
    ],
)
def test_a_cache_is_rebuilt_when_an_object_behind_it_has_changed(plan, tmp_path, monkeypatch):
    for number, version, expected in [
        (1, None, 1),
        (2, None, 2),
        (1, None, 1),
        (3, 1, 3),
        (4, 1, 3),
    ]:
        monkeypatch.setitem(VOCABULARY, "a", number)
        assert list(plan(version).cache(tmp_path))[-1] == expected
    assert len(list(tmp_path.iterdir())) == 3


def test_a_cache_is_not_a_url():
    with pytest.raises(jf.SpecError, match="local or mounted"):
        jf.arange(1).cache("s3://bucket/cache")


def test_a_cache_sees_the_code_of_a_class_and_not_the_order_of_a_set():
    def instance(method, words):
        made = type("Tokenizer", (), {"__call__": method})()
        made.words, made.itself = words, made
        (uses := Uses()).add("it", made)
        return uses.hashes["it"]

    one, other = (lambda self, x: x + 1), (lambda self, x: x + 2)
    assert instance(one, {0, 8}) == instance(one, {8, 0}) not in (None, instance(other, {0, 8}))


@pytest.mark.parametrize(
    ("in_listing", "looked_up", "is_same"),
    [
        ({"etag": "0x1"}, {"etag": '"0x1"'}, True),  # as on Azure
        ({"etag": "0x1"}, {"etag": '"0x2"'}, False),
        ({"xet_hash": "a", "mtime": 1}, {"xet_hash": "b", "mtime": 1}, False),  # the Hub's buckets
    ],
)
def test_how_stores_mark_a_version(in_listing, looked_up, is_same, monkeypatch):
    store = Store("memory://a", None)
    monkeypatch.setattr(store, "info", lambda name: looked_up | {"size": 1})
    with contextlib.nullcontext() if is_same else pytest.raises(jf.DataError, match="has changed"):
        store.check_unchanged("a", 1, store.stamp("a", in_listing))


@linux_only
def test_a_save_cut_short_before_its_rows_are_packed(tmp_path):
    program = """
        import os, pathlib, sys, numpy as np, jaxfeed as jf
        from jaxfeed.algorithms.packed_rows import PackedRows
        jf.from_arrays({"x": [np.ones(n % 9 + 1, "i4") for n in range(9999)]}).save(sys.argv[1])
        batches = jf.load(sys.argv[1]).pack(16, split=True).batch(4).iterate(jf.Threads(0))
        next(batches)
        write = PackedRows.write

        def write_after_the_cut(*arguments):
            for path in pathlib.Path(sys.argv[1]).glob("*.npz"):
                os.truncate(path, 0)
            write(*arguments)

        PackedRows.write = write_after_the_cut
        try:
            for batch in batches:
                assert (batch["x"] == (batch["x_segment_ids"] > 0)).all()
        except jf.DataError as error:
            print(error)
    """
    done = run_python(tmp_path / "save", code=program)
    assert done.returncode == 0 and "cut short while" in done.stdout, done.stderr
