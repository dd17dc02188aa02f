"""`jf.Source`."""

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.testing import check_plan, check_source
from tests.support import as_host, described, listed, plain, until_error

N = 40
TOKENS = [np.arange(n % 5, dtype="i4") + n for n in range(N)]


class Table(jf.Source):
    def __init__(self, spoil=lambda columns, indices, fields: columns, **attributes):
        self.spec = {"id": jf.Spec((), "i8"), "tokens": jf.Spec((None,), "i4")}
        self.spoil, self.calls = spoil, []
        vars(self).update(attributes)

    def __len__(self):
        return N

    def read(self, indices, fields):
        assert indices.dtype == np.int64 and (np.diff(indices) > 0).all()
        self.calls.append((indices.tolist(), fields))
        columns = {"id": indices, "tokens": [TOKENS[n] for n in indices]}
        return self.spoil(columns, indices, fields)


class Measured(Table):
    def lengths(self, indices):
        return indices % 5


def test_rows_come_in_the_order_asked_for_and_each_is_read_once():
    data = jf.from_source(source := Table(fingerprint="a"))
    assert data[[7, 2, 7]]["id"].tolist() == [7, 2, 7] and source.calls == [([2, 7], None)]
    assert listed(data) == [{"id": n, "tokens": TOKENS[n].tolist()} for n in range(N)]
    check_source(Measured(chunk_rows=7), processes=True)


@pytest.mark.parametrize("spec", [jf.Spec((), "i8"), (jf.Spec((), "i8"), {"a": jf.Spec((), str)})])
def test_rows_that_are_not_dicts(spec):
    def columns(_, indices, fields):
        assert fields is None
        return (indices, {"a": list(map(str, indices))}) if type(spec) is tuple else indices

    assert plain(jf.from_source(Table(columns, spec=spec))[3]) in (3, (3, {"a": "3"}))
    check_source(Table(columns, spec=spec))


def test_with_lengths_a_host_reads_only_its_rows():
    batches = jf.from_source(source := Measured(fingerprint="a")).padded_batch(8)
    with as_host(batches, 1, 2) as host:
        found = listed(host)
    read = {n for indices, _ in source.calls for n in indices}
    assert read - {0} == {n for n in range(N) if n % 8 >= 4}
    assert found == [{k: v[4:] for k, v in batch.items()} for batch in listed(batches)]
    check_plan(
        jf.from_source(Measured())
        .map(lambda row: row, lengths_from="tokens")
        .pack(9)
        .batch(2, "drop")
    )


def test_each_chunk_is_read_once_under_a_block_shuffle():
    source = Table(fingerprint="a", chunk_rows=8)
    found = listed(jf.from_source(source).shuffle(0, 8, window=16))
    assert sorted(indices for indices, _ in source.calls) == np.arange(N).reshape(5, 8).tolist()
    assert found == listed(jf.from_source(Table()).shuffle(0, 8, window=16))


@pytest.mark.parametrize("chunk_rows", [None, 16])
def test_an_error_comes_after_the_good_batches(chunk_rows):
    source = Table(lambda c, indices, f: 1 / 0 if 22 in indices else c, chunk_rows=chunk_rows)
    batches, error = until_error(iter(jf.from_source(source).padded_batch(4)))
    assert len(batches) == 5 and "rows [20, 21, 22, 23] of Table" in described(error)


def test_the_fingerprint_or_a_sample_identifies_the_data():
    def state(**attributes):
        return iter(jf.from_source(Table(**attributes))).get_state()

    assert state(fingerprint="a") == state(fingerprint="a") != state(fingerprint="b")
    assert state() != state(spoil=lambda c, indices, f: c | {"id": indices + 1})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c, i, f: c | {"id": i[1:]}, r'\["id"\] has 2 rows.*3 indices.*one row for each'),
        (lambda c, i, f: {"id": i}, r"returned \{'id': \*\}.*'tokens'.*like the spec"),
        (lambda c, i, f: [1, 2, 3], "like the spec"),
        (lambda c, i, f: c | {"id": i / 2}, "dtype float64, but int64.*astype"),
        (lambda c, i, f: c | {"id": i[:, None]}, r"shape \(1,\), but \(\)"),
        (lambda c, i, f: c | {"tokens": [TOKENS[4]] * 3}, "Row 1 .*length 4.*says 1"),
    ],
)
def test_a_wrong_answer_is_named(spoil, message):
    with pytest.raises(jf.SpecError, match=message):
        jf.from_source(Measured(spoil))[[1, 2, 3]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c, i, f: c | {"id": i[::-1]}, r'row\["id"\] .*changes'),
        (lambda c, i, f: c | {"id": i[0] + np.arange(len(i))}, "other rows that are read"),
        (lambda c, i, f: c if f is None else {"id": c["id"]}, "cannot be read alone"),
        (lambda c, i, f: c if f is None else c | {"id": i * 0}, "when it is read alone"),
    ],
)
def test_check_source_finds_wrong_rows_and_fields(spoil, message):
    with pytest.raises(AssertionError, match=message):
        check_source(Table(spoil))
