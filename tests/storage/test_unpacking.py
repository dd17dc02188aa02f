"""Unpacking zstd frames, which are read in steps that grow."""

import random

import pytest

import jaxfeed as jf
from jaxfeed.storage.compression import zstd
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
