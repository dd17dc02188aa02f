import gzip

import pytest

import jaxfeed as jf
from jaxfeed.storage import disk_budget
from tests.support import run_python

READ = "import sys, jaxfeed as jf; print(sum(map(len, jf.read_text(sys.argv[1]))))"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Each unpacks to 1 MB, and the cache holds two."""
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JAXFEED_CACHE_LIMIT", "2.5 MB")
    for name in "abcd":
        (tmp_path / name).write_bytes(gzip.compress((name * 999 + "\n").encode() * 1000))
    return {name: tmp_path / name for name in "abcd"}


def stored(tmp_path):
    return "".join(entry.source[-1] for entry in disk_budget.entries(tmp_path / "cache"))


@pytest.mark.slow
def test_the_entry_used_longest_ago_goes_first(files, tmp_path):
    for name in "abac":
        assert run_python(files[name], code=READ).stdout == "999000\n"
    assert stored(tmp_path) == "ac" and not list(tmp_path.glob("cache/leases/*"))


def test_what_a_reader_uses_is_never_deleted(files, tmp_path, caplog):
    rows = jf.read_text(files["a"])
    for name in "bcd":
        run_python(files[name], code=READ)
    assert stored(tmp_path) == "ad" and rows[999] == "a" * 999
    jf.read_text([files["b"], files["c"]])
    assert sorted(stored(tmp_path)) == list("abc") and "stream=True" in caplog.text


def test_the_command_lists_and_prunes_what_a_killed_reader_left(files, tmp_path):
    run_python(files["a"], code=READ + "; import os; os.kill(os.getpid(), 9)")
    jf.read_text(files["b"])
    listing = run_python("-m", "jaxfeed", "cache").stdout
    assert str(files["a"]) in listing and "2 entries (1 in use)" in listing
    assert "Deleted 1 entries" in run_python("-m", "jaxfeed", "cache", "--prune=0").stdout
    assert stored(tmp_path) == "b"
    assert "Give a size" in run_python("-m", "jaxfeed", "cache", "--prune=lots").stderr
