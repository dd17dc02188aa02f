import contextlib
import gzip
import http.server
import json
import os
import re
import shutil
import socket
import threading
import time
import types

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from jaxfeed.storage import retries
from scripts.bench import local_s3
from tests.formats import writing
from tests.formats.writing import saved
from tests.storage.stored import TEXT, Counted, N


@pytest.fixture(scope="session")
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


@pytest.fixture
def store(monkeypatch):
    fsspec.register_implementation("counted", Counted, clobber=True)
    monkeypatch.setattr(Counted, "store", {})
    monkeypatch.setattr(Counted, "pseudo_dirs", [""])
    monkeypatch.setattr(Counted, "reads", [])
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0)
    return Counted(skip_instance_cache=True)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.files`, unless `server.reply(request)` gives a status, headers and a body."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert os.fsdecode(host) in ("127.0.0.1", "localhost")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    mock = types.SimpleNamespace(
        files={"a.txt": TEXT}, reply=lambda request: None, log=[], pauses=[]
    )
    monkeypatch.setattr(
        retries, "time", types.SimpleNamespace(sleep=mock.pauses.append, time=time.time)
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def usual(self):
            if (body := mock.files.get(self.path.split("?")[0].split("/")[-1])) is None:
                return 404, {}, b""
            if not self.headers["Range"]:
                return 200, {}, body
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return (
                206,
                {"Content-Range": f"bytes {start}-{last}/{len(body)}"},
                body[start : last + 1],
            )

        def do_GET(self):
            status, headers, body = mock.reply(self) or self.usual()
            mock.log.append((self.path, len(body) * (self.command == "GET")))
            if status:
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 64)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        mock.url = f"http://127.0.0.1:{running.server_port}"
        yield mock
        running.shutdown()


@pytest.fixture
def hub(server, monkeypatch):
    """Makes `server` the Hugging Face Hub, and returns the storage options for it."""
    from huggingface_hub import constants, hf_hub_url

    def reply(request):
        files = server.files.items()
        tree = [{"type": "file", "path": n, "size": len(d), "oid": str(hash(d))} for n, d in files]
        if request.path.startswith("/api/"):
            return 200, {}, json.dumps(tree if "/tree/" in request.path else {"id": "x/y"}).encode()

    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    assert hf_hub_url("x/y", "z").startswith(server.url)
    server.reply = reply
    return {"endpoint": server.url, "token": False}


@pytest.fixture(scope="module")
def s3(tmp_path_factory, local):
    """SeaweedFS on loopback, holding the local files in the bucket `data`."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    with local_s3.running(tmp_path_factory.mktemp("s3")) as options:
        client = fsspec.filesystem("s3", **options)
        client.mkdir("data")
        client.put(f"{local}/", "data/", recursive=True)
        yield options
