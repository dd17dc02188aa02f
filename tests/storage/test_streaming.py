"""`stream=True` and `save` on stores: real S3, and mocks that misbehave."""

import gzip
import json
import re
import shutil
import threading

import fsspec
import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.storage import read_ahead, stores
from tests.storage.stored import READERS, TEXT
from tests.streams import corpora
from tests.streams.corpora import ids
from tests.support import WAIT, listed, resumed, run_python, take, until_error

STREAMED = [name for name in READERS if name not in ("t.npy", "t.bin", "images")]


def check_streams_as_the_dataset(name, local, url, **remote):
    read, options = READERS[name]
    expected = listed(read(local / name, **options)) * 2
    stream = read([f"{url}/{name}"] * 2, stream=True, **options, **remote)
    assert stream.spec == read(local / name, **options).spec
    for step in (0, 17, 60, 101):
        with iter(stream) as rows:
            assert take(rows, step) + listed(resumed(stream, rows.get_state())) == expected


@pytest.mark.parametrize("name", STREAMED)
def test_every_reader_streams_from_a_disk(name, local):
    check_streams_as_the_dataset(name, local, local)


@pytest.mark.parametrize("name", STREAMED)
def test_every_reader_streams_from_s3(name, local, s3):
    check_streams_as_the_dataset(name, local, "s3://data", storage_options=s3)


