import bz2
import codecs
import csv
import gzip
import io
import json
import lzma

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.readers import framing
from jaxfeed.storage import limits
from jaxfeed.storage.compression import zstd
from tests.formats.writing import public, saved
from tests.support import listed, until_error

SAVINGS = {
    "plain": str.encode,
    "no last line end": lambda text: text[:-1].encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-32": lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
    "gzip in two members": lambda text: b"".join(
        gzip.compress(t.encode()) for t in (text[:9], text[9:])
    ),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd.compress(text.encode("utf-8-sig")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
ROWS = [{"id": 1, "text": 'é, "a"\nb', "x": 0.5}, {"id": -2, "text": "", "x": 3.0}]
TABLE = 'id,text,x\n1,"é, ""a""\nb",0.5\n-2,,3\n'


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_read_alike_however_they_were_saved(saving, tmp_path):
    def file(name, text):
        return saved(tmp_path / name, SAVINGS[saving](text))

    assert list(jf.read_text(file("a.TXT", "één\n\n two \n"))) == ["één", "", " two "]
    lines = "\n \n".join(json.dumps(row, ensure_ascii=False) for row in ROWS) + "\n"
    assert listed(jf.read_jsonl(file("a.JSONL", lines))) == ROWS
    assert listed(jf.read_csv(file("a.CSV", TABLE))) == ROWS
    assert len(jf.read_csv(tmp_path)) == len(jf.read_jsonl(tmp_path / "*.jsonl")) == 2


@hypothesis.given(st.text("ab \r\n\x0b\u2028é", max_size=40), st.integers(1, 9))
def test_lines_are_pythons_wherever_the_chunks_end(tmp_path_factory, text, chunk):
    path = saved(tmp_path_factory.mktemp("t") / "a", text)
    with pytest.MonkeyPatch.context() as patch, path.open(encoding="utf-8") as opened:
        patch.setattr(framing, "SCAN_BYTES", chunk)
        expected = [line.removesuffix("\n") for line in opened]
        assert list(jf.read_text(path)) == expected
        assert list(jf.read_text(path, skip_blank=True)) == [t for t in expected if t.strip(" ")]


CELL = st.text('ab ,;"\né', max_size=6).map("x{}".format)


@hypothesis.given(
    st.lists(st.tuples(CELL, st.integers(-9, 2**62)), min_size=1), st.sampled_from(",;\t|")
)
def test_csv_reads_what_the_csv_module_writes(tmp_path_factory, rows, delimiter):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("s", "n"), *rows])
    found = jf.read_csv(saved(tmp_path_factory.mktemp("t") / "a", out.getvalue()))
    assert listed(found) == [{"s": s, "n": n} for s, n in rows]


def test_public_text():
    (path,) = public("text/*")
    assert jf.read_text(path)[np.arange(40_000)].tolist() == path.read_text().splitlines()


TIDY = [{"a": "x", "b": 1.5}, {"a": '5" nail', "b": 2.0}]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('a;b\nx;1,5\n5" nail;2\n', {}),
        ('sep=;\na;b\nx;1.5\n5" nail;2\n', {}),
        ('\n,\n a , b\n\nx,1.5\n,\n5" nail, 2 \n\n', {}),
        ('a, b\rx, 1.5\r"5"" nail", 2\r', {}),
        ('a,b,\nx,1.5,\n5" nail,2\n', {}),
        ('a,b\nx,1.5,\n5" nail,2,\n', {}),
        ('Report\n\nb\ta\n1.5\tx\n2\t5" nail\n', {"skip_lines": 1}),
        ('x,1.5\n5" nail,2\n', {"names": ["a", "b"]}),
        ('p,q\nx,"1,5"\n5" nail,2\n', {"names": ["a", "b"], "header": True, "decimal": ","}),
    ],
)
def test_untidy_csv(text, options, tmp_path):
    assert listed(jf.read_csv(saved(tmp_path / "a", text), **options)) == TIDY


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("Report\na,b\n1,2\n", "skip_lines="),
        ("Report,,\na,b,c\n1,2,3\n", "skip_lines="),
        ("x,1\ny,2\n", "may be data"),
        ("a,b;c\n1,2;3\n", "Pass delimiter="),
        ("a,a\n1,2\n", "names 'a' twice"),
        ('a,b\nx,"1,234"\n', "formatted number"),
        ("a,b\nx,12%\n", "formatted number"),
        ("a;b\nx;1.234\n", "decimals or thousands"),
        ("a,é\n1,2\n".encode("cp1252"), "encoding="),
        ("a,b\n1,2\n".encode("utf-16-le"), "utf-16-le"),
        ("", "is empty"),
    ],
)
def test_an_unclear_csv_file_is_refused_with_the_reason(data, words, tmp_path):
    with pytest.raises(jf.DataError, match=words):
        jf.read_csv(saved(tmp_path / "a", data))


