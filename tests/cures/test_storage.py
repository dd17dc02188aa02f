"""Paths, stores and indexes that cannot be read as they are."""

import gzip
import os
import re
import shutil
import sys

import fsspec
import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.cures.following import failure, follow, refused, rest
from tests.cures.test_readers import npy
from tests.formats.writing import saved
from tests.storage import conftest, test_gcs
from tests.support import listed, run_python

server, store, bucket = conftest.server, conftest.store, test_gcs.bucket
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2\n"
ANNEX = f"/annex/objects/SHA256E-s2--{'0' * 64}.txt\n"


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("git lfs pull", lambda path: saved(path, LFS)),
        ("git annex get", lambda path: saved(path, ANNEX)),
        ("Save its bytes to a file", os.mkfifo),
    ],
)
def test_what_stands_for_a_file_is_replaced_by_its_bytes(tmp_path, words, make):
    make(path := tmp_path / "a.txt")
    refused(words, lambda: jf.read_text(path))
    path.unlink()
    assert list(jf.read_text(saved(path, "a\n"))) == ["a"]


def test_a_link_is_mended(tmp_path):
    (link := tmp_path / "a.txt").symlink_to("absent")
    refused("Mend the link", lambda: jf.read_text(tmp_path))
    link.unlink()
    link.symlink_to(saved(tmp_path / ".blobs/a", "a"))
    assert list(jf.read_text(tmp_path)) == ["a"]


def test_files_with_another_suffix_are_read_by_the_suggested_pattern(tmp_path):
    saved(tmp_path / "a.csv", "a,b")
    pattern = f"{tmp_path}/*"
    follow(
        f"For other names, pass a pattern such as {pattern!r}",
        jf.read_text,
        tmp_path,
        pattern,
        ["a,b"],
    )


def test_a_pattern_takes_the_place_of_braces_that_give_too_many_names(tmp_path):
    saved(tmp_path / "7-9.txt", "a")
    braces = tmp_path / "{0..1999}-{0..1999}.txt"
    follow("Use a pattern", jf.read_text, braces, tmp_path / "*-*.txt", ["a"])


def test_a_file_that_unpacks_to_too_much_is_unpacked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 0)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 2)
    packed = saved(tmp_path / "a.gz", gzip.compress(b"a" * 999))
    plain = saved(tmp_path / "a", gzip.decompress(packed.read_bytes()))
    follow("unpack it yourself", jf.read_text, packed, plain, ["a" * 999])


def test_an_index_that_was_removed_comes_back_with_the_plan(tmp_path, cache):
    rows = jf.read_text(path := saved(tmp_path / "a", "a\nb\n"))
    shutil.rmtree(cache)
    refused("Build the plan again, which restores it", lambda: rows)
    assert list(jf.read_text(path)) == ["a", "b"]


def test_an_index_that_cannot_be_replaced_is_deleted(tmp_path, cache):
    jf.read_text(path := saved(tmp_path / "a", "a"))
    shutil.rmtree(entry := next(cache.rglob("entry.json")).parent)
    entry.touch()
    refused(f"{str(entry)!r} is damaged. Delete it", lambda: jf.read_text(path))
    entry.unlink()
    assert list(jf.read_text(path)) == ["a"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the handler of SIGBUS")
def test_a_file_that_is_cut_short_during_a_read_is_restored_or_finished(tmp_path):
    program = """
        import os, pathlib, sys, unittest.mock, jaxfeed as jf
        from jaxfeed.storage.files import File
        from tests.support import resumed, take, until_error

        path = pathlib.Path(sys.argv[1])
        sound = path.read_bytes()
        plan = lambda: jf.read_tokens(path, dtype="u1", length=256).batch(4)
        batches = plan().iterate(jf.Threads(0))
        before = take(batches, 1)
        with unittest.mock.patch.object(File, "check_unchanged"):  # the cut follows the check
            os.truncate(path, 0)
            more, error = until_error(batches)
        print(error)
        path.write_bytes(sound)
        found = before + more + take(resumed(plan(), batches.get_state()), None)
        assert bytes(sum(sum(found, []), [])) == sound
        path.write_bytes(sound * 2)
        assert b"".join(map(bytes, plan())) == sound * 2
    """
    done = run_python(saved(tmp_path / "a", np.random.default_rng(0).bytes(1 << 18)), code=program)
    assert done.returncode == 0, done.stderr
    assert re.search("cut short while.*Restore it, or finish writing it", done.stdout)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_shard_that_has_left_a_store_is_put_back_or_excluded(store, is_lost):
    def plan(**options):
        return jf.read_text("counted://data", stream=True, **options).batch(2)

    store.pipe({f"/data/{n}.txt": b"%d\n" % n * 2 for n in range(9)})
    built = plan()
    iter(built).get_state()
    store.rm("/data/6.txt")
    before, state = failure("Put it back. If it is a lost shard, put any 4 bytes", built)
    store.pipe("/data/6.txt", bytes(4) if is_lost else b"6\n6\n")
    after = rest(plan(exclude="6.txt"), state, "shards") if is_lost else rest(plan(), state)
    assert before and before + after == [[str(n)] * 2 for n in range(9) if n != 6 or not is_lost]


def test_an_array_in_fortran_order_is_downloaded_or_saved_in_c_order(store, tmp_path):
    rows = [[1, 2], [3, 4]]
    store.pipe({"/f.npy": npy(np.asfortranarray(rows)), "/c.npy": npy(np.array(rows))})
    store.get_file("/f.npy", local := tmp_path / "f.npy")
    for cure in (local, "counted://c.npy"):
        follow(
            "Download the files, or save it in C order", jf.read_npy, "counted://f.npy", cure, rows
        )


def test_a_file_of_unknown_size_is_downloaded(server, tmp_path):
    server.reply = lambda request: (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a\n"))
    refused("Download it", lambda: jf.read_text(f"{server.url}/a.txt"))
    data = fsspec.filesystem("http").cat_file(f"{server.url}/a.txt")
    assert list(jf.read_text(saved(tmp_path / "a.txt", data))) == ["a"]


def test_a_token_or_a_signed_url_is_renewed(server):
    def reply(request):
        if "fresh" not in f"{request.path} {request.headers['Authorization']}":
            return 403, {}, b""

    def with_token(token):
        options = {"headers": {"Authorization": f"Bearer {token}"}}
        return jf.read_text(url, storage_options=options)

    server.files["a.txt"], server.reply, url = b"a\n", reply, f"{server.url}/a.txt"
    follow("Check the credentials in storage_options=", with_token, "old", "fresh", ["a"])
    follow("a signed URL has expired", jf.read_text, f"{url}?sig=old", f"{url}?sig=fresh", ["a"])


def test_an_object_with_the_encoding_gzip_is_uploaded_again(bucket):
    def read():
        return jf.read_text("gs://b/a.txt", storage_options=bucket.options)

    bucket.put("a.txt", gzip.compress(b"a\n"), contentEncoding="gzip")
    refused("Upload it again, without --gzip-local", read)
    bucket.put("a.txt", b"a\n")
    assert listed(read()) == ["a"]
