import functools
import http.server
import tarfile
import threading

import fsspec
import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.storage import stores
from tests.formats import writing
from tests.storage.stored import READERS, Counted, N
from tests.support import WAIT, as_host, described, listed


def check_reads_as_local(name, local, url, **remote):
    read, options = READERS[name]
    near, far = read(local / name, **options), read(f"{url}/{name}", **options, **remote)
    assert len(far) == N
    for order in (
        lambda d: d,
        lambda d: d.shuffle(0),
        lambda d: d.shuffle(0, 4, window=8).repeat(2),
    ):
        with iter(order(near)) as expected, iter(order(far)) as found:
            assert listed(found) == listed(expected)
            assert found.get_state() == expected.get_state()


@pytest.mark.parametrize("name", READERS)
def test_every_reader_takes_a_url(name, local, store):
    store.put(str(local), "/data", recursive=True)
    check_reads_as_local(name, local, "counted://data")


@pytest.fixture
def sorted_by_class(store):
    """20 classes of 1,000 rows, of 1 KB each."""
    records = [writing.example({"y": [n // 1000], "x": [bytes(1000)]}) for n in range(20_000)]
    store.pipe("/a.tfrecord", writing.framed(records))
    rows = jf.read_tfrecord("counted://*.TFRecord", {"y": jf.Spec((), "i8")})
    iter(rows).get_state()
    store.reads.clear()
    return rows


def test_a_block_shuffle_makes_few_reads_and_mixes_the_labels(sorted_by_class, store):
    labels = np.stack([b["y"] for b in sorted_by_class.shuffle(0, block=100).batch(200)])
    assert (np.bincount(labels.ravel()) == 1000).all()
    assert len(store.reads) <= 200 + 4 and sum(store.reads) < 21_000 * 1050
    assert np.mean([len(set(batch)) for batch in labels]) > 14
    assert max(np.bincount(batch).max() for batch in labels[:96]) < 200 / 3


def test_reads_are_coalesced_and_fetch_little_else(sorted_by_class, store):
    assert len(list(sorted_by_class.batch(10))) == 2000 and len(store.reads) < 12
    store.reads.clear()
    list(sorted_by_class.shuffle(0).batch(10).take(1))
    assert sum(store.reads) < 100_000
    store.reads.clear()
    list(as_host(sorted_by_class.batch(2000), 1, 4))
    assert len(store.reads) == 10 and sum(store.reads) < 1.1 * 20_000 * 1050 / 4


def test_reads_overlap(sorted_by_class, monkeypatch):
    together = threading.Barrier(10)
    monkeypatch.setattr(Counted, "before", staticmethod(lambda: together.wait(WAIT)))
    assert sorted_by_class[np.arange(0, 20_000, 2000)]["y"].tolist() == list(range(0, 20, 2))


def test_a_failed_read_is_retried_within_a_budget(sorted_by_class, monkeypatch, caplog):
    failures = [ConnectionResetError(), TimeoutError(), RuntimeError("503")]

    def fail():
        if failures:
            raise failures.pop()

    monkeypatch.setattr(Counted, "before", staticmethod(fail))
    assert sorted_by_class[5000] == {"y": 5} and caplog.text.count("Retrying") == 3
    failures += [ConnectionResetError()] * 6
    with pytest.raises(ConnectionResetError) as raised:
        sorted_by_class[0]
    assert "a.tfrecord' failed 6 times" in described(raised.value)
    failures += [PermissionError()] * 2
    with pytest.raises(PermissionError):
        sorted_by_class[0]
    assert len(failures) == 1


def test_a_changed_object_and_a_missing_one(store):
    for text in ("a\nb", "ab\n"):
        store.pipe("/a.txt", text.encode())
        assert list(jf.read_text("counted://a.txt")) == text.splitlines()
    stale = jf.read_text("counted://a.txt")
    store.pipe("/a.txt", b"longer\ntext")
    with pytest.raises(jf.DataError, match="has changed since"):
        stale[0]
    with pytest.raises(FileNotFoundError, match="matches no file"):
        jf.read_text("counted://*.csv")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jf.read_text("counted://b.txt")
    with pytest.raises(jf.DataError, match="Check the URL"):
        jf.read_text("nonsense://b.txt")


@pytest.mark.parametrize("name", READERS)
def test_every_reader_reads_from_s3(name, local, s3):
    check_reads_as_local(name, local, "s3://data", storage_options=s3)


def test_patterns_changes_and_wrong_keys_on_s3(s3):
    client = fsspec.filesystem("s3", **s3)
    for text in ("a\nb", "ab\n"):
        client.pipe({f"data/text/{n}.txt": text.encode() for n in range(2)})
        assert (
            list(jf.read_text("s3://data/text/*.txt", storage_options=s3)) == text.splitlines() * 2
        )
    with pytest.raises(PermissionError):
        jf.read_text("s3://data/t.txt", storage_options=s3 | {"secret": "wrong"})


def test_an_archive_is_never_read_by_two_threads_at_once(tmp_path):
    rows = np.arange(200 * 4096).reshape(200, -1)
    np.save(tmp_path / "a.npy", rows)
    with tarfile.open(tmp_path / "t.tar", "w") as archive:
        archive.add(tmp_path / "a.npy", "a.npy")
    plan = jf.read_npy(f"tar://a.npy::file://{tmp_path}/t.tar").shuffle(0).repeat(8).batch(8)
    for batch in plan.iterate(jf.Threads(4)):
        assert np.array_equal(batch, rows[batch[:, 0] // 4096])


def test_a_busy_web_server_is_not_taken_for_a_missing_file(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    refusals = iter(range(4))

    class Busy(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if next(refusals, None) is None else self.send_error(503)

    handler = functools.partial(Busy, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        store = stores.Store(url := f"http://127.0.0.1:{server.server_port}/a.npy", None)
        store.check_unchanged(url, (tmp_path / "a.npy").stat().st_size, "")
        with pytest.raises(FileNotFoundError, match="does not exist"):
            jf.read_npy(url.replace("a.npy", "b.npy"))
        server.shutdown()
    assert next(refusals, None) is None


@pytest.mark.parametrize("key", ["ETag", "etag", "generation"])
def test_an_overwrite_of_the_same_size_is_noticed(key, monkeypatch):
    store = stores.Store("memory://a", None)
    monkeypatch.setattr(store.fs, "info", lambda name: {"size": 3, key: "new"})
    with pytest.raises(jf.DataError, match="has changed"):
        store.check_unchanged("a", 3, "old")
