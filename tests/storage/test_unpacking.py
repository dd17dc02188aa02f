"""Unpacking zstd frames, and doing so ahead on another thread."""

import itertools
import random
import threading

import pytest

import jaxfeed as jf
from jaxfeed.context import Context
from jaxfeed.storage.compression import zstd
from jaxfeed.storage.read_ahead import made_ahead
from tests.formats.writing import saved
from tests.support import until_error

LINES = [random.Random(n).randbytes(400).hex() for n in range(4000)]


@pytest.mark.parametrize("stream", [False, True])
def test_every_frame_is_read_and_a_cut_comes_after_its_lines(stream, tmp_path):
    texts = ("".join(f"{line}\n" for line in part) for part in (LINES[:1], [], LINES[1:]))
    data = b"".join(zstd.compress(text.encode()) for text in texts)
    assert list(jf.read_text(saved(tmp_path / "a", data), stream=stream)) == LINES
    rows, error = until_error(iter(jf.read_text(saved(tmp_path / "b", data[:-9]), stream=stream)))
    assert len(rows) > 3800 and rows == LINES[: len(rows)] and "cut short" in str(error)
    _, error = until_error(
        iter(jf.read_text(saved(tmp_path / "c", data + b"other"), stream=stream))
    )
    assert "damaged" in str(error)


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_chunks_come_in_order_before_an_error_and_few_are_made_ahead(budget):
    made, context = [], Context(cache_bytes=lambda: budget)

    def chunks():
        for number in range(20):
            made.append(threading.current_thread())
            yield bytes([number]) * (1 << 20)
        raise EOFError

    def in_background(call):
        (thread := threading.Thread(target=call)).start()
        thread.join()

    context.in_background = in_background
    ahead = made_ahead(chunks(), context)
    for number, chunk in enumerate(itertools.islice(ahead, 20)):
        assert chunk[0] == number and len(made) <= number + (4 if budget else 1)
    assert (len(set(made)) > 1) == bool(budget)
    with pytest.raises(EOFError):
        next(ahead)
