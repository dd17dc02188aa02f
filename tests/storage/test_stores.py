import contextlib
import functools
import gzip
import http.server
import json
import shutil
import socket
import subprocess
import tarfile
import threading
import time

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import feather

import jaxfeed as jf
from jaxfeed.storage import retries, stores
from tests.formats import writing
from tests.formats.writing import saved
from tests.support import WAIT, as_host, described, listed

N = 60
EXAMPLE = {"features": {"x": jf.Spec((None,), "i8")}}
READERS = {
    "t.txt": (jf.read_text, {}),
    "t.jsonl.gz": (jf.read_jsonl, {}),
    "t.csv": (jf.read_csv, {}),
    "t.tfrecord": (jf.read_tfrecord, EXAMPLE),
    "t.array_record": (jf.read_array_record, EXAMPLE),
    "t.parquet": (jf.read_parquet, {}),
    "t.arrow": (jf.read_arrow, {}),
    "t.tar": (jf.read_webdataset, {}),
    "t.npy": (jf.read_npy, {}),
    "t.bin": (jf.read_tokens, {"dtype": "u2", "length": 3, "astype": "i4"}),
    "images": (jf.read_images, {}),
}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("data"), range(N)
    records = [writing.example({"x": list(range(n % 7))}) for n in numbers]
    table = pa.table({"x": [[n] * (n % 3) for n in numbers], "s": list(map(str, numbers))})
    saved(folder / "t.txt", "\n".join(map(str, numbers)))
    saved(
        folder / "t.jsonl.gz", gzip.compress("\n".join(map(json.dumps, table.to_pylist())).encode())
    )
    saved(folder / "t.csv", "a;b\n" + "".join(f"{n};x\n" for n in numbers))
    saved(folder / "t.tfrecord", writing.framed(records))
    writing.array_record(folder / "t.array_record", records)
    pq.write_table(table, folder / "t.parquet", row_group_size=7)
    feather.write_feather(table, folder / "t.arrow", chunksize=7)
    saved(folder / "t.tar", writing.tar((f"{n}.{e}", b"%d" % n) for n in numbers for e in "ab"))
    np.save(folder / "t.npy", np.arange(N * 2, dtype=">f4").reshape(N, 2))
    np.arange(N * 3, dtype="u2").tofile(folder / "t.bin")
    for n in numbers:
        saved(folder / f"images/{n % 3}/{n}.png", b"%d" % n)
    saved(folder / "images/0/.DS_Store", b"litter")
    return folder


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


class Counted(MemoryFileSystem):
    """A store that notes its reads, and calls `before` ahead of each."""

    protocol = "counted"
    reads, before = (), staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counted://"))

    def cat_file(self, path, start=None, end=None, **options):
        self.before()
        self.reads.append(end - start)
        return self.store[self._strip_protocol(path)].getvalue()[start:end]


@pytest.fixture
def store(monkeypatch):
    fsspec.register_implementation("counted", Counted, clobber=True)
    monkeypatch.setattr(Counted, "store", {})
    monkeypatch.setattr(Counted, "pseudo_dirs", [""])
    monkeypatch.setattr(Counted, "reads", [])
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0)
    return Counted(skip_instance_cache=True)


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


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def s3(tmp_path_factory, local):
    """SeaweedFS on loopback, holding the local files in the bucket `data`."""
    if not (weed := shutil.which("weed")):
        pytest.skip("SeaweedFS is not installed")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}]}
    config = saved(
        folder / "s3.json", json.dumps({"identities": [identity | {"actions": ["Admin"]}]})
    )
    names = [
        f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names))))
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [f"-s3.config={config}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=16", "-master.raftHashicorp", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    options = {
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            until = time.monotonic() + 2 * WAIT
            while socket.socket().connect_ex(("127.0.0.1", ports["s3.port"])):
                assert server.poll() is None and time.monotonic() < until, (
                    folder / "log"
                ).read_text()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0.2)
            client = fsspec.filesystem("s3", **options)
            client.mkdir("data")
            client.put(f"{local}/", "data/", recursive=True)
            yield options
        finally:
            server.kill()
            server.wait()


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