def test_csv_types_and_nulls(tmp_path):
    saved(tmp_path / "1.csv", "zip,ok,n,day\n007,TRUE,NA,2024-01-02\n")
    saved(tmp_path / "2.csv", "n;day;ok;zip\n3;;false;12\n")
    assert listed(jf.read_csv(tmp_path, nulls={"n": -1})) == [
        {"zip": "007", "ok": True, "n": -1, "day": "2024-01-02"},
        {"zip": "12", "ok": False, "n": 3, "day": ""},
    ]
    rows = jf.read_csv(tmp_path, ["zip"], types={"zip": "int16"})
    assert rows.spec == {"zip": jf.Spec((), "i2")} and rows[0] == {"zip": 7}
    with pytest.raises(jf.SpecError, match="no column 'Zip'"):
        jf.read_csv(tmp_path, ["Zip"])


def test_nested_json(tmp_path):
    rows = [
        {"ids": [1, 2], "chat": [{"role": "u", "n": 1}], "m": {"grid": [[1, 2]], "ok": True}},
        {"ids": [], "chat": [], "m": {"grid": [[0.5], [1]], "ok": False}},
    ]
    path = saved(tmp_path / "a", "\n".join(map(json.dumps, rows)))
    found = jf.read_jsonl(path, types={"ids": "int32"})
    chats = [{"role": ["u"], "n": [1]}, {"role": [], "n": []}]
    assert listed(found) == [row | {"chat": chat} for row, chat in zip(rows, chats)]
    assert found[np.arange(2)]["ids"].values.dtype == np.int32
    assert (
        listed(jf.read_jsonl(path, ["late"], types={"late": jf.Spec((2,), "i4")}, nulls="zero"))
        == [{"late": [0, 0]}] * 2
    )


@pytest.mark.parametrize(
    ("reader", "line", "words"),
    [
        ("text", b"caf\xe9", "not UTF-8"),
        ("jsonl", b'{"x": 1', "is not JSON"),
        ("jsonl", b'{"x": 1}{"x": 2}', "is not JSON"),
        ("jsonl", b"[1]", "must hold one object"),
        ("jsonl", b'{"x": "1"}', "holds '1', not int64"),
        ("jsonl", b'{"x": true}', "holds True, not int64"),
        ("jsonl", b'{"x": 1.5}', "holds 1.5, not int64"),
        ("jsonl", b'{"x": 99999999999999999999}', "does not fit int64"),
        ("jsonl", b'{"x": null}', "nulls="),
        ("jsonl", b'{"x": 1, "y": 2}', "has the key 'y'"),
        pytest.param("jsonl", b"[" * 100_000, "nests deeper", id="deep"),
        ("csv", b"1", "1 cell(s), for the 2 columns"),
        ("csv", b"1,a,b", "3 cell(s), for the 2 columns"),
        ("csv", b"one,a", "holds 'one', not int64"),
        ("csv", b",a", "nulls="),
        ("csv", b'1,"a"b', "quotes are wrong"),
        ("csv", b"x,s", "repeats the header"),
    ],
)
def test_a_bad_line_is_named_or_skipped(reader, line, words, tmp_path):
    good, head = (b"1,a\n", b"x,s\n") if reader == "csv" else (b'{"x": 1}\n', b"")
    path, read = (
        saved(tmp_path / "a", head + good * 1200 + line + b"\n" + good),
        getattr(jf, f"read_{reader}"),
    )
    before, error = until_error(iter(read(path).batch(100)))
    assert len(before) == 12 and isinstance(error, jf.DataError) and words in str(error)
    place = f"line {1201 + bool(head)}, offset {len(head + good * 1200)}"
    assert f"record 1200 of '{path}' ({place})" in str(error)
    with iter(read(path, on_error="skip").shuffle(0).batch(2000)) as batches:
        assert len(list(batches)) == batches.stats()["bad_records"] == 1
    assert len(read(path, on_error="skip")) == 1201


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress, bz2.compress, lzma.compress])
def test_a_cut_archive_never_gives_part_of_a_line(pack, tmp_path):
    lines = [f"{n} {n * n}" for n in range(150_000 if pack is bz2.compress else 30_000)]
    path = saved(tmp_path / "a", pack("\n".join(lines).encode())[:-100])
    rows = jf.read_text(path)
    assert rows[np.arange(len(rows) - 1)].tolist() == lines[: len(rows) - 1]
    with pytest.raises(jf.DataError, match="when unpacked.*cut short"):
        rows[len(rows) - 1]


