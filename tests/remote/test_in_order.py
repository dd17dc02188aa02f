"""Streams of shards, and lanes, through workers."""

import pytest

import jaxfeed as jf
from tests.streams import corpora
from tests.support import as_host, counts, described, listed, plain, resumed, take, until_error


def packed(rows):
    kept = rows.shuffle(0, window=64).repeat().filter(lambda row: row["id"] % 5)
    return kept.map(corpora.tokenise).pack(32, split=True, window=40)


PLANS = {
    "rows": lambda rows: rows,
    "batches": lambda rows: packed(rows).batch(8).take(300),
    "mapped after a mix": lambda rows: jf.mix(
        [rows, rows.shuffle(1)], [1, 2], on_exhausted="stop"
    ).map(corpora.tokenise),
    "lanes": lambda rows: packed(rows).batch(8, lanes=4).take(300),
    "lanes that end": lambda rows: rows.batch(8, "pad", lanes=4).stack(2, "pad"),
    "lanes, mapped": lambda rows: rows.batch(8, "drop", lanes=2).map(lambda batch: batch["id"]),
    "lanes of a Dataset": lambda _: jf.arange(999).filter(bool).batch(8, "drop", lanes=4),
}


@pytest.fixture
def rows(tmp_path):
    return jf.read_jsonl(corpora.write(tmp_path, [300, 0, 500, 200, 100]), stream=True)


@pytest.mark.parametrize("name", PLANS)
def test_the_items_counts_and_state_are_the_local_plans(name, rows):
    plan = PLANS[name](rows)
    with jf.Worker(plan) as one, jf.Worker(plan, executor=jf.Threads(1)) as two:
        remote = jf.connect([one.address, two.address])
        assert remote.spec == plan.spec and remote.cardinality == plan.cardinality
        with iter(plan) as near, iter(remote) as far:
            assert (
                take(far, 21) == take(near, 21) and (state := far.get_state()) == near.get_state()
            )
            assert listed(far) == (rest := listed(near)) == listed(resumed(remote, state))
            assert counts(far) == counts(near) and rest


@pytest.mark.slow
def test_hosts_fetch_only_their_lanes_from_worker_processes(rows):
    plan = PLANS["lanes"](rows)
    with jf.Worker(plan, executor=jf.Processes(2)) as worker:
        found = listed(as_host(jf.connect([worker.address]), 1, 2))
    assert found == [{name: leaf[4:] for name, leaf in plain(batch).items()} for batch in plan]


@pytest.mark.slow
def test_another_worker_goes_on_where_a_lost_one_was(rows):
    plan = packed(rows).batch(8, lanes=4).take(1500)
    with jf.Worker(plan) as stays, jf.Worker(plan) as goes:
        with iter(jf.connect([stays.address, goes.address])) as batches:
            found = take(batches, 10)
            goes.stop()
            assert found + listed(batches) == listed(plan)


def test_stages_after_connect_resume_but_have_state_of_their_own(rows):
    def later(stream):
        return jf.mix([stream, jf.zip({"id": jf.arange(9)}).repeat()], [5, 2]).batch(7)

    with jf.Worker(rows) as worker, iter(plan := later(jf.connect([worker.address]))) as batches:
        found, state = take(batches, 90), batches.get_state()
        assert found + listed(resumed(plan, state)) == listed(later(rows))
        with pytest.raises(jf.StateError, match="another plan"):
            resumed(later(rows), state)
        with pytest.raises(jf.SpecError, match="into the workers' plan"):
            jf.connect([worker.address]).repeat().batch(4, lanes=2)


def test_an_error_comes_after_the_good_rows(rows):
    with jf.Worker(rows.map(lambda row: 1 // (int(row["id"]) - 412))) as worker:
        found, error = until_error(iter(jf.connect([worker.address])))
    assert len(found) == 412 and isinstance(error, ZeroDivisionError)
    assert "record 112 of" in described(error)


@pytest.mark.parametrize("has_shards", [True, False])
def test_an_error_in_batching_lanes_names_no_false_row_and_says_how_to_find_it(rows, has_shards):
    def noted(batches):
        return described(until_error(iter(batches))[1])

    ids = rows.map(lambda row: row["id"]) if has_shards else jf.arange(999)
    tokens = ids.map(lambda number: {"t": [1] * (9 if number == 412 else 2)})
    plan = tokens.padded_batch(4, pad_to=4, remainder="pad", lanes=2)
    with jf.Worker(plan) as worker:
        told = noted(jf.connect(worker.address))
    assert "on a row of connect" in told
    if has_shards:
        assert "without connect" in told and "record 112 of" in noted(plan)
    else:
        assert "without lanes" in told and "without lanes" in noted(plan)
        assert "row 412 of arange" in noted(tokens.padded_batch(4, pad_to=4, remainder="pad"))


def test_state_from_workers_with_a_batch_schedule_restores_locally():
    plan = (
        jf.from_shards(range(4), lambda n: range(99 * n, 99 * n + 50))
        .repeat()
        .batch({0: 12, 2: 8}, lanes=2)
    )
    with jf.Worker(plan) as worker, iter(jf.connect(worker.address)) as far:
        take(far, 3)
        assert take(resumed(plan, far.get_state()), 5) == take(far, 5)
