"""The kernels give what Python's parsers give, on sound records and on mutated ones."""

import csv
import io
import json
import os
import random
import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.plan.request import Request
from jaxfeed.readers import scan_kernels
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.text import csv_rows, jsonl
from jaxfeed.storage.records import Fetched
from tests.formats.writing import saved
from tests.support import listed, run_python

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1500"))
PIECES = ["a", "plain words " * 3, " ", '"', "\\", "/", ",", "\n", "\t", "\0", "é", "—", "😀", "s"]
FAULTS = [b"", b"\\ud83d", b"\\u00e9", b"\\u12", b"\xed\xa0\x80", b"\xc0\x80", b"\xf4\x90\x80\x80"]
FAULTS += [b"null", b"NaN", b',"s":"twice"', *(bytes([b]) for b in b'"\\{}[],:0-+.eE \r\1\x80\xe2')]


def text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(8)))


def number(rng):
    value = rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 20)
    return rng.choice([value, round(value, 4), float(f"{value:.9g}"), int(value), -0.0])


def anything(rng, depth=2):
    inner = [anything(rng, depth - 1) for _ in range(rng.randrange(3) * (depth > 0))]
    return rng.choice([None, True, number(rng), text(rng), inner, {text(rng): v for v in inner}])


def row(rng):
    integer = rng.randrange(-(2**63), 2**63) >> rng.randrange(64)
    return {"n": integer, "x": number(rng), "b": rng.random() < 0.5, "s": text(rng)}


def json_record(rng):
    pairs = [*row(rng).items(), ("other" + text(rng), anything(rng))]
    chosen = dict(rng.sample(pairs, rng.choice([4, 5, 5])))
    separators = rng.choice([(",", ":"), (" , ", "\t: ")])
    return json.dumps(chosen, ensure_ascii=rng.random() < 0.5, separators=separators).encode()


def csv_record(rng):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(out := io.StringIO(), quoting=quoting).writerow([text(rng), *row(rng).values()])
    return out.getvalue().removesuffix("\r\n").encode()


def outcome(decoder, header, record):
    """The record fills its array, so that any step past it is out of bounds."""
    held = np.frombuffer(bytearray(record), np.uint8)
    records = Fetched(np.array([[held.ctypes.data]]), np.array([[len(record)]]), [held])
    try:
        found = decoder.decode(records, [(header, np.arange(1))], request := Request.of([0]))
    except BadRecordError as bad:
        return bad.why
    return repr([(column.dtype, column.tolist()) for column in found]), request.report.total()


@pytest.mark.parametrize("name", ["csv", "jsonl"])
def test_mutated_records_read_as_in_python(name, tmp_path, monkeypatch):
    rng, options = random.Random(0), {"columns": ["n", "x", "b", "s"], "nulls": "zero"}
    if name == "csv":
        module, slow, record = csv_rows, "_split", csv_record
        rows = jf.read_csv(saved(tmp_path / "a", "other,n,x,b,s\na,1,0.5,true,a\n"), **options)
    else:
        module, slow, record = jsonl, "_objects", json_record
        first = '{"n": 1, "x": 0.5, "b": true, "s": "a"}'
        rows = jf.read_jsonl(saved(tmp_path / "a", first), **options)
        monkeypatch.setattr(jsonl.JsonDecoder, "_parse_regular", lambda *arguments: None)
    source, calls, original = node_of(rows).op, [], getattr(module, slow)
    monkeypatch.setattr(module, slow, lambda *given: calls.append(1) or original(*given))

    def read(data, fewest):
        monkeypatch.setattr(module, "_FEWEST_FOR_ARROW", fewest)
        return outcome(source.decoder, source.parts[0].header, data)

    for _ in range(ROUNDS):
        data = bytearray(record(rng))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 0, 1, 1, 1, 1000])] = rng.choice(FAULTS)
        if name == "jsonl" or is_one_record(bytes(data)):
            assert read(data or b"{", 1) == read(data or b"{", 2), data
    assert len(calls) < 1.7 * ROUNDS  # so the kernels read many by themselves


def lines_of(pieces, rules):
    state, found, base = np.zeros(scan_kernels.STATE_SIZE, np.int64), [], 0
    for piece in pieces:
        out = scan_kernels.find_lines(np.frombuffer(piece, np.uint8), base, state, rules)
        found, base = found + out.tolist(), base + len(piece)
    if state[scan_kernels.CONTENT] & scan_kernels.TEXT:  # then its delimiters do not matter
        state[scan_kernels.CONTENT] = scan_kernels.TEXT
    return found, state.tolist()


def is_one_record(data):
    return not lines_of([data], np.array([*b',"', 0, 1]))[0]


@hypothesis.given(
    st.lists(st.sampled_from([b"x" * 31, b"x" * 7, b",", b'"', b" ", b"\r", b"\n"]), max_size=60),
    st.sampled_from([(-1, -1, 0, 0), (-1, -1, 0, 1), (*b',"', 0, 0), (*b',"', 1, 0)]),
)
def test_lines_are_found_alike_all_at_once_and_byte_by_byte(parts, rules):
    data, rules = b"".join(parts), np.array(rules)
    assert lines_of([data], rules) == lines_of(re.findall(rb"(?s).", data), rules)


@pytest.mark.parametrize("shuffled", [False, True])
def test_many_records_of_several_files_at_once(tmp_path, monkeypatch, shuffled):
    rng = random.Random(1)
    rows = [row(rng) | {"x": rng.gauss(0, 1), "n": n} for n in range(300)]
    for part in range(3):
        own = rows[100 * part : 100 * (part + 1)]
        saved(tmp_path / f"{part}.jsonl", "\n".join(map(json.dumps, own)))
        with (tmp_path / f"{part}.csv").open("w", newline="") as file:
            (writer := csv.DictWriter(file, list("sxbn"))).writeheader()
            writer.writerows(own)
    readers = jf.read_jsonl(tmp_path / "*.jsonl"), jf.read_csv(tmp_path / "*.csv")
    monkeypatch.delattr(csv_rows, "_split")
    monkeypatch.delattr(jsonl, "_objects")
    monkeypatch.delattr(jsonl.JsonDecoder, "_parse_regular")
    order = rng.sample(range(300), 300) if shuffled else list(range(300))
    for reader in readers:
        found = reader[np.array(order)]
        assert all(listed(found[key]) == [rows[n][key] for n in order] for key in "nxbs")


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_the_kernels_stay_within_bounds(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))  # which does not tell checked code apart
    done = run_python("-m", "pytest", "-q", __file__, "-k", "mutated or byte_by_byte")
    assert done.returncode == 0, done.stdout