def test_an_open_quote_and_other_encodings(tmp_path):
    with pytest.raises(jf.DataError, match="line 3.*never closes"):
        list(jf.read_csv(saved(tmp_path / "a", 'a,b\n1,x\n2,"y\n3,z\n')))
    path = saved(tmp_path / "b", "café\n".encode("cp1252"))
    assert list(jf.read_text(path, encoding="cp1252")) == ["café"]
    with pytest.raises(jf.SpecError, match="encoding is 'rot13'"):
        jf.read_text(path, encoding="rot13")


def test_damage_within_an_archive_spoils_all_of_it(tmp_path):
    data = bytearray(gzip.compress(b"".join(b"%d\n" % n for n in range(999)), 0))
    data[500] ^= 1
    paths = [saved(tmp_path / "a", bytes(data)), saved(tmp_path / "b", "good")]
    with pytest.raises(jf.DataError, match="record 0 .* none of it can be trusted"):
        list(jf.read_text(paths))
    assert list(jf.read_text(paths, on_error="skip")) == ["good"]


def test_an_undecodable_byte_spoils_one_line(tmp_path):
    path = saved(tmp_path / "a", b"\xe9\n\x81\nb")
    assert list(jf.read_text(path, encoding="cp1252", on_error="skip")) == ["é", "b"]


@hypothesis.given(st.text('ab, "\n', max_size=25), st.booleans(), st.sampled_from(["x,y", "x, y"]))
def test_csv_records_do_not_depend_on_their_neighbours(tmp_path_factory, text, quoted, header):
    path = saved(tmp_path_factory.mktemp("t") / "a", f"{header}\n" + "p,q\n" * 30 + text)
    rows = jf.read_csv(path, quoted=quoted, on_error="skip")
    together = rows[np.arange(len(rows))]
    assert [{key: together[key][n] for key in "xy"} for n in range(len(rows))] == [
        rows[n] for n in range(len(rows))
    ]


def test_csv_corners(tmp_path):
    def read(text, **options):
        return jf.read_csv(saved(tmp_path / "a", text), **options)

    assert listed(read('x\n1\n""\n', nulls="zero")) == [{"x": 1}, {"x": 0}]
    assert listed(read("word\nword\n")) == [{"word": "word"}]
    assert [row["t"] for row in read('n\tt\n1\t"a\n2\tb"\n', quoted=False)] == ['"a', 'b"']
    assert iter(read("a,b\n,\n1,2\n,")).stats()["empty_rows"] == 2
    assert read("a,a.1\n1,2\n", types={"a": "f2"}).spec["a.1"].dtype == np.int64
    with pytest.raises(jf.DataError, match="holds '02134', not int64"):
        list(read("zip\n" + "90210\n" * 1000 + "02134\n"))


def test_a_nested_key_that_comes_late_can_be_named(tmp_path):
    path = saved(
        tmp_path / "a", '{"m": {"a": 1}}\n' * 1000 + '{"m": {"a": 1, "b": 2}, "n": {"c": 3}}'
    )
    rows = jf.read_jsonl(path, types={"m.b": "i4", "n.c": "i4"}, nulls="zero")
    assert rows[1000] == {"m": {"a": 1, "b": 2}, "n": {"c": 3}}


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1000)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1000)
    with pytest.raises(jf.DataError, match="Line 2 .* longer than the limit of 1000"):
        jf.read_text(saved(tmp_path / "a", "a\n" + "b" * 2000))
    for text in (b"a" * 10_000_000, b"\n" * 5000):  # the second has a large index
        with pytest.raises(jf.DataError, match="unpacks to more than the limit"):
            jf.read_text(saved(tmp_path / "b", gzip.compress(text)))
