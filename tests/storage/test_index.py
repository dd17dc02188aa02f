import gzip
import io
import os
import signal
import subprocess
import sys
import threading

import pytest

import jaxfeed as jf
from jaxfeed.readers import indexed
from jaxfeed.storage import index
from tests.formats.writing import saved
from tests.support import ROOT, WAIT, described, in_thread, listed, run_python


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def scans(monkeypatch):
    found, find = [], indexed.index_frames
    monkeypatch.setattr(
        indexed,
        "index_frames",
        lambda scan, *a, **k: found.append(scan.file.path) or find(scan, *a, **k),
    )
    return found


def test_only_a_changed_file_is_scanned_again(tmp_path, cache, scans):
    one, two = (
        saved(tmp_path / "1.txt", "a\nb\n"),
        saved(tmp_path / "2.txt.gz", gzip.compress(b"c")),
    )
    assert list(jf.read_text(tmp_path)) == list(jf.read_text([one, two])) == ["a", "b", "c"]
    stale, times = jf.read_text(tmp_path), one.stat()
    one.write_text("ab\n\n")
    with pytest.raises(jf.DataError, match="written to since"):
        stale[0]
    os.utime(one, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list(jf.read_text(tmp_path)) == ["ab", "", "c"]
    assert sorted(scans) == [str(one), str(one), str(two)]
    assert len(list(cache.rglob("entry.json"))) == 2
    assert sorted(tmp_path.iterdir()) == [one, two]


@pytest.mark.parametrize("name", ["table", "data", "entry.json"])
def test_a_damaged_entry_is_built_again(name, tmp_path, cache):
    path = saved(tmp_path / "a", gzip.compress(b"a\nb\n"))
    jf.read_text(path)
    os.truncate(next(cache.rglob(name)), 1)
    assert list(jf.read_text(path)) == ["a", "b"]


def test_wrong_offsets_are_never_followed(tmp_path, cache):
    rows = jf.read_text(saved(tmp_path / "a", "a\n"))
    next(cache.rglob("table")).write_bytes(b"\1" * 8 + b"\2" * 16)
    with pytest.raises(jf.DataError, match="index of .* is damaged"):
        rows[0]


def test_files_are_scanned_in_parallel_under_a_bar(tmp_path, monkeypatch):
    import tqdm

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    together, find, init = threading.Barrier(3), indexed.index_frames, tqdm.tqdm.__init__
    monkeypatch.setattr(
        indexed, "index_frames", lambda *a, **k: (together.wait(WAIT), find(*a, **k))
    )
    monkeypatch.setattr(tqdm.tqdm, "__init__", lambda bar, **k: init(bar, **k | {"delay": 0}))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert len(jf.read_text([saved(tmp_path / str(n), "a") for n in range(3)])) == 3
    assert "read_text: indexing" in terminal.getvalue()


BUILDER = """
import sys, jaxfeed as jf
from jaxfeed.readers import indexed

def find(*args, find=indexed.index_frames, **options):
    find(*args, **options)
    print("scanned", flush=True)
    sys.stdin.readline()

indexed.index_frames = find
print(*jf.read_text(sys.argv[1]))
"""


@pytest.mark.parametrize("killed", [False, True])
def test_racing_builders(killed, tmp_path, cache, scans):
    path = saved(tmp_path / "a", gzip.compress(b"a\nb\n"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", BUILDER, path], **pipes) as other:
        assert other.stdout.readline() == "scanned\n"
        ours = in_thread(jf.read_text, path)
        if killed:
            other.send_signal(signal.SIGKILL)
        assert other.communicate("\n", WAIT)[0] == ("" if killed else "a b\n")
    assert list(ours.result(WAIT)) == ["a", "b"] and len(scans) == killed
    assert not list(cache.rglob("partial*"))


def test_a_cache_that_cannot_be_written_says_how_to_move_it(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(path := saved(tmp_path / "a", "a")))
    with pytest.raises(OSError) as raised:
        jf.read_text(path)
    assert "set JAXFEED_CACHE" in described(raised.value)


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAXFEED_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert index.root() == tmp_path / "jaxfeed"


def test_state_follows_moved_files_and_refuses_other_ones(tmp_path):
    def batches(folder, text):
        return iter(jf.read_text(saved(tmp_path / folder / "a", text)).shuffle(0).batch(1))

    with batches("1", "a\nb\nc") as first, batches("2", "a\nb\nc") as moved:
        next(first)
        moved.set_state(state := first.get_state())
        assert listed(moved) == listed(first)
    with pytest.raises(jf.StateError, match='"data" digest'):
        batches("3", "a\nb\nd").set_state(state)


MIXER = """
import os, sys, threading, pathlib, jaxfeed as jf

def usage(count):
    parts = [jf.read_text(f"{sys.argv[1]}/{n}").shuffle(n).repeat() for n in range(count)]
    with jf.mix(parts, [1] * count).batch(100).take(300).iterate(jf.Threads(2)) as batches:
        seen = {text[:3] for _, batch in zip(range(200), batches) for text in batch}
        status = pathlib.Path("/proc/self/status").read_text()
        private = int(status.split("RssAnon:")[1].split()[0]) // 1024
        print(len(seen), threading.active_count(), len(os.listdir("/proc/self/fd")), private)

usage(5), usage(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mix_of_100_sources_holds_no_more_than_one_of_5(tmp_path):
    for n in range(100):
        saved(tmp_path / str(n), f"{n:03}{'x' * 500}\n" * 2000)
    done = run_python(tmp_path, code=MIXER)
    assert done.returncode == 0, done.stderr
    few, many = ([int(word) for word in line.split()] for line in done.stdout.splitlines())
    assert (few[0], many[0]) == (5, 100) and many[1:3] == few[1:3]
    assert many[3] - few[3] < 40  # megabytes, for 95 more of data
