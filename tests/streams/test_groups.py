"""`bucket(lanes=)`, `mix` of `Batches` and `filter(batched=True)`, in the flagship plan."""

import collections
import itertools

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from pyarrow import parquet as pq

import jaxfeed as jf
from jaxfeed.plan.streams import checksums
from tests.streams import corpora
from tests.support import as_host, described, listed, resumed, take, through_json, until_error

WIDTHS = [4, 8, 16, 24]


def measured(row):
    return {"id": row["id"], "size": len(corpora.tokens_of(int(row["id"])))}


def documents(sizes, is_declared=False, first=0):
    edges = np.cumsum([first, *sizes]).tolist()
    rows = jf.from_shards(
        range(len(sizes)), lambda n: ({"id": i} for i in range(edges[n], edges[n + 1])), sizes=sizes
    )
    return rows.map(measured).map(corpora.tokenise, lengths_from="size" if is_declared else None)


def check_hosts(plan, hosts):
    with iter(plan) as whole:
        shares = [as_host(plan, host, hosts) for host in range(hosts)]
        for batch, *parts in zip(whole, *shares, strict=True):
            for name, value in batch.items():
                assert np.array_equal(np.concatenate([part[name] for part in parts]), value)
            assert jf.merge_states(share.get_state() for share in shares) == whole.get_state()


@pytest.mark.slow
@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(st.integers(1, 40), min_size=1, max_size=5),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([{"batch_size": 4}, {"max_tokens": 100}]),
    st.sampled_from([8, 30, None]),
    st.sampled_from(["pad", "drop"]),
    st.booleans(),
    st.integers(0, 9),
)
def test_every_row_comes_once_in_a_listed_shape(sizes, lanes, size, window, remainder, known, step):
    plan = documents(sizes, known).bucket(
        WIDTHS, **size, window=window, remainder=remainder, lanes=lanes
    )
    with iter(plan) as batches:
        before, state = take(batches, step), through_json(batches.get_state())
        after, stats = listed(batches) if len(before) == step else [], batches.stats()
    found = corpora.documents(before + after)
    assert set(found.values()) <= {1}
    if not stats.get("cut_short"):
        assert len(found) + stats["dropped_rows"] == sum(sizes)
    assert remainder == "drop" or len(found) == sum(sizes)
    for rows, width in (np.shape(batch["tokens"]) for batch in before + after):
        assert width in WIDTHS and rows == size.get("batch_size", 100 // width // lanes * lanes)
    assert listed(resumed(plan, state)) == after
    check_hosts(plan, lanes)


def test_lanes_add_little_padding():
    def real(**lanes):
        rows = documents([900] * 8, True).shuffle(0).repeat()
        batches = rows.bucket([4, 8, 12, 16, 20, 24], 32, **lanes).take(256)
        return np.concatenate([batch["tokens"].ravel() > 0 for batch in batches]).mean()

    assert real() - 0.05 < real(lanes=8) <= real()


def test_a_host_computes_only_its_own_rows_if_their_lengths_are_known():
    seen = set()
    rows = documents([50] * 4).map(lambda row: {"size": len(row["tokens"]), **row})
    rows = rows.map(lambda row: seen.add(row["tokens"][0]) or row["tokens"], lengths_from="size")
    plan = rows.repeat().bucket(WIDTHS, 4, window=40, lanes=4).take(20)
    seen.clear()
    own = {row[0] for batch in as_host(plan, 2, 4) for row in batch}
    assert len(seen - own) <= 8  # which are a check of lengths_from


@pytest.mark.parametrize("step", [1, 5, 6])
@pytest.mark.parametrize("executor", [jf.Threads(2), jf.Processes(1)])
def test_a_bad_row_is_named_and_the_advice_works_inside_a_window(tmp_path, step, executor):
    paths = corpora.write(tmp_path, [100] * 2)

    def picky(row):
        if row["id"] == 150:
            raise jf.DataError("Bad")
        return corpora.tokenise(row)

    def plan(on_error="raise", blocked=None):
        rows = jf.read_jsonl(paths, stream=True)
        rows = rows.filter(lambda row: row["id"] != blocked) if blocked else rows
        rows = rows.map(picky, on_error=on_error)
        return rows.bucket(WIDTHS, 4, window=20, remainder="pad", lanes=2)

    assert "record 50 of" in described(until_error(iter(plan()))[1])
    with iter(plan()) as first:
        before, state = take(first, step), first.get_state()
    with plan("skip").iterate(executor) as second:
        second.set_state(state, allow={"functions"})
        before, state = before + take(second, 1), through_json(second.get_state())
    after = listed(resumed(plan("skip", 90), state, allow={"functions"}))
    assert corpora.documents(before + after) == dict.fromkeys(set(range(200)) - {90, 150}, 1)


def test_other_lengths_in_an_open_window_are_refused():
    def plan(cut):
        rows = documents([40] * 2).map(lambda row: row["tokens"][:cut])
        return rows.repeat().bucket(WIDTHS, 4, window=40, lanes=2)

    with iter(plan(24)) as batches:
        next(batches)
        with pytest.raises(jf.StateError, match="other rows or lengths"):
            next(resumed(plan(5), batches.get_state()))


def test_source_rows_of_buckets():
    plan = documents([40] * 4, True).repeat().bucket(WIDTHS, 4, window=16, lanes=2)
    found = {int(row.read()["id"]) for row in plan.source_rows(6)}
    assert found == set(corpora.documents(plan.skip(6).take(1)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 6, "lanes": 4, "remainder": "pad"}, "does not divide"),
        ({"batch_size": 4, "lanes": 2}, 'remainder="pad"'),
        ({"batch_size": 4, "lanes": 2, "remainder": "pad", "widths": [4]}, "last width allows 4"),
    ],
)
def test_mistakes_with_buckets_are_named(options, words):
    with pytest.raises(jf.SpecError, match=words):
        list(documents([9, 9]).bucket(**{"widths": WIDTHS} | options))


