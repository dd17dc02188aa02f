"""Media by range from a server."""

import numpy as np
import pytest

import jaxfeed as jf
from tests.audio.test_stretches import RATE, recording
from tests.video.test_video import video

CALLS = {
    "flac": lambda source, at, **root: jf.audio.decode(source, RATE, seconds=(at, at + 4), **root),
    "m4a": lambda source, at, **root: jf.audio.decode(source, RATE, seconds=(at, at + 4), **root),
    "mp4": lambda source, at, **root: jf.video.decode(source, seconds=[at], **root),
}


@pytest.fixture(params=CALLS)
def served(request, server):
    kind = request.param
    data = video(count=2500) if kind == "mp4" else recording({"m4a": "mp4"}.get(kind, "FLAC"), 100)
    server.files["a%20b"] = data
    return CALLS[kind], data


def test_only_a_little_of_the_file_is_fetched(server, served):
    call, data = served
    call("a b", 3, root=server.url)
    server.log.clear()
    assert np.array_equal(call("a b", 70, root=server.url), call(data, 70))
    assert 0 < sum(size for _, size in server.log) < len(data) / 6
    with pytest.raises(jf.DataError, match="no file 'absent'"):
        call("absent", 3, root=server.url)


def test_a_store_that_fails_is_retried_and_is_no_damage(server, served, capfd):
    call, data = served
    call("a b", 3, root=server.url)
    server.reply = lambda request: (503, {}, b"")
    with pytest.raises(OSError, match="status 503"):
        call("a b", 70, root=server.url)
    failures = iter([(503, {}, b"")] * 2)
    server.reply = lambda request: next(failures, None)
    assert np.array_equal(call("a b", 70, root=server.url), call(data, 70))
    assert "Traceback" not in capfd.readouterr().err