@pytest.mark.parametrize("name", [name for name in STREAMED if name not in ("t.txt", "t.csv")])
def test_a_shard_that_is_cut_short_is_named(name, local, tmp_path):
    read, options = READERS[name]
    data = (local / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 2 // 5 + 1])
    found, error = until_error(iter(read([local / name, tmp_path / name], stream=True, **options)))
    assert len(found) >= 60 and isinstance(error, jf.DataError) and str(tmp_path) in str(error)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_the_first_batch_needs_one_listing_and_a_few_shards(count, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    client, folder = fsspec.filesystem("s3", **s3), f"data/corpus-{count}"
    shards = (corpora.shard_bytes(range(n * 900, n * 900 + 900)) for n in range(count))
    client.pipe({f"{folder}/{n:05d}.jsonl.zst": s for n, s in enumerate(shards)}, batch_size=32)
    calls, call = [], type(client)._call_s3

    def noted(self, method, *arguments, **options):
        calls.append((method, options.get("Key")))
        return call(self, method, *arguments, **options)

    monkeypatch.setattr(type(client), "_call_s3", noted)
    rows = jf.read_jsonl(f"s3://{folder}/*.jsonl.zst", stream=True, storage_options=s3)
    with iter(rows.shuffle(0).repeat().batch(64)) as batches:
        assert len({i // 900 for i in next(batches)["id"]}) >= 6
    assert len(set(calls)) < 40 and len(calls) < 80 and not (tmp_path / "cache").exists()


def test_files_that_are_named_one_by_one_are_listed_together(store, monkeypatch):
    store.pipe({f"/d/{n:03d}.txt": b"%d\n" % n for n in range(200)})
    looked_up, info = [], stores.Store.info
    monkeypatch.setattr(
        stores.Store, "info", lambda s, name: looked_up.append(name) or info(s, name)
    )
    rows = jf.read_text("counted://d/{000..199}.txt", stream=True)
    assert len(looked_up) < 30 and list(rows) == list(map(str, range(200)))


def test_a_shard_that_is_replaced_or_deleted_on_s3_is_named(s3):
    client = fsspec.filesystem("s3", **s3)
    client.pipe({f"data/changing/{n}.txt": b"a\nb\n" for n in range(3)})
    rows = jf.read_text("s3://data/changing/*.txt", stream=True, storage_options=s3)
    client.pipe("data/changing/1.txt", b"c\nd\n")
    found, error = until_error(iter(rows))
    assert found == ["a", "b"] and "changing/1.txt' has changed" in str(error)
    client.rm("data/changing/1.txt")
    assert "changing/1.txt' has been removed" in str(until_error(iter(rows))[1])


@pytest.mark.parametrize("fault", ["reset", "cut", 429, 503, "stall"])
def test_a_read_that_breaks_goes_on_from_where_it_was(fault, server, monkeypatch):
    monkeypatch.setattr(stores, "DEADLINE_SECONDS", 1)
    monkeypatch.setattr(stores, "_SLOWEST_BYTES_PER_SECOND", 1 << 30)
    lines = [np.random.default_rng(n).bytes(500).hex() for n in range(9000)]
    server.files["a.txt"] = data = gzip.compress("\n".join(lines).encode(), 1)
    broken, released = set(), threading.Event()

    def reply(request):
        start = int(re.findall(r"\d+", request.headers["Range"] or "0")[0])
        if start < read_ahead._SMALLEST_RANGE or start in broken or len(broken) > 1:
            return None
        broken.add(start)
        if fault == "cut":  # half of the body comes, and then the connection closes
            status, headers, body = request.usual()
            request.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                request.send_header(name, str(value))
            request.end_headers()
            request.wfile.write(body[: len(body) // 2])
        if fault == "stall":
            released.wait(WAIT)
        return (fault if isinstance(fault, int) else None), {}, b""

    rows = jf.read_text(f"{server.url}/a.txt", stream=True)
    iter(rows).get_state()
    server.reply = reply
    server.log.clear()
    assert list(rows) == lines and broken
    released.set()
    assert sum(size for _, size in server.log) <= len(data) + 16


@pytest.mark.slow
def test_the_hub_streams(server, hub, tmp_path):
    server.files = {f"{n:02d}.txt": TEXT for n in range(40)}
    rows = jf.read_text("hf://datasets/x/y/*.txt", stream=True, storage_options=hub)
    with iter(rows) as iterator:
        found = take(iterator, 4000)
        assert len({path for path, _ in server.log if path.endswith(".txt")}) < 15
        found += listed(resumed(rows, iterator.get_state()))
    assert found == TEXT.decode().split() * 40 and not (tmp_path / "cache").exists()
    assert sum("/tree/" in path for path, _ in server.log) <= 8


@pytest.mark.parametrize("kind", ["array_record", "arrow"])
def test_random_access_goes_by_range(kind, store, tmp_path, monkeypatch):
    import pyarrow as pa
    from pyarrow import feather

    from tests.formats import writing

    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    records, path = [np.random.default_rng(n).bytes(10_000) for n in range(2000)], tmp_path / "a"
    if kind == "arrow":
        feather.write_feather(pa.table({"x": records}), path, "uncompressed", chunksize=20)
    else:
        writing.array_record(path, records)
    store.pipe("/a", path.read_bytes())
    found = getattr(jf, f"read_{kind}")("counted://a")[np.array([1500, 3, 700])]
    assert list(found["x"] if kind == "arrow" else found) == [records[n] for n in (1500, 3, 700)]
    written = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*"))
    assert sum(store.reads) < 3_000_000 and written < 100_000


def test_a_save_in_parts_loads_on_a_machine_that_has_only_the_bucket(s3, tmp_path):
    rows = jf.read_jsonl(corpora.write(tmp_path, [50, 0, 70, 30, 9]), stream=True)
    for part in (2, 0, 3, 1):
        rows.map(corpora.tokenise).save("s3://data/saved", part=(part, 4), storage_options=s3)
    expected = listed(rows.map(corpora.tokenise))
    shutil.rmtree(tmp_path)
    done = run_python(
        json.dumps(s3),
        code="""
        import json, sys, jaxfeed as jf
        rows = jf.load("s3://data/saved", storage_options=json.loads(sys.argv[1]))
        print([row["tokens"].tolist() for row in rows[::-1]])
        """,
    )
    assert json.loads(done.stdout) == [row["tokens"] for row in expected[::-1]], done.stderr


def test_a_save_to_a_bucket_that_is_killed_goes_on_in_parts(s3, tmp_path):
    pattern = corpora.write(tmp_path, [300] * 4)
    killed = run_python(
        pattern,
        json.dumps(s3),
        code="""
        import json, os, sys, jaxfeed as jf
        fn = lambda row: os.kill(os.getpid(), 9) if row["id"] == 700 else row
        rows = jf.read_jsonl(sys.argv[1], stream=True).map(fn, version=1)
        options = json.loads(sys.argv[2])
        rows.save("s3://data/killed", executor=jf.Threads(0), storage_options=options)
        """,
    )
    assert killed.returncode == -9, killed.stderr
    with pytest.raises(jf.DataError, match="lacks shard-000002-000000, shard-000003-000000"):
        jf.load("s3://data/killed", storage_options=s3)
    seen = set()
    rows = jf.read_jsonl(pattern, stream=True).map(lambda r: seen.add(r["id"]) or r, version=1)
    for part in range(4):
        rows.save("s3://data/killed", part=(part, 4), storage_options=s3)
    assert ids(jf.load("s3://data/killed", storage_options=s3)) == list(range(1200))
    assert not seen & set(range(300, 600))


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_two_hosts_train_on_raw_and_saved_shards_in_a_bucket(s3, monkeypatch):
    monkeypatch.setenv("FSSPEC_S3", json.dumps(s3))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    shard = corpora.shard_bytes(range(200), text="the same page, again")
    fsspec.filesystem("s3", **s3).pipe({f"data/web/{n}.jsonl.zst": shard for n in range(4)})
    config = ["--config=configs/shards.py", "--config.data=s3://data/web"]
    saving = run_python("-m", "jaxfeed", "save", *config, "--output=s3://data/web-tokens")
    assert saving.returncode == 0, saving.stderr
    config += ["--config.saved=saved=s3://data/web-tokens", "--config.lanes=2", "--config.steps=20"]
    config += ["--config.length=16", "--config.model.width=16", "--config.model.layers=1"]
    done = run_python("scripts/launch.py", "--", "scripts/train.py", "--cpu_devices=1", *config)
    assert re.search(r"sources: data 160 rows \(\S+ epochs\), saved 160 rows", done.stdout), done
    first, last = re.search(r"loss (\S+) -> (\S+)", done.stdout).groups()
    assert float(last) < float(first)


def test_a_failed_upload_leaves_nothing_that_loads(store, monkeypatch):
    rows, pipe = jf.zip({"id": jf.arange(300)}), type(store).pipe_file

    def failing(self, path, data, **options):
        pipe(self, path, data[:50] if "000002-000000.npz" in path else data)
        if "000002-000000.npz" in path:
            raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        patch.setattr(type(store), "pipe_file", failing)
        rows.save("counted://saved")
    with pytest.raises(jf.DataError, match="unfinished: it lacks shard-000002-000000"):
        jf.load("counted://saved")
    rows.save("counted://saved")
    assert ids(jf.load("counted://saved")) == list(range(300))
