"""Errors that come after good batches. Each cure is tried afresh, and from the last checkpoint."""

import json
import os
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxfeed as jf
from tests.cures.following import EVERY_WORD, failure, in_lanes, refusal, rest, streamed
from tests.formats.writing import encoded, example, framed, picture, saved, tar
from tests.streams import corpora
from tests.streams.corpora import ids
from tests.support import described, listed, until_error
from tests.test_laws import LETTERS

SHARDS, ROWS = 12, 100
EVERY = range(SHARDS * ROWS)
FEW = EVERY[::10]  # the rows of from_shards
BAD = 1070  # in a shard that no reader samples


class Case(NamedTuple):
    """`plan(folder, **options)` fails with `words`, unless the options are `cure`."""

    words: str
    plan: object
    cure: dict
    lost: tuple = ()

    def expected(self, folder):
        return [n for n in (EVERY if any(folder.iterdir()) else FEW) if n not in self.lost]


def written(folder, suffix, encode):
    """Returns the shards, of which `encode(ids)` gives the bytes."""
    paths = [folder / f"{number:02}.{suffix}" for number in range(SHARDS)]
    for number, path in enumerate(paths):
        if not path.exists():
            saved(path, encode(EVERY[number * ROWS :][:ROWS]))
    return paths


def only_ids(rows):
    return in_lanes(rows.map(lambda c: {"id": c["id"].astype(int)}, batched=True), 40)


def jsonl(odd, usual=1):
    def lines(own):
        rows = ({"id": n, "x": usual} | (odd if n == BAD else {}) for n in own)
        return "".join(json.dumps(row) + "\n" for row in rows)

    return lambda folder, stream=True, **o: only_ids(
        jf.read_jsonl(written(folder, "jsonl", lines), stream=stream, **o)
    )


def csv(line="{},a", header="id,x", others="{},a"):
    def lines(own):
        head, usual = (header, others) if BAD in own else ("id,x", "{},a")
        text = "".join(f"{(line if n == BAD else usual).format(n)}\n" for n in own)
        return f"{head}\n{text}".encode("cp1252")

    return lambda folder, **o: only_ids(
        jf.read_csv(written(folder, "csv", lines), stream=True, **o)
    )


