"""Plans that are refused as they are built, or at their first rows."""

import threading

import numpy as np
import pytest

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.support import listed

FOUR = jf.arange(4)
NAMED = jf.from_arrays({"x": np.arange(4)})
UNEVEN = jf.from_arrays({"x": [[1], [2, 3]]})
SHARDS = jf.from_shards([0, 2], lambda n: ({"x": i} for i in (n, n + 1)))
STREAM, INT = FOUR.filter(lambda _: True), jf.Spec((), "i8")
LATE = jf.from_arrays({"x": [[1]] * 999 + [[2, 3]]})
WIDENING = jf.from_source([{"x": [[1]]}, {"x": [[2, 3]]}])
TWO_LENGTHS = jf.from_arrays({"a": [[1, 2]], "b": [[3]]})
ROWS, ONE = [{"x": n} for n in range(4)], jf.from_arrays([1])


def xs(batches):
    """Returns the real values of "x", in order of size."""
    found = (np.ravel(b["x"])[np.ravel(b.get("valid", b["x"] >= 0))] for b in batches)
    return sorted(np.concatenate(list(found)).tolist())


def only(name, rows):
    return (row[name] for row in rows)


def with_y(row):
    return row | {"y": [7]}


def grown(row, rng):
    return {"x": np.append(row["x"], [0] * rng.integers(1, 99))}


def named(rows):
    return rows.map(lambda x: {"x": x})


