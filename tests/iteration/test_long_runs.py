"""Looking into a run: where rows come from, how far each source has got, and shares of it."""

import collections
import contextlib
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.iteration.forecast import forecast
from tests.streams import corpora
from tests.support import listed, resumed, take


@pytest.fixture
def parts(tmp_path):
    web = jf.read_jsonl(corpora.write(tmp_path / "web", [300, 200, 250, 250]), stream=True)
    code = jf.read_jsonl(corpora.write(tmp_path / "code", [400], 1000))
    talk = jf.from_shards(range(4), lambda n: ({"id": 2000 + 100 * n + i} for i in range(100)))
    rows = {"web": web, "code": code, "talk": talk}
    return {name: each.shuffle(0).repeat().map(corpora.tokenise) for name, each in rows.items()}


def mixed(parts, packs="parts", lanes=2, **options):
    def packed(rows, where):
        return rows.pack(64, split=True) if where == packs else rows

    named = {name: packed(rows, "parts") for name, rows in parts.items()}
    mix = jf.mix(named, {"web": 2, "code": 1, "talk": 1}, **options)
    return packed(mix, "mix").batch(8, lanes=lanes)


def part_of(document):
    return ["web", "code", "talk"][document // 1000]


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("packs", ["parts", "mix"])
def test_source_rows_are_the_documents_of_the_step(parts, packs, lanes):
    plan = mixed(parts, packs, lanes).map(dict)
    with iter(plan) as batches:
        batches.skip(3)
        state, (*_, batch) = batches.get_state(), take(batches, 2)
    rows = plan.source_rows(4, state)
    documents = [int(row.read()["id"]) for row in rows]
    assert set(documents) == {t // corpora.PER_DOCUMENT for t in np.ravel(batch["tokens"]) if t}
    assert [row.part for row in rows] == list(map(part_of, documents))
    row, document = next(pair for pair in zip(rows, documents) if pair[0].part == "web")
    assert row == f"record {row.record} of {row.path!r}"
    assert jf.read_jsonl(row.path)[row.record]["id"] == document


def test_source_rows_of_zipped_streams_with_bad_records(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"id": 0}\n{oops\n{"id": 2}\n')
    rows = jf.read_jsonl(path, stream=True, on_error="skip")
    found = jf.zip([rows, jf.arange(2)]).batch(1).source_rows(1)
    assert [(row.path, row.record, row.read()) for row in found] == [
        (str(path), 2, {"id": 2}),
        (None, 1, 1),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "text"])
def test_the_columns_of_places(tmp_path, kind, stream):
    paths = [tmp_path / f"{n}.{kind}" for n in range(2)]
    for path in paths:
        if kind == "parquet":
            parquet.write_table(pa.table({"text": ["a", "b"]}), path, row_group_size=1)
        else:
            path.write_text(
                {"jsonl": '{"text": "a"}\n{"text": "b"}\n', "csv": "text,n\na,1\nb,2\n"}.get(
                    kind, "a\nb\n"
                )
            )
    rows = getattr(jf, f"read_{kind}")(
        paths, columns=["__record__", "text", "__file__"], stream=stream
    )
    expected = [
        {"__file__": str(p), "__record__": n, "text": "ab"[n]} for p in paths for n in (0, 1)
    ]
    assert listed(rows) == expected
    with rows.batch(4, remainder="drop", lanes=4).iterate(jf.Threads(2)) as batches:
        (batch,) = batches
    assert sorted(zip(batch["__file__"], batch["__record__"], batch["text"])) == [
        tuple(e.values()) for e in expected
    ]


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("packs", ["parts", "mix"])
def test_labels_epochs_and_forecasts_agree_with_a_count(parts, packs, lanes):
    plan, tokens = mixed(parts, packs, lanes, label="source"), collections.Counter()
    with iter(plan) as batches:
        for batch in (next(batches) for _ in range(60)):
            is_real = batch["tokens_segment_ids"] > 0
            assert sorted(batch) == ["source", "tokens", "tokens_positions", "tokens_segment_ids"]
            labels = np.broadcast_to(batch["source"].reshape(8, -1), is_real.shape)[is_real]
            names = list(map(part_of, batch["tokens"][is_real] // corpora.PER_DOCUMENT))
            assert np.take(["code", "talk", "web"], labels).tolist() == names
            tokens.update(names)
        found = batches.stats()["sources"]
    foreseen = forecast(node_of(plan), 60)
    for name, documents in {"web": 1000, "code": 400, "talk": 400}.items():
        epochs = tokens[name] / 12 / documents
        assert foreseen[name,].epochs == pytest.approx(epochs, rel=0.1)
        if (packs, name) != ("mix", "code"):  # a Dataset's open window counts in full
            assert found[name]["epochs"] == pytest.approx(epochs, rel=0.1)


def test_the_epochs_of_large_compressed_shards_are_estimated(tmp_path):
    words = np.random.default_rng(0).integers(0, 1 << 60, (6000, 40))
    for shard in range(2):
        lines = (
            json.dumps({"id": n, "text": str(own.tolist())}) + "\n" for n, own in enumerate(words)
        )
        (tmp_path / f"{shard}.jsonl.zst").write_bytes(
            corpora.zstd.compress("".join(lines).encode())
        )
    rows = jf.read_jsonl(tmp_path, ["id"], stream=True).shuffle(0).repeat()
    with iter(jf.mix({"web": rows}, {"web": 1}).batch(100)) as batches:
        batches.skip(150)
        assert batches.stats()["sources"]["web"]["epochs"] == pytest.approx(1.25, abs=0.05)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("lanes", [2, 4])
def test_epochs_follow_the_rows_where_exclusion_leaves_uneven_shares(lanes, shuffled):
    """Of four lanes, one has nothing in each epoch. Of two, one has half of what the other has."""
    rows = jf.from_shards(range(4), lambda n: range(100), exclude=[1])
    rows = (rows.shuffle(0, window=8) if shuffled else rows).repeat()
    with iter(jf.mix({"web": rows}, {"web": 1}).batch(20, lanes=lanes)) as batches:
        for steps in (1, 6, 8, 20, 700):
            batches.skip(steps)
            found = batches.stats()["sources"]["web"]["epochs"]
            assert found == pytest.approx(batches.step / 15, rel=0.02)


@pytest.mark.parametrize(
    ("repeats", "rows"), [(True, [32, 32, 32, 32, 64, 64]), (False, [8, 16, 24, 32, 40, 48])]
)
def test_an_open_window_of_buckets_in_lanes_is_counted(repeats, rows):
    web = jf.from_shards(range(4), lambda n: [{"id": n}] * 12).map(corpora.tokenise)
    mix = jf.mix({"web": web.repeat() if repeats else web}, {"web": 1})
    with iter(mix.bucket([12, 24], 8, window=32, remainder="pad", lanes=4)) as batches:
        found = [batches.stats()["sources"]["web"] for _ in zip(rows, batches)]
    assert [each["rows"] for each in found] == rows
    assert [each["epochs"] for each in found] == pytest.approx(np.arange(1, 7) / 6)


@pytest.mark.parametrize("form", ["lanes", "no lanes", "whole batches", "dataset"])
def test_shares_and_their_states_join_into_the_whole(parts, form):
    plan = {
        "lanes": lambda: mixed(parts, lanes=4),
        "no lanes": lambda: mixed(parts, lanes=None),
        "whole batches": lambda: mixed(parts).map(dict),
        "dataset": lambda: parts["code"].padded_batch(8, 24),
    }[form]()
    with iter(plan) as whole:
        expected, state, later = take(whole, 5), whole.get_state(), take(whole, 2)
    shares = [plan.iterate(share=(index, 2)) for index in range(2)]
    rows = [[batch["tokens"] for batch in take(share, 5)] for share in shares]
    assert [a + b for a, b in zip(*rows)] == [batch["tokens"] for batch in expected]
    assert jf.merge_states(share.get_state() for share in shares) == state
    with plan.iterate(share=(3, 4)) as last:
        last.set_state(state)
        assert take(last, 1)[0]["tokens"] == later[0]["tokens"][6:]
    for share in shares:
        share.close()


def test_each_share_ends_with_its_own_lanes():
    plan = jf.from_shards([2, 6], lambda n: [{"id": n}] * n).batch(4, remainder="pad", lanes=2)
    assert [len(list(plan.iterate(share=(n, 2)))) for n in range(2)] == [1, 3]


def test_mistakes_with_shares_are_named(parts):
    plan = mixed(parts)

    def state(index, steps=1, plan=plan):
        with plan.iterate(share=(index, 2)) as share:
            share.skip(steps)
            return share.get_state()

    wrong = {
        "state 0 is at step 1, but another at step 2": [state(0), state(1, 2)],
        "state 1 is of another plan": [state(0), state(1, plan=mixed(parts, "mix"))],
        "lacks the state of share 1/2": [state(0), state(0)],
        "Pass a list": state(0),
    }
    for words, states in wrong.items():
        with pytest.raises(jf.StateError, match=words):
            jf.merge_states(states)
    with pytest.raises(jf.StateError, match="jf.merge_states"):
        resumed(plan, state(0))
    for share, words in {
        (2, 2): "from 0 to 1",
        (0, 3): "8 rows do not divide",
        1: "index, count",
    }.items():
        with pytest.raises(jf.SpecError, match=words):
            plan.iterate(share=share)


def test_a_share_that_has_ended_merges_with_those_that_go_on():
    rows = jf.from_shards([4, 20], lambda count: ({"id": 100 * count + n} for n in range(count)))
    plan = rows.batch(4, "pad", lanes=2)
    shares = [plan.iterate(share=(index, 2)) for index in range(2)]
    assert [len(take(share, 5)) for share in shares] == [2, 5]
    with iter(plan) as whole:
        whole.skip(5)
        assert jf.merge_states(share.get_state() for share in shares) == whole.get_state()
    with pytest.raises(jf.SpecError, match="a multiple of 3"):
        plan.iterate(share=(0, 3))


def test_epochs_go_on_when_an_open_window_is_packed_to_another_length(tmp_path):
    rows = jf.read_jsonl(corpora.write(tmp_path, [2000] * 4), stream=True).shuffle(0).repeat()

    def plan(length):
        packed = rows.map(corpora.tokenise).pack(length, split=True, window=1000)
        return jf.mix({"web": packed}, {"web": 1}).batch(4, lanes=2)

    def epochs(batches, steps):
        take(batches, steps)
        return batches.stats()["sources"]["web"]["epochs"]

    with iter(plan(32)) as first:
        before, state = epochs(first, 100), first.get_state()
        unchanged = epochs(first, 20)
    with resumed(plan(64), state, allow="row_length") as longer:
        assert before < epochs(longer, 10) == pytest.approx(unchanged, rel=0.02)


@pytest.mark.parametrize("sound_reads", range(3))
@pytest.mark.parametrize(("bad", "failures"), [(7, 1), (7, 9), (30, 1)])
def test_a_passing_error_in_an_earlier_recipes_window_changes_nothing(bad, failures, sound_reads):
    """Row 7 has been delivered, and row 30 has not. A restore reads each a few times."""
    fails = []

    def read(row):
        if row == bad and fails and fails.pop(0):
            raise OSError("No answer")
        return row

    def plan(blocks):
        rows = jf.from_shards([0], lambda _: range(200)).map(read).filter(bool, window=50)
        return (rows.filter(lambda n: n % 5 > 0, version=1) if blocks else rows).batch(4)

    with iter(plan(False)) as first:
        take(first, 3)
        state = first.get_state()
    expected, found = listed(resumed(plan(True), state, allow="functions")), []
    with plan(True).iterate(jf.Threads(0)) as batches:
        batches.set_state(state, "functions")
        fails += [False] * sound_reads + [True] * failures
        with contextlib.suppress(StopIteration):
            for _ in range(2 * len(expected)):
                with contextlib.suppress(OSError):
                    found += listed([next(batches)])
    assert found == expected


def test_added_shards_wait_for_the_epochs_that_a_returning_parts_window_has_begun():
    def plan(name, shards):
        def rows(shard):
            first = 1000 * (name == "b") + 20 * shard
            return ({"id": n} for n in range(first, first + 20))

        documents = jf.from_shards(range(shards), rows).shuffle(0).repeat(3).map(corpora.tokenise)
        part = documents.pack(32, split=True, window=70)
        return jf.mix({name: part}, {name: 1}).batch(2, "pad", lanes=2)

    with iter(plan("a", 5)) as first:
        found, state = take(first, 2), first.get_state()
    with resumed(plan("b", 5), state, allow="sources") as second:
        state = second.get_state()
    found += listed(resumed(plan("a", 7), state, allow={"sources", "shards"}))
    counts = corpora.documents(found)
    assert counts == dict.fromkeys(range(100), 3) | dict.fromkeys(range(100, 140), 1)