def parquet(odd):
    def table(own):
        columns = {"id": own, "x": odd(own) if BAD in own else np.ones(ROWS, "i4")}
        pq.write_table(pa.table(columns), out := pa.BufferOutputStream())
        return out.getvalue().to_pybytes()

    def plan(folder, first=False, **options):
        paths = written(folder, "parquet", table)
        paths.sort(key=lambda path: not (first and int(path.stem) == BAD // ROWS))
        return only_ids(jf.read_parquet(paths, stream=True, **options))

    return plan


def tfrecord(odd):
    def records(own):
        return framed(example({"id": [n]} | (odd if n == BAD else {"x": [1]})) for n in own)

    def plan(folder, shape=(), **options):
        features = {"id": jf.Spec((), "i8"), "x": jf.Spec(shape, "i8")}
        paths = written(folder, "tfrecord", records)
        return only_ids(jf.read_tfrecord(paths, features, stream=True, **options))

    return plan


def webdataset(folder, **options):
    def archive(own):
        kinds = {n: ["id", "late"][: 1 + (n == BAD)] for n in own}
        return tar((f"{n}.{kind}", b"%d" % n) for n in own for kind in kinds[n])

    return only_ids(jf.read_webdataset(written(folder, "tar", archive), stream=True, **options))


def rows_with(usual, odd):
    def rows(shard):
        return ({"id": n, "x": odd if n == BAD else usual} for n in FEW[shard * 10 :][:10])

    return jf.from_shards(range(SHARDS), rows)


def long_rows():
    def filled(row):
        return {"id": np.full(row["x"], row["id"]), "valid_ids": np.arange(row["x"]) == 0}

    return rows_with(3, 9).map(filled)


def first_ids(batch):
    """Keeps one id of each row that was padded or packed."""
    return {"id": batch["id"], "valid": batch["valid_ids"]}


def padded(_, pad_to=4, **options):
    return long_rows().padded_batch(40, pad_to, remainder="pad", lanes=2, **options).map(first_ids)


def bucketed(_, widths=(4,), **options):
    batches = long_rows().bucket(widths, 40, remainder="pad", window=80, lanes=2, **options)
    return batches.map(first_ids)


def packed(_, length=8, **options):
    return in_lanes(long_rows().pack(length, window=40, **options), 20).map(first_ids)


def unpadded(_, pads=False, crops=False):
    rows = long_rows()
    rows = rows.map(lambda row: {k: v[:3] for k, v in row.items()}, version=1) if crops else rows
    batches = rows.padded_batch(40, 9, remainder="pad", lanes=2) if pads else in_lanes(rows, 40)
    return batches.map(first_ids)


def mapped(function, usual, odd):
    """`mend` gives the row in a map before the function, which `options` are given to."""

    def plan(_, mend=None, on_error="raise", **options):
        rows = rows_with(0, 1).map(lambda row: {"id": row["id"], "x": [usual, odd][row["x"]]})
        rows = rows.map(lambda row: row | {"x": mend(row["x"])}, version=1) if mend else rows
        return only_ids(rows.map(function(**options), on_error=on_error))

    return plan


def tokenize(**options):
    return jf.text.tokenize(LETTERS, field="x", **{"max_characters": 5} | options)


def on_x(function, **given):
    return lambda **options: lambda row: function(row, field="x", **given | options)


def of_two_dtypes(_, cast=lambda x: x, **options):
    def value(row):
        return {"id": row["id"], "y": cast([1, 0.5][row["x"]])}

    return only_ids(rows_with(0, 1).map(value, **options))


PNG = encoded(picture(4, 4), "PNG")
SKIP = {"on_error": "skip"}
_WIDE = {"id": jf.Spec((), "i8"), "y": jf.Spec((), "f8")}
CASES = {
    "jsonl null: nulls": Case("Pass nulls=", jsonl({"x": None}), {"nulls": {"x": 0}}),
    "jsonl null: columns": Case("out of columns=", jsonl({"x": None}), {"columns": ["id"]}),
    "jsonl null: skip": Case('on_error="skip"', jsonl({"x": None}), SKIP, (BAD,)),
    "jsonl float: types": Case("pass types=", jsonl({"x": 0.5}), {"types": {"x": "f8"}}),
    "jsonl key: types": Case(
        "Name it in types= and nulls=", jsonl({"y": 1}), {"types": {"y": "i8"}, "nulls": "zero"}
    ),
    "jsonl key: columns": Case("others in columns=", jsonl({"y": 1}), {"columns": ["id", "x"]}),
    "csv quote: quoted": Case("pass quoted=False", csv('{},"a"b'), {"quoted": False}),
    "csv bytes: encoding": Case("its true encoding", csv("{},é"), {"encoding": "cp1252"}),
    "csv lacks: columns": Case("Pass columns=", csv("{}", "id", "{}"), {"columns": ["id"]}),
    "csv gains: columns": Case(
        "shared ones in columns=", csv("{},a,b", "id,x,y", "{},a,b"), {"columns": ["id", "x"]}
    ),
    "parquet null: nulls": Case(
        "Pass nulls=", parquet(lambda own: pa.array([None] * ROWS, "int32")), {"nulls": "zero"}
    ),
    "parquet wider: columns": Case("out of columns=", parquet(list), {"columns": ["id"]}),
    "parquet wider: first": Case("list this file first", parquet(list), {"first": True}),
    "tfrecord missing: defaults": Case("in defaults=", tfrecord({}), {"defaults": {"x": 0}}),
    "tfrecord shape: Spec": Case("Mend its Spec", tfrecord({"x": [1, 2]}), {"shape": (None,)}),
    "tar field: columns": Case("fields in columns=", webdataset, {"columns": ["__key__", "id"]}),
    "pad_to: raise": Case("Raise that", padded, {"pad_to": 9}),
    "pad_to: truncate": Case('overlong="truncate"', padded, {"overlong": "truncate"}),
    "pad_to: drop": Case('overlong="drop"', padded, {"overlong": "drop"}, (BAD,)),
    "bucket: raise": Case("Raise that", bucketed, {"widths": (4, 9)}),
    "bucket: truncate": Case('overlong="truncate"', bucketed, {"overlong": "truncate"}),
    "bucket: drop": Case('overlong="drop"', bucketed, {"overlong": "drop"}, (BAD,)),
    "pack: raise": Case("Raise that", packed, {"length": 9}),
    "pack: split": Case('overlong="split"', packed, {"overlong": "split"}),
    "pack: truncate": Case('overlong="truncate"', packed, {"overlong": "truncate"}),
    "pack: drop": Case('overlong="drop"', packed, {"overlong": "drop"}, (BAD,)),
    "batch: padded_batch": Case("Use padded_batch", unpadded, {"pads": True}),
    "batch: crop": Case("crop the rows in a map", unpadded, {"crops": True}),
    "dtype: astype": Case("Cast it with astype", of_two_dtypes, {"cast": np.float32}),
    "dtype: spec": Case("right dtype in spec=", of_two_dtypes, {"spec": _WIDE}),
    "long text: skip": Case('on_error="skip"', mapped(tokenize, "a", "a" * 9), SKIP, (BAD,)),
    "long text: limit": Case(
        "raise tokenize's max_characters=", mapped(tokenize, "a", "a" * 9), {"max_characters": 9}
    ),
    "no text: map": Case(
        "Mend it in a map", mapped(tokenize, "a", "\ud800"), {"mend": lambda x: ascii(x)[:5]}
    ),
    "image: skip": Case(
        'on_error="skip"', mapped(on_x(jf.image.decode), PNG, PNG[:50]), SKIP, (BAD,)
    ),
    "small image: resize": Case(
        "Resize it first",
        mapped(on_x(jf.image.center_crop, size=4, fraction=None), picture(4, 4), picture(2, 3)),
        {"mend": lambda x: jf.image.resize(x, 4, fit="cover")},
    ),
}


@pytest.mark.parametrize(
    "name", [name for name in CASES if re.match("pa[rc]|bucket|pad_to: d", name)]
)
def test_a_cure_works_afresh(name, tmp_path):
    case = CASES[name]
    assert failure(case.words, case.plan(tmp_path))[0]
    found = ids(case.plan(tmp_path, **case.cure))
    assert sorted(found) == case.expected(tmp_path)


# Their errors say so, and advise something else for a run that is under way.
FROM_THE_START = {
    "parquet wider: first": "first from the run's start",
    **dict.fromkeys(
        [
            "pad_to: drop",
            "bucket: raise",
            "bucket: drop",
            "pack: split",
            "pack: truncate",
            "pack: drop",
        ],
        "from saved state, cut or filter out such rows in an earlier stage instead",
    ),
}


def test_on_error_is_not_advised_for_a_result_that_breaks_its_spec():
    assert "on_error" not in described(until_error(iter(of_two_dtypes(None)))[1])


@pytest.mark.parametrize("name", CASES)
def test_a_cure_works_from_the_last_checkpoint(name, tmp_path):
    case = CASES[name]
    before, state = failure(FROM_THE_START.get(name, case.words), case.plan(tmp_path))
    if name in FROM_THE_START:
        refusal("another plan", case.plan(tmp_path, **case.cure), state)
        return
    found = ids(before + rest(case.plan(tmp_path, **case.cure), state, EVERY_WORD))
    assert sorted(found) == case.expected(tmp_path)


@pytest.mark.parametrize("name", [name for name in CASES if re.match("jsonl(?!.*skip)", name)])
def test_a_cure_works_from_the_last_checkpoint_of_a_dataset(name, tmp_path):
    case = CASES[name]
    before, state = failure(case.words, case.plan(tmp_path, stream=False))
    found = ids(before + rest(case.plan(tmp_path, stream=False, **case.cure), state, EVERY_WORD))
    assert sorted(found) == case.expected(tmp_path)


@pytest.mark.parametrize("plan", [padded, bucketed, packed, unpadded])
def test_a_filter_before_the_stage_gets_past_a_long_row(plan, monkeypatch):
    before, state = failure("add a map or a filter just before this stage", plan(None))
    rows = long_rows().filter(lambda row: len(row["id"]) < 9)
    monkeypatch.setitem(globals(), "long_rows", lambda: rows)
    assert sorted(ids(before + rest(plan(None), state, "functions"))) == sorted({*FEW} - {BAD})


@pytest.mark.parametrize(
    "name", ["csv lacks: columns", "parquet wider: first", "csv quote: quoted"]
)
def test_excluding_a_shard_gets_past_what_is_wrong_with_it(name, tmp_path):
    before, state = failure("pass exclude= to its reader", CASES[name].plan(tmp_path))
    found = ids(before + rest(CASES[name].plan(tmp_path, exclude="10.*"), state, "shards"))
    assert len(set(found)) == len(found) and set(EVERY) - set(found) <= set(range(1000, 1100))


@pytest.mark.parametrize("cure", ["skip", "on_error"])
@pytest.mark.parametrize("lanes", [None, 2])
def test_a_dataset_gets_past_a_bad_batch(cure, lanes):
    def plan(on_error="raise"):
        rows = jf.arange(40).map(lambda n: {"id": n // int(n != 21)}, on_error=on_error)
        return rows.batch(4, "pad", lanes=lanes)

    with np.errstate(divide="raise"), plan().iterate(jf.Threads(0)) as batches:
        before, error = until_error(batches)
        state = batches.get_state()
        assert "on_error=FloatingPointError" in described(error)
        if cure == "skip":
            batches.set_state(state)
            batches.skip(1)
            found = ids(before + listed(batches))
            assert len(set(found)) == len(found) == 36 and 21 not in found
            return
        with plan(FloatingPointError).iterate(jf.Threads(0)) as mended:
            mended.set_state(state, "functions")
            assert sorted(ids(before + listed(mended))) == sorted({*range(40)} - {21})


def picky(row):
    if row["id"] == 21:
        raise jf.DataError("Bad")
    return row


@pytest.mark.parametrize(
    ("shape", "may_skip"),
    [
        (lambda rows, mapped: mapped(rows).shuffle(0).repeat(2).batch(4, "pad"), False),
        (lambda rows, mapped: mapped(rows.shuffle(0).repeat(2)).batch(4, "pad"), True),
        (lambda rows, mapped: in_lanes(mapped(rows).shuffle(0).repeat(2)), False),
        (lambda rows, mapped: in_lanes(mapped(rows.shuffle(0)).repeat(2)), False),
        (lambda rows, mapped: in_lanes(mapped(rows.shuffle(0).repeat(2))), True),
    ],
    ids=["first", "last", "first in lanes", "second in lanes", "last in lanes"],
)
def test_a_map_of_a_dataset_is_mended_or_given_on_error(shape, may_skip):
    def plan(function=picky, on_error="raise"):
        rows = jf.zip({"id": jf.arange(40)})
        return shape(rows, lambda rows: rows.map(function, on_error=on_error))

    before, state = failure("mend the record or the function", plan())
    assert before and sorted(ids(before + rest(plan(dict), state))) == sorted([*range(40)] * 2)
    if may_skip:
        found = ids(before + rest(plan(on_error="skip"), state, "functions"))
        assert sorted(found) == sorted([*{*range(40)} - {21}] * 2)


@pytest.mark.parametrize("stage", ["filter", "flat_map"])
def test_a_function_that_has_no_on_error_gets_a_filter_before_it(stage):
    function = {"filter": lambda row: bool(picky(row)), "flat_map": lambda row: [picky(row)]}[stage]

    def plan(rows):
        return in_lanes(getattr(rows, stage)(function))

    rows = jf.from_shards(range(4), lambda n: ({"id": 10 * n + i} for i in range(10))).shuffle(0)
    before, state = failure("add a map or a filter just before this stage", plan(rows))
    after = rest(plan(rows.filter(lambda row: row["id"] != 21)), state, "functions")
    assert sorted(ids(before + after)) == sorted({*range(40)} - {21})


@pytest.mark.parametrize("stream", [False, True])
class TestAFileThatChanges:
    @pytest.fixture
    def run(self, tmp_path, stream):
        paths = written(tmp_path, "jsonl", lambda own: "".join(f'{{"id": {n}}}\n' for n in own))
        for path in paths:
            os.utime(path, (1, 1))

        def plan(**options):
            rows = jf.read_jsonl(tmp_path, stream=stream, **options)
            return rows.batch(40, "pad", lanes=2 if stream else None)

        return plan, paths[BAD // ROWS], paths[BAD // ROWS].read_bytes()

    @pytest.mark.parametrize(
        ("words", "spoil"),
        [
            ("Put it back", lambda path: path.unlink()),
            ("Restore it", lambda path: os.truncate(path, 99)),
            ("Build it again", lambda path: path.touch()),
        ],
    )
    def test_is_restored(self, run, words, spoil):
        plan, path, sound = run
        built = plan()
        iter(built).get_state()
        spoil(path)
        before, state = failure(words, built)
        path.write_bytes(sound)
        assert before and sorted(ids(before + rest(plan(), state))) == list(EVERY)

    def test_is_finished(self, run):
        plan, path, sound = run
        path.write_bytes(b"".join(sound.splitlines(True)[:50]))
        built = plan()
        iter(built).get_state()
        path.write_bytes(sound)
        assert failure("finish writing it, build the plan again and start afresh", built)[0]
        assert sorted(ids(plan())) == list(EVERY)

    def test_has_a_record_mended_at_the_same_size(self, run):
        plan, path, sound = run
        path.write_bytes(sound.replace(b"%d" % BAD, b'"70"'))
        before, state = failure("Mend the record", plan(types={"id": "i8"}))
        path.write_bytes(sound)
        after = rest(plan(types={"id": "i8"}), state)
        assert before and sorted(ids(before + after)) == list(EVERY)


def test_a_bad_record_of_a_dataset_that_is_packed_is_mended(tmp_path):
    path = saved(tmp_path / "a", "".join(f'{{"id": {n}}}\n' for n in EVERY).replace("1070", "?"))

    def plan():
        rows = jf.read_jsonl(path).map(corpora.tokenise)
        return rows.pack(32, split=True, window=100).batch(32, "pad")

    before, state = failure("If it comes from a Dataset, mend the record", plan())
    path.write_text(path.read_text().replace("?", "1070"))
    refusal('state["digests"].update(files=None, data=None)', plan(), state, ())
    state["digests"].update(files=None, data=None)
    assert before and corpora.documents(before + rest(plan(), state)) == dict.fromkeys(EVERY, 1)


def test_a_shard_that_is_gone_for_good_is_excluded(tmp_path):
    pattern = corpora.write(tmp_path, [ROWS] * SHARDS)
    built = in_lanes(streamed(pattern), 40)
    iter(built).get_state()
    size = (lost := tmp_path / "00010.jsonl.zst").stat().st_size
    lost.unlink()
    before, state = failure(f"put any {size} bytes in its place, and exclude it", built)
    lost.write_bytes(bytes(size))
    found = ids(before + rest(in_lanes(streamed(pattern, exclude="00010.*"), 40), state, "shards"))
    assert sorted(found) == [n for n in EVERY if n // ROWS != 10]


@pytest.mark.parametrize("cure", ["take", "repeat"])
def test_the_parts_of_a_zip_are_made_to_end_together(cure):
    def plan(cure=None):
        long, short = jf.arange(30).filter(lambda _: True), jf.arange(20).filter(lambda _: True)
        long, short = long.take(20) if cure == "take" else long, short
        return jf.zip({"id": long, "y": short.repeat() if cure == "repeat" else short}).batch(4)

    assert failure("with take(n), or repeat() the shorter, from the run's start", plan())[0]
    assert ids(plan(cure)) == list(range(20 if cure == "take" else 30))


def test_a_last_batch_that_does_not_divide_among_hosts_is_padded():
    rows = jf.from_shards(range(3), lambda n: ({"id": 5 * n + i} for i in range(5)))
    with rows.batch(4).iterate(share=(0, 2)) as share:
        before, error = until_error(share)
    assert '"pad" for a short last batch, from the run' in str(error) and len(before) == 3
    shares = [ids(rows.batch(4, "pad").iterate(share=(host, 2))) for host in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(15))


@pytest.mark.parametrize("cure", ["cast", "host"])
def test_a_value_that_a_device_would_narrow(cure):
    def plan(casts=False):
        rows = rows_with(1, 1 << 40)
        return in_lanes(rows.map(lambda r: r | {"x": np.float32(r["x"])}) if casts else rows, 40)

    with jf.Infeed(plan()) as feed:
        before, error = until_error(feed)
        state, sharding = feed.get_state(), feed.specs[0]["id"].sharding
    assert "Cast it in a map, leave it on the host with jf.HOST" in str(error)
    shardings = {"id": sharding, "valid": sharding, "x": jf.HOST if cure == "host" else sharding}
    with jf.Infeed(plan(cure == "cast"), shardings) as feed:
        feed.set_state(state, {"functions"})
        assert before and sorted(ids(before + listed(feed))) == list(FEW)


def test_a_value_of_another_kind_is_read_as_an_object(tmp_path):
    values = ["text"] * 5000 + [["a", "list"], "text"]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"x": x}) + "\n" for x in values))

    def plan(**options):
        return streamed(path, **options).map(lambda row: len(row["x"])).batch(2)

    before, state = failure("pass objects=['x']", plan())
    found = np.concatenate(before + rest(plan(objects=["x"]), state))
    assert found.tolist() == list(map(len, values))


def tokens_but_for(bad):
    def tokenise(row):
        if row == bad:
            raise jf.DataError("a bad document")
        return np.full(4, row)

    return tokenise


TAILS = {
    "batch": lambda rows: rows.batch(2, "pad", lanes=2),
    "pack": lambda rows: rows.pack(4, window=8).batch(2, "pad", lanes=2),
}
NUMBERS = jf.from_shards([1, 201], lambda first: range(first, first + 200))


def documents(batches):
    rows = np.concatenate([np.array(batch["tokens"]) for batch in batches])
    return sorted(rows[rows[:, 0] > 0, 0])


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("cure", ["on_error", "filter"])
def test_a_map_that_follows_a_filter_in_lanes_gets_past_a_bad_row(tail, cure):
    def plan(rows, **options):
        tokenise = tokens_but_for(100)
        return TAILS[tail](rows.map(lambda row: {"tokens": tokenise(row)}, **options))

    rows = NUMBERS.filter(lambda row: row % 7)
    before, state = failure("a filter just before this stage", plan(rows))
    blocked = rows.filter(lambda row: row != 100, version="blocklist")
    cured = plan(rows, on_error="skip") if cure == "on_error" else plan(blocked)
    found = documents(before + rest(cured, state, "functions"))
    assert found == [n for n in range(1, 401) if n % 7 and n != 100]


@pytest.mark.parametrize("tail", TAILS)
def test_a_function_before_a_shuffle_in_lanes_is_mended(tail):
    def plan(tokenise, **options):
        rows = NUMBERS.map(lambda row: {"tokens": tokenise(row)}, **options)
        return rows.shuffle(0, window=200)

    before, state = failure("mend the function instead, so", TAILS[tail](plan(tokens_but_for(100))))
    with pytest.raises(jf.DataError) as raised:
        rest(TAILS[tail](plan(tokens_but_for(100), on_error="skip")), state, "functions")
    assert "the earlier plan computes it. Mend the function" in described(raised.value)
    after = rest(TAILS[tail](plan(tokens_but_for(None))), state)
    assert documents(before + after) == list(range(1, 401))