# Each is the advice, what is refused, what it says to write, and the rows of that.
CASES = [
    (
        'remainder="pad" to read every row',
        lambda: SHARDS.batch(2, lanes=2),
        lambda: xs(SHARDS.batch(2, "pad", lanes=2)),
        [0, 1, 2, 3],
    ),
    (
        "or repeat() the rows",
        lambda: SHARDS.batch(2, lanes=2),
        lambda: xs(SHARDS.repeat().batch(2, lanes=2).take(2)),
        [0, 1, 2, 3],
    ),
    (
        "Choose one that does",
        lambda: SHARDS.batch(4, "pad", lanes=3),
        lambda: xs(SHARDS.batch(4, "pad", lanes=2)),
        [0, 1, 2, 3],
    ),
    (
        "Use jf.from_shards",
        lambda: jf.from_generator(lambda: ROWS).batch(2, "pad", lanes=2),
        lambda: xs(jf.from_shards([0], lambda _: ROWS).batch(2, "pad", lanes=2)),
        [0, 1, 2, 3],
    ),
    (
        "Give it a size in pad_to",
        lambda: UNEVEN.padded_batch(2, remainder="drop", lanes=2),
        lambda: UNEVEN.padded_batch(2, 2, remainder="drop", lanes=2),
        [{"x": [[1, 0], [2, 3]]}],
    ),
    (
        "Call it on the batches",
        lambda: SHARDS.take(2).batch(2, "pad", lanes=2),
        lambda: xs(SHARDS.batch(2, "pad", lanes=2).take(1)),
        [0, 2],
    ),
    (
        "Shuffle first and then repeat",
        lambda: FOUR.repeat().shuffle(0),
        lambda: sorted(FOUR.shuffle(0).repeat().take(8)),
        [0, 0, 1, 1, 2, 2, 3, 3],
    ),
    (
        "Shuffle earlier",
        lambda: SHARDS.take(4).shuffle(0, shards=2),
        lambda: sorted(only("x", SHARDS.shuffle(0, shards=2).take(4))),
        [0, 1, 2, 3],
    ),
    (
        "Omit it to shuffle all",
        lambda: FOUR.shuffle(0, window=2),
        lambda: sorted(FOUR.shuffle(0)),
        [0, 1, 2, 3],
    ),
    (
        "Sample first",
        lambda: FOUR.repeat().sample([0, 1, 0, 0], 0),
        lambda: FOUR.sample([0, 1, 0, 0], 0).repeat().take(5),
        [1] * 5,
    ),
    (
        "Pass weights.filled(0)",
        lambda: FOUR.sample(np.ma.masked_less([0, 1, 0, 0], 1), 0),
        lambda: FOUR.sample(np.ma.masked_less([0, 1, 0, 0], 1).filled(0), 0),
        [1] * 4,
    ),
    (
        "pass weights[labels]",
        lambda: FOUR.sample([0, 1], 0),
        lambda: FOUR.sample(np.array([0, 1])[[0, 0, 1, 0]], 0),
        [2] * 4,
    ),
    (
        "np.flatnonzero(mask)",
        lambda: FOUR.select([False, True]),
        lambda: FOUR.select(np.flatnonzero([False, True])),
        [1],
    ),
    ("astype(int)", lambda: FOUR.select([2.0]), lambda: FOUR.select([2]), [2]),
    (
        "use select(mask)",
        lambda: FOUR[np.arange(4) > 1],
        lambda: FOUR.select(np.arange(4) > 1),
        [2, 3],
    ),
    (
        "Call it before the stage that makes a Stream",
        lambda: STREAM.sliding(4),
        lambda: FOUR.sliding(4).filter(lambda _: True),
        [[0, 1, 2, 3]],
    ),
    ("Use take(n)", lambda: [len(FOUR.repeat())], lambda: [len(FOUR.repeat().take(9))], [9]),
    ("Use take and skip", lambda: STREAM.batch(2)[1], lambda: STREAM.batch(2).skip(1), [[2, 3]]),
    (
        'on_exhausted="continue" to get every row',
        lambda: jf.mix([FOUR, ONE], [1, 1]),
        lambda: sorted(jf.mix([FOUR, ONE], [1, 1], on_exhausted="continue")),
        [0, 1, 1, 2, 3],
    ),
    (
        "or repeat() each part",
        lambda: jf.mix([FOUR, ONE], [1, 1]),
        lambda: sorted(jf.mix([FOUR.repeat(), ONE.repeat()], [1, 1]).take(8)),
        [0, 1, 1, 1, 1, 1, 2, 3],
    ),
    (
        "write 0 to leave the part out",
        lambda: jf.mix([FOUR, ONE], [1, 1e-9], 0, "stop"),
        lambda: jf.mix([FOUR, ONE], [1, 0], 0, "stop"),
        [0, 1, 2, 3],
    ),
    (
        "Pass the parts as a dict",
        lambda: jf.mix([FOUR], {"a": 1}),
        lambda: jf.mix({"a": FOUR}, {"a": 1}),
        [0, 1, 2, 3],
    ),
    (
        "Add that field in a map before batch",
        lambda: jf.mix([NAMED.batch(4)], [1], label="n"),
        lambda: only("n", jf.mix([NAMED.map(lambda row: row | {"n": 0}).batch(4)], [1])),
        [[0] * 4],
    ),
    (
        "Join before batching",
        lambda: jf.concatenate([FOUR.batch(5), ONE.batch(5)]),
        lambda: jf.concatenate([FOUR, ONE]).batch(5),
        [[0, 1, 2, 3, 1]],
    ),
    (
        "Use map to give all parts the same fields",
        lambda: jf.concatenate([NAMED, ONE]),
        lambda: jf.concatenate([NAMED, named(ONE)]),
        [*ROWS, {"x": 1}],
    ),
    (
        "Use map to cast one",
        lambda: jf.concatenate([ONE, ONE.map(np.int32)]),
        lambda: jf.concatenate([ONE, ONE.map(np.int32).map(np.int64)]),
        [1, 1],
    ),
    (
        "Cut the longer with take(1)",
        lambda: jf.zip([FOUR, ONE]),
        lambda: jf.zip([FOUR.take(1), ONE]),
        [(0, 1)],
    ),
    (
        "or repeat() the shorter",
        lambda: jf.zip([FOUR, ONE]),
        lambda: jf.zip([FOUR, ONE.repeat()]),
        [(n, 1) for n in range(4)],
    ),
    (
        '.map(lambda x: {"x": x}, batched=True)',
        lambda: ONE.batch(2, "pad"),
        lambda: ONE.map(lambda x: {"x": x}, batched=True).batch(2, "pad"),
        [{"x": [1, 0], "valid": [True, False]}],
    ),
    (
        'Name them: .map(lambda x: {"x": x})',
        lambda: jf.from_arrays([[1]]).pack(2),
        lambda: only("x", named(jf.from_arrays([[1]])).pack(2)),
        [[1, 0]],
    ),
    (
        "Rename that field",
        lambda: jf.zip({"index": ONE}).with_index(),
        lambda: jf.zip({"x": ONE}).with_index(),
        [{"x": 1, "index": 0, "epoch": 0}],
    ),
    (
        "Rename that one",
        lambda: UNEVEN.map(lambda row: row | {"x_positions": row["x"]}).pack(3),
        lambda: only("at", UNEVEN.map(lambda row: row | {"at": row["x"]}).pack(3)),
        [[1, 2, 3]],
    ),
    (
        "or use split=False",
        lambda: TWO_LENGTHS.pack(2, split=True),
        lambda: only("b", TWO_LENGTHS.pack(2)),
        [[3, 0]],
    ),
    (
        "Add one, or drop the field",
        lambda: TWO_LENGTHS.pack({"a": 2}),
        lambda: only("b", TWO_LENGTHS.pack({"a": 2, "b": 1})),
        [[3]],
    ),
    (
        "Drop the field in a map",
        lambda: UNEVEN.map(lambda row: row | {"n": 1}).pack(3, split=True),
        lambda: only("x", UNEVEN.pack(3, split=True)),
        [[1, 2, 3]],
    ),
    (
        "pad the rest first",
        lambda: named(jf.from_arrays([np.ones((1, 1), int), np.ones((1, 2), int)])).pack(2),
        lambda: only("x", named(jf.from_arrays([np.eye(1, 2), np.ones((1, 2))])).pack(2)),
        [[[1, 0], [1, 1]]],
    ),
    (
        "Raise it to 4",
        lambda: UNEVEN.bucket([2], max_tokens=3, multiple_of=2),
        lambda: xs(UNEVEN.bucket([2], max_tokens=4, multiple_of=2)),
        [0, 1, 2, 3],
    ),
    (
        "Use padded_batch with a pad_to",
        lambda: UNEVEN.bucket([1, 2], 1).stack(2),
        lambda: UNEVEN.padded_batch(1, 2).stack(2),
        [{"x": [[[1, 0]], [[2, 3]]]}],
    ),
    (
        'use remainder="drop" or "pad", and a fixed pad_to',
        lambda: NAMED.batch(3).stack(2),
        lambda: xs(NAMED.batch(3, "pad").stack(2)),
        [0, 1, 2, 3],
    ),
    (
        "Give its padded shape in pad_to",
        lambda: jf.from_source([[1]], jf.Spec(None, int)).padded_batch(1),
        lambda: jf.from_source([[1]], jf.Spec(None, int)).padded_batch(1, [2]),
        [[[1, 0]]],
    ),
    (
        "call map after batch",
        lambda: FOUR.map(np.cumsum, batched=True),
        lambda: FOUR.batch(4).map(np.cumsum),
        [[0, 1, 3, 6]],
    ),
    (
        "use any() or all()",
        lambda: jf.from_arrays(np.eye(2)).filter(lambda x: x > 0),
        lambda: jf.from_arrays(np.eye(2)).filter(lambda x: (x > 0).any()),
        [[1, 0], [0, 1]],
    ),
    (
        "Compare each row with fixed values",
        lambda: jf.arange(99).map(lambda n: n // 20, True).filter(lambda x: x > x.mean(), True),
        lambda: jf.arange(99).map(lambda n: n // 20, True).filter(lambda x: x > 3, True),
        [4] * 19,
    ),
    (
        "for one row each time, use map",
        lambda: FOUR.flat_map(lambda x: {"x": x}),
        lambda: named(FOUR),
        ROWS,
    ),
    (
        "gave nothing for the first rows. Pass spec=",
        lambda: FOUR.flat_map(lambda _: []).spec,
        lambda: [FOUR.flat_map(lambda _: [], spec=INT).spec == INT],
        [True],
    ),
    (
        "If later ones can, pass spec=",
        lambda: jf.arange(3000).map(lambda n: 1 // int(n > 2997))[2998:].batch(2).spec,
        lambda: jf.arange(3000).map(lambda n: 1 // int(n > 2997), spec=INT)[2998:].batch(2),
        [[1, 1]],
    ),
    (
        "Check the filter",
        lambda: FOUR.repeat().filter(lambda n: n > 3),
        lambda: FOUR.repeat().filter(lambda n: n > 2).take(2),
        [3, 3],
    ),
    (
        'a batch with remainder="drop" that is too large',
        lambda: FOUR.batch(5, "drop").repeat(),
        lambda: FOUR.batch(3, "drop").repeat().take(2),
        [[0, 1, 2]] * 2,
    ),
    (
        "lengths_from={result: field}",
        lambda: LATE.map(with_y, lengths_from="x")[-1:],
        lambda: LATE.map(with_y, lengths_from={"x": "x"})[-1:],
        [{"x": [2, 3], "y": [7]}],
    ),
    (
        "for runs along its own first axis, pass within=",
        lambda: UNEVEN.sliding(2),
        lambda: UNEVEN.sliding(2, within="x"),
        [{"x": [2, 3]}],
    ),
    (
        "Pad it in a map first",
        lambda: UNEVEN.sliding({"x": [0, 1]}),
        lambda: UNEVEN.map(lambda row: {"x": np.append(row["x"], 0)[:2]}).sliding({"x": [0, 1]}),
        [{"x": [[1, 0], [2, 3]]}],
    ),
    (
        "Slide first, and then repeat",
        lambda: UNEVEN.repeat().sliding(2, within="x"),
        lambda: UNEVEN.sliding(2, within="x").repeat().take(2),
        [{"x": [2, 3]}] * 2,
    ),
    (
        "omit within= for runs of rows",
        lambda: NAMED.sliding(4, within="x"),
        lambda: NAMED.sliding(4),
        [{"x": [0, 1, 2, 3]}],
    ),
    (
        "sort the rows by episode",
        lambda: jf.from_arrays({"e": [1, 2, 1]}).sliding(2, by="e"),
        lambda: jf.from_arrays({"e": [1, 2, 1]}).select([0, 2, 1]).sliding(2, by="e"),
        [{"e": [1, 1]}],
    ),
    (
        "Move whatever changes the lengths to after sliding",
        lambda: UNEVEN.random_map(grown, 0).sliding(2, within="x").repeat(2),
        lambda: (
            row["x"][:2] for row in UNEVEN.sliding(2, within="x").random_map(grown, 0).repeat(2)
        ),
        [[2, 3]] * 2,
    ),
    (
        "Give all the fields under within= the same length",
        lambda: TWO_LENGTHS.map(lambda row: {"x": row}).sliding(1, within="x"),
        lambda: TWO_LENGTHS.map(lambda row: {"x": row | {"a": row["a"][:1]}}).sliding(
            1, within="x"
        ),
        [{"x": {"a": [1], "b": [3]}}],
    ),
    (
        "a shape of its own in pad_to",
        lambda: WIDENING.padded_batch(2, 1),
        lambda: WIDENING.padded_batch(2, {"x": (1, 2)}),
        [{"x": [[[1, 0]], [[2, 3]]]}],
    ),
    (
        "Give every row the same fields",
        lambda: jf.from_source([{"x": 0}, {"x": 1, "y": 1}]).batch(2),
        lambda: jf.from_source([{"x": 0}, {"x": 1, "y": 1}]).map(lambda r: {"x": r["x"]}).batch(2),
        [{"x": [0, 1]}],
    ),
    (
        "write lambda: rows",
        lambda: jf.from_generator(ROWS),
        lambda: jf.from_generator(lambda: ROWS),
        ROWS,
    ),
    (
        "use from_generator",
        lambda: jf.from_source(iter(ROWS)),
        lambda: jf.from_generator(lambda: iter(ROWS)),
        ROWS,
    ),
    (
        "For a dict of columns, use from_arrays",
        lambda: jf.from_table({"x": [1]}),
        lambda: jf.from_arrays({"x": [1]}),
        [{"x": 1}],
    ),
    (
        "pass a tuple or a dict",
        lambda: jf.from_arrays([np.eye(1), np.ones(1)]),
        lambda: jf.from_arrays((np.eye(1), np.ones(1))),
        [([1], 1)],
    ),
    (
        "Pass its filled(value)",
        lambda: jf.from_arrays(np.ma.masked_less([1, -1], 0)),
        lambda: jf.from_arrays(np.ma.masked_less([1, -1], 0).filled(7)),
        [1, 7],
    ),
    (
        "Store it as a string",
        lambda: jf.from_arrays([2**70]),
        lambda: jf.from_arrays([str(2**70)]),
        [str(2**70)],
    ),
    (
        "np.cumsum([0, *lengths])",
        lambda: jf.Ragged([1, 2, 3], [0, 2, 1]),
        lambda: jf.from_arrays(jf.Ragged([1, 2, 3], np.cumsum([0, 2, 1]))),
        [[1, 2], [3]],
    ),
    (
        "Give a wider dtype in spec=",
        lambda: jf.from_source([1, 300], jf.Spec((), "u1")),
        lambda: jf.from_source([1, 300], jf.Spec((), "u2")),
        [1, 300],
    ),
    (
        "give a spec= that admits it",
        lambda: jf.from_source([1, [2]]),
        lambda: jf.from_source([1, [2]], jf.Spec(None, "i8")),
        [1, [2]],
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_rows(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)


@pytest.mark.parametrize("stage", [lambda rows: rows.take(2), lambda rows: jf.zip({"x": rows})])
def test_a_stream_that_is_saved_can_be_cut_or_zipped_before_lanes(stage, tmp_path):
    def plan(rows):
        return xs(stage(rows).map(lambda row: {"x": _leaf(row)}).batch(2, "pad", lanes=2))

    refused("save it and jf.load it", lambda: plan(SHARDS))
    SHARDS.save(tmp_path)
    assert plan(jf.load(tmp_path)) == sorted(map(_leaf, stage(SHARDS)))


def _leaf(row):
    return _leaf(row["x"]) if isinstance(row, dict) else row


def test_a_cached_stream_has_random_access(tmp_path):
    refused("cache(path) the rows first", lambda: STREAM.select([3]))
    assert listed(STREAM.cache(tmp_path).select([3])) == [3]


def test_what_cannot_be_sent_to_a_process_runs_on_threads():
    lock = threading.Lock()
    plan = FOUR.map(lambda n: n + lock.locked()).batch(4)
    follow("or use Threads", plan.iterate, jf.Processes(1), jf.Threads(1), [[0, 1, 2, 3]])
