"""A format gives the same rows by index and from front to back, by pyarrow and by Python."""

import gzip
import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.readers import framing
from jaxfeed.readers.text import csv_rows, jsonl
from jaxfeed.testing import check_plan
from tests.formats.writing import framed, saved
from tests.support import listed, plain, until_error

FORMATS = {
    "text": (jf.read_text, "a\r\n\r\né\rb\n" * 9 + "end"),
    "jsonl": (
        jf.read_jsonl,
        "".join(f'{{"x": {list(range(n % 3 + 1))}}}\r\n\n' for n in range(50)),
    ),
    "csv": (jf.read_csv, "n;s\r\n" + "".join(f'{n},5;"a\n{n}"\r\n;\n' for n in range(50))),
    "tfrecord": (jf.read_tfrecord, framed([bytes(n * 3) for n in range(30)])),
}


@pytest.mark.parametrize("piece", [41, 1 << 22])
@pytest.mark.parametrize("name", FORMATS)
def test_scanning_gives_the_indexed_rows_and_resumes(name, piece, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(framing, "SCAN_BYTES", piece)
    read, data = FORMATS[name]
    raw, wide = (data.encode(), data.encode("utf-16")) if type(data) is str else (data, data)
    contents = [raw, b"", gzip.compress(raw), wide]
    paths = [saved(tmp_path / str(number), each) for number, each in enumerate(contents)]
    with iter(stream := read(paths, stream=True)) as rows:
        found, empty = listed(rows), rows.stats()["empty_rows"]
    check_plan(stream, steps=200)
    assert not (tmp_path / "cache").exists()
    assert found == listed(read(paths)) and empty == iter(read(paths)).stats()["empty_rows"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"x": 1}\n{"x": 2}\nbad\n{"x": 4}\n', "line 3, offset 18 .*not JSON"),
        (gzip.compress(b'{"x": 1}\n{"x": 2}\n')[:-6], "cut short"),
    ],
)
def test_a_scan_delivers_the_rows_before_damage(data, message, tmp_path):
    rows = iter(jf.read_jsonl(saved(tmp_path / "a", data), stream=True))
    found, error = until_error(rows)
    assert found == [{"x": 1}, {"x": 2}] and re.search(message, str(error))
    assert until_error(rows)[0] == []


def by_each_parser(module, read):
    """Returns the rows before any error, that error, and the count of filled rows."""
    for fewest in (1, 10**9):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "_FEWEST_FOR_ARROW", fewest)
            rows, error = [], None
            with iter(read()) as iterator:
                try:
                    rows.extend(map(repr, map(plain, iterator)))
                except jf.DataError as raised:
                    error = str(raised)
                yield rows, error, iterator.stats()["filled_rows"]


NUMBERS = "0 -0 -0.0 7 -3 300 007 +5 1.5 0.1 1e3 2.5e-3 3.0 1e39 1e999 NaN Inf 9007199254740993"
CELLS = [*NUMBERS.split(), "", " 4", "na", "x", "s", '"1"', '"a,""b"', '"a"b', 'a"b', '"\n"', "1,2"]
VALUES = [*NUMBERS.split(), "null", "true", '"a"', '"\\ud800"', '"\\udc00"', "[]", "[1, null]"]
VALUES += ["[[1], [2, 3]]", "{}", '{"k": 1}', '[{"k": 2}, null]', '1, "x": 2', '1} {"x": 2']
OPTIONS = st.sampled_from(["i8", "u1", "f8", "f4", str, bool]), st.sampled_from(["error", "zero"])


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.lists(st.tuples(*[st.sampled_from(CELLS)] * 2), max_size=4), *OPTIONS)
def test_both_parsers_read_csv_alike(tmp_path_factory, rows, dtype, nulls):
    text = "".join(f"{x},{s}\n" for x, s in [("x", "s"), *[("1", "a")] * 9, *rows])
    path, types = saved(tmp_path_factory.mktemp("csv") / "a", text), {"x": dtype, "s": str}
    arrow, python = by_each_parser(csv_rows, lambda: jf.read_csv(path, types=types, nulls=nulls))
    assert arrow == python and len(arrow[0]) >= 9


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.sampled_from([v for v in VALUES[:-1] if v not in ("007", "+5", "Inf")]),
    st.lists(st.sampled_from(VALUES), max_size=3),
    *OPTIONS,
)
def test_both_parsers_read_json_alike(tmp_path_factory, usual, others, dtype, nulls):
    text = "".join(
        f'{{"n": 1, "x": {x}}}\n' for x in ["null"] * (nulls == "zero") + [usual] * 5 + others
    )
    path = saved(tmp_path_factory.mktemp("json") / "a", text)
    types = {"x": dtype} if usual in NUMBERS.split() else None
    arrow, python = by_each_parser(jsonl, lambda: jf.read_jsonl(path, types=types, nulls=nulls))
    assert arrow == python


@pytest.mark.parametrize("name", ["csv", "jsonl"])
def test_regular_records_never_reach_the_python_parser(name, tmp_path, monkeypatch):
    data = FORMATS[name][0](saved(tmp_path / "a", FORMATS[name][1]))
    expected = listed(data)
    monkeypatch.delattr(csv_rows, "_split")
    monkeypatch.delattr(jsonl, "_objects")
    columns = data[np.arange(len(data))]
    assert all(listed(column) == [row[k] for row in expected] for k, column in columns.items())