def groups(size=4):
    rows = {n: documents([30] * 4, True, 1000 * n).shuffle(0, window=8).repeat() for n in range(3)}
    dataset = jf.zip({"id": jf.arange(3999)[3000:]}).map(corpora.tokenise).repeat()
    return {
        "a": rows[0].padded_batch(size, 24, lanes=2),
        "b": rows[1].padded_batch(8, 30, lanes=4),
        "c": rows[2].bucket(WIDTHS, max_tokens=100, window=32, lanes=4),
        "d": dataset.padded_batch(12, 25),
    }


def mixed(size=4, **weights):
    return jf.mix({name: own for name, own in groups(size).items() if name in weights}, weights)


def by_part(batches):
    found = collections.defaultdict(list)
    for batch in batches:
        found["abcd"[np.max(batch["tokens"]) // 1000 // corpora.PER_DOCUMENT]].append(batch)
    return found


def test_each_batch_comes_whole_from_one_part_in_its_order():
    plan = mixed(a=4, b=2, c=1, d=1).take(64)
    with jf.Infeed(plan, jf.HOST) as feed:
        batches = listed(feed)
        assert {spec["tokens"].shape for spec in feed.specs} >= {
            np.shape(batch["tokens"]) for batch in batches
        }
        assert len(feed.specs) == 6  # (4, 24) is that of two parts
        rows = {name: each["rows"] for name, each in feed.stats()["sources"].items()}
    assert rows == {"a": 32, "b": 16, "c": 8, "d": 8}
    assert by_part(batches) == {
        name: listed(own.take(rows[name])) for name, own in groups().items()
    }
    assert listed(plan.iterate(jf.Processes(1))) == batches
    for hosts in (2, 4):
        shares = [plan.iterate(share=(host, hosts)) for host in range(hosts)]
        parts = [take(share, 9) for share in shares]
        joined = [[row for own in step for row in own["tokens"]] for step in zip(*parts)]
        assert joined == [batch["tokens"] for batch in batches[:9]]
        state = jf.merge_states(share.get_state() for share in shares)
        assert listed(resumed(plan, state)) == batches[9:]


def test_a_mix_of_batches_changes_its_recipe():
    recipes = [
        {"a": 1},
        {"a": 1, "b": 2, "d": 1},
        {"c": 1, "d": 3},
        {"a": 2, "b": 1, "c": 1, "d": 1},
    ]
    batches, state = [], iter(mixed(a=1)).get_state()
    for weights in recipes:
        with resumed(mixed(**weights), state, allow={"sources"}) as iterator:
            batches, state = batches + take(iterator, 13), through_json(iterator.get_state())
    for name, own in by_part(batches).items():
        assert own == listed(groups()[name].take(len(own)))
    larger = by_part(take(resumed(mixed(6, **recipes[-1]), state, allow={"batch_size"}), 9))
    assert {len(batch["tokens"]) for batch in larger["a"]} == {6}


def test_parts_whose_lanes_end_are_computed_whole():
    parts = [
        documents([9, 30], first=n).padded_batch(4, 24, remainder="pad", lanes=2) for n in (0, 99)
    ]
    plan = jf.mix(parts, [1, 2], on_exhausted="continue")
    shares = [listed(plan.iterate(share=(host, 2))) for host in range(2)]
    assert len(corpora.documents(itertools.chain(*shares))) == 78


def test_mistakes_with_a_mix_of_batches_are_named():
    rows = jf.zip({"x": jf.arange(8)})
    with pytest.raises(jf.SpecError, match="part 'b' has rows .*'y'"):
        jf.mix({"a": rows.batch(2), "b": jf.zip({"y": jf.arange(8)}).batch(2)}, {"a": 1, "b": 1})
    with pytest.raises(TypeError, match="all of the parts, or none"):
        jf.mix([rows.batch(2), rows], [1, 1])
    with pytest.raises(jf.SpecError, match="in a map before batch"):
        jf.mix([rows.batch(2)], [1], label="source")


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_batched_filter_is_a_filter(tmp_path, lanes):
    rows = jf.read_jsonl(corpora.write(tmp_path, [300] * 3), stream=True).shuffle(0)

    def plan(batched):
        return rows.filter(lambda row: row["id"] % 3 > 0, batched).batch(8, "pad", lanes=lanes)

    with plan(True).iterate(jf.Processes(1)) as batches:
        assert listed(batches) == listed(plan(False))
        assert batches.stats()["filtered_rows"] == 300


def clicks(folder):
    for shard in range(5):
        ids = np.arange(9000 + 500 * shard) + 100_000 * shard
        table = pa.table({"id": ids, "twice": 2 * ids})
        pq.write_table(table, folder / f"{shard}.parquet", row_group_size=4000)
    return jf.read_parquet(folder, stream=True)


@pytest.mark.parametrize("kept", [0, 1, 9, 10])
@pytest.mark.parametrize("window", [None, 3000])
def test_a_batched_filter_reads_interleaved_shards_where_they_lie(tmp_path, kept, window):
    rows = clicks(tmp_path)

    def plan(batched, window):
        own = rows.filter(lambda row: row["id"] % 10 < kept, batched, window=window)
        return own.shuffle(0, window=512).batch(1000, "pad", lanes=2)

    expected = listed(plan(False, window or 1 << 16))
    with iter(plan(True, window)) as batches:
        first, state = take(batches, min(kept, 3)), batches.get_state()
        assert first + listed(batches) == expected and len(expected) >= 5 * kept
    assert first + listed(resumed(plan(True, window), state)) == expected


def test_a_batched_filter_names_the_first_bad_row_of_interleaved_shards(tmp_path):
    def picky(columns):
        if (columns["id"] % 100_000 == 2500).any():
            raise jf.DataError("Bad")
        return columns["id"] >= 0

    def outcome(batched):
        rows = clicks(tmp_path).filter(picky, batched).shuffle(0, window=64)
        found, error = until_error(iter(rows.batch(100, "pad", lanes=1)))
        return listed(found), described(error)

    assert outcome(True) == outcome(False)


def test_a_batched_filter_cannot_change_its_rows():
    with pytest.raises(ValueError, match="read-only"):
        list(jf.arange(9).filter(lambda numbers: np.negative(numbers, numbers) < 0, batched=True))


@hypothesis.given(st.lists(st.tuples(st.sampled_from([0, 7, 3000]), st.integers(0, 5000))))
def test_checksums_of_growing_runs_are_those_of_the_runs(runs):
    ids = np.arange(8000) ** 2
    known = checksums.Checksums(ids)
    for start, count in runs:
        assert known.of(start, count) == checksums.checksum(ids[start : start + count])


def test_mistakes_with_a_batched_filter_are_named():
    def picky(numbers):
        return np.array([1 // int(n != 50) for n in numbers]) > 0

    found, error = until_error(iter(jf.arange(99).filter(picky, True)))
    assert len(found) == 50 and "row 50 of arange" in described(error)
    for function, words in {
        np.abs: "a boolean for each",
        lambda x: x > x.mean(): "row-wise",
    }.items():
        with pytest.raises(jf.SpecError, match=words):
            list(jf.arange(99).map(lambda n: n // 20, batched=True).filter(function, batched=True))
