"""`gs://` through the real gcsfs, against a server on loopback that keeps one bucket."""

import collections
import contextlib
import http.server
import itertools
import json
import re
import socket
import threading
import urllib.parse

import pytest

import jaxfeed as jf
from tests.support import listed


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations = {}, itertools.count(1)
        self.requests, self.refusals = collections.Counter(), {}
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.options = {"token": "anon", "project": "none", "endpoint_url": endpoint}

    def put(self, name, data, **more):
        number = str(next(self.generations))
        about = {"bucket": "b", "name": name, "size": str(len(data)), "generation": number}
        self.objects[name] = data, about | {"etag": f"tag{number}"} | more
        return self.objects[name][1]

    def listing(self, prefix, is_shallow):
        items, folders = [], set()
        for name, (_, about) in sorted(self.objects.items()):
            folder, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash and is_shallow:
                folders.add(f"{prefix}{folder}/")
            elif name.startswith(prefix):
                items.append(about)
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, bucket = urllib.parse.urlsplit(self.path), self.server
        query = dict(urllib.parse.parse_qsl(url.query))
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        kind = "read" if query.get("alt") == "media" else "lookup" if name else "list"
        bucket.requests[kind] += 1
        data, about = bucket.objects.get(name, (None, {}))
        if status := bucket.refusals.get(kind):
            self.reply(status, {"error": {"code": status, "message": "Refused"}})
        elif kind == "list":
            self.reply(200, bucket.listing(query.get("prefix", ""), "delimiter" in query))
        elif data is None or query.get("generation") not in (None, about["generation"]):
            self.reply(404, {"error": {"code": 404, "message": "No such object"}})
        elif kind == "lookup":
            self.reply(200, about)
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}"))
            self.reply(206, data[first : last + 1])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        _, described, content, _ = body.split(body.partition(b"\n")[0])
        name = json.loads(described.partition(b"\n\n")[2])["name"]
        self.reply(200, self.server.put(name, content.partition(b"\n\n")[2][:-1]))

    def reply(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):  # gcsfs drops requests that it has outrun
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


@pytest.fixture
def bucket(monkeypatch):
    """Keeps gcsfs from asking where it runs, and refuses any address but loopback."""
    for name in ("GCSFS_NO_TELEMETRY", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    resolve, connect = socket.getaddrinfo, socket.socket.connect

    def resolve_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost", None), host
        return resolve(host, *arguments, **options)

    def connect_loopback(self, address):
        assert not isinstance(address, tuple) or address[0] == "127.0.0.1", address
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setattr(socket.socket, "connect", connect_loopback)
    with Bucket() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def lines(numbers, width=0):
    return "".join(json.dumps({"n": n, "pad": "x" * width}) + "\n" for n in numbers).encode()


def numbers(bucket, paths, **options):
    rows = jf.read_jsonl(paths, ["n"], storage_options=bucket.options, **options)
    return [row["n"] for row in listed(rows)]


@pytest.mark.parametrize("stream", [False, True])
def test_folders_patterns_and_names_without_leave_to_list(bucket, stream):
    for shard in range(3):
        bucket.put(f"web/{shard}.jsonl", lines(range(4 * shard, 4 * shard + 4)))
    for paths in ("gs://b/web", "gs://b/web/*.jsonl"):
        assert numbers(bucket, paths, stream=stream) == list(range(12))
    bucket.refusals["list"] = 403
    assert numbers(bucket, "gs://b/web/{0..2}.jsonl", stream=stream) == list(range(12))


def test_a_range_costs_one_request_and_a_change_is_still_noticed(bucket):
    bucket.put("web/0.jsonl", data := lines(range(200), 100_000))
    rows = jf.read_jsonl("gs://b/web/*", ["n"], stream=True, storage_options=bucket.options)
    bucket.requests.clear()
    assert len(list(rows.shuffle(0).batch(8, "drop", lanes=2))) == 25
    assert set(bucket.requests) == {"read"}
    bucket.put("web/0.jsonl", data.replace(b"x", b"y"))
    with pytest.raises(jf.DataError, match="has changed"):
        list(rows)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(bucket, status, caplog):
    bucket.put("0.jsonl", lines([1]))
    bucket.refusals["read"] = status
    with pytest.raises(PermissionError, match=f"status {status}.*storage_options="):
        numbers(bucket, "gs://b/0.jsonl")
    assert "Retrying" not in caplog.text


def test_an_object_with_the_encoding_gzip_is_refused(bucket):
    bucket.put("0.jsonl", lines([1]), contentEncoding="gzip")
    with pytest.raises(jf.DataError, match="encoding gzip"):
        numbers(bucket, "gs://b/0.jsonl")


def test_a_save_is_written_and_loaded(bucket):
    jf.arange(300).save("gs://b/rows", storage_options=bucket.options)
    assert listed(jf.load("gs://b/rows", storage_options=bucket.options)) == list(range(300))
