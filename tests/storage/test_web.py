"""Web servers, S3 and the Hugging Face Hub, as mocks on loopback that misbehave."""

import gzip
import re
import threading
import zipfile

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.storage import stores, urls
from tests.storage.stored import TEXT
from tests.support import WAIT


@pytest.mark.parametrize(
    ("status", "kind", "text", "retried"),
    [
        (401, PermissionError, "401", 0),
        (403, PermissionError, "403", 0),
        (404, FileNotFoundError, "does not exist", 0),
        (503, OSError, "503", 5),
        (None, ConnectionError, "connection failed", 5),
    ],
)
def test_a_failure_is_named_without_its_secrets(server, status, kind, text, retried, caplog):
    server.reply = lambda request: (status, {}, b"")
    with pytest.raises(kind, match=text) as caught:
        jf.read_text(server.url.replace("//", "//me:" + "hunter2@") + "/a.txt?sig=" + "5ecret")
    assert isinstance(caught.value, FileNotFoundError) == (status == 404)
    assert len(server.pauses) == retried
    chain = [caught.value, caught.value.__cause__]
    assert not re.search("hunter2|5ecret", caplog.text + "".join(map(str, chain)))


def test_a_signature_is_not_stored_and_does_not_identify_the_file(server, tmp_path):
    for query in ("id=1&X-Amz-Signature=5ecret*", "id=1&X-Amz-Signature=0ther", "id=2"):
        assert len(jf.read_text(f"{server.url}/a.txt?{query}")) == 3000
    manifests = [path.read_text() for path in tmp_path.rglob("entry.json")]
    assert len(manifests) == 2 and not re.search("5ecret|0ther", "".join(manifests))


def test_retry_after_and_deadlines(server, monkeypatch):
    data, release = jf.read_text(f"{server.url}/a.txt"), threading.Event()
    monkeypatch.setattr(stores, "DEADLINE_SECONDS", 0.5)
    replies = [
        lambda: release.wait(WAIT) and (None, {}, b""),
        lambda: (429, {"Retry-After": 7}, b""),
    ]
    server.reply = lambda request: request.headers["Range"] and replies and replies.pop()()
    assert data[5] == "5" and server.pauses[0] == 7 and len(server.pauses) >= 2
    release.set()


def test_a_server_that_would_compress_and_a_page_of_links(server):
    def reply(request):
        if request.path == "/":
            return (
                200,
                {"Content-Type": "text/html"},
                b'<a href="a.txt">a</a> <a href="b.csv">b</a>',
            )
        if "gzip" in request.headers["Accept-Encoding"]:
            return 200, {"Content-Encoding": "gzip"}, gzip.compress(TEXT)

    server.reply = reply
    assert list(jf.read_text(f"{server.url}/*.txt")) == TEXT.decode().split()


def test_s3_with_no_leave_to_list_is_read_16_at_a_time(server):
    server.files |= {f"{n}.bin": bytes([n]) for n in range(16)}
    together = threading.Barrier(16, timeout=WAIT)
    server.reply = lambda request: "list-type" in request.path and (403, {}, b"")
    options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
    data = jf.read_tokens("s3://b/{0..15}.bin", dtype="u1", length=1, storage_options=options)
    server.reply = lambda request: request.headers["Range"] and together.wait() and None
    assert data[np.arange(16)].ravel().tolist() == list(range(16)) and not together.broken


def test_the_hub(server, hub):
    options = {"storage_options": hub}
    server.files |= {f"{n}.bin": bytes(1 << 20) for n in range(12)}
    tokens = jf.read_tokens("hf://datasets/x/y/*.bin", dtype="u1", length=1024, **options)
    assert tokens.shuffle(0)[np.arange(50)].shape == (50, 1024)
    assert sum("/tree/" in path for path, _ in server.log) <= 4
    assert sum(size for _, size in server.log) < 1 << 20
    for text in (TEXT, TEXT.replace(b"1500", b"1\n00")):
        server.files["a.txt"] = text
        assert len(jf.read_text("hf://datasets/x/y/a.txt", **options)) == text.count(b"\n")


def test_members_of_archives_have_indexes_of_their_own(tmp_path):
    for name, middle in (("a", "1"), ("b", "2"), ("a", "3")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("m.gz", gzip.compress(TEXT + middle.encode() + TEXT, 0, mtime=0))
        assert jf.read_text(f"zip://m.gz::{tmp_path / name}")[3000] == middle + "0"


def test_on_google_storage_only_the_generation_counts(tmp_path, monkeypatch):
    import fsspec

    store, markers = fsspec.filesystem("memory"), {"etag": "a", "generation": "1"}
    store.pipe(url := f"memory://{tmp_path}/a", TEXT)
    info = type(store).info
    monkeypatch.setattr(type(store), "info", lambda *a, **k: info(*a, **k) | markers)
    data = jf.read_text(url)
    markers["etag"] = "b"
    assert data[1] == "1"
    markers["generation"] = "2"
    with pytest.raises(jf.DataError, match="has changed"):
        data[1]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://h/o'k now.txt?a=b''c&sig=S", "http://h/o'k now.txt"),
        ("https://TOKEN@h/a", "https://h/a"),
        ("zip://a::sftp://me:p'w@h/a?.zip", "zip://a::sftp://h/a?.zip"),
        ("abfs://container@account/a", "abfs://container@account/a"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert urls.redacted(url) == shown


def test_a_query_tells_files_apart_and_is_not_expanded(server):
    queries = ["?skip=0", "?skip=1", "?pageToken=a", "?q={a,b}"]
    assert len(jf.read_text([f"{server.url}/a.txt{query}" for query in queries])) == 4 * 3000
    assert len({urls.query_hash(f"http://h/a{query}") for query in queries}) == 4


def test_a_refusal_of_an_archive(server):
    server.reply = lambda request: (403, {}, b"")
    with pytest.raises(PermissionError, match="403") as caught:
        jf.read_text(f"zip://a.txt::{server.url}/a.zip?sig=5ecret")
    assert "5ecret" not in str(caught.value)
