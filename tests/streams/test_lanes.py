"""Lanes, with hosts simulated by shares. `infeed/test_hosts.py` has real ones."""

import contextlib
import functools
import itertools
import json
import threading

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.iteration import states
from tests.streams import corpora
from tests.streams.corpora import ids
from tests.support import as_host, listed, plain, resumed, take


def shards(sizes):
    def rows(shard):
        return ({"id": i} for i in range(sum(sizes[:shard]), sum(sizes[: shard + 1])))

    return jf.from_shards(range(len(sizes)), rows, {"id": jf.Spec((), "i8")})


def numbered(count):
    return jf.zip({"id": jf.arange(count)})


@pytest.mark.parametrize(
    "sizes",
    [
        [2000, 3, 0, 40, 1, 1, 700, 9, 5],
        [90, 0, 17],
        [1001],
        pytest.param([2], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("lanes", [2, 8])
def test_uneven_empty_and_few_shards_give_every_row_once(tmp_path, sizes, lanes):
    rows = jf.read_jsonl(corpora.write(tmp_path, sizes), stream=True).shuffle(0)
    assert sorted(ids(rows.batch(16, "pad", lanes=lanes))) == list(range(sum(sizes)))
    endless = ids(take(rows.repeat().batch(16, lanes=lanes), sum(sizes) // 2 + 9))
    assert set(endless) == set(range(sum(sizes)))


def test_no_small_shard_is_repeated_more_than_the_others():
    found = np.bincount(ids(take(shards([300, 4, 20, 76]).repeat().batch(40, lanes=4), 400)))
    assert found.max() - found.min() <= 4


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any),
    st.sampled_from([1, 2, 4, 6]),
    st.sampled_from([1, 2, 3, 4]),
    st.integers(0, 12),
    st.booleans(),
)
def test_hosts_lanes_join_into_the_same_batches_and_state(sizes, lanes, hosts, step, indexed):
    rows = numbered(sum(sizes)).shuffle(1) if indexed else shards(sizes).shuffle(1, window=8)
    mixed = jf.mix([rows.repeat(), numbered(7).repeat()], [3, 1]).map(corpora.tokenise)
    plan = mixed.pack(16, split=True, window=5).batch(12, lanes=lanes)
    with contextlib.ExitStack() as stack:
        whole = stack.enter_context(iter(plan))
        each = [stack.enter_context(as_host(plan, host, hosts)) for host in range(hosts)]
        for batch in take(whole, step):
            assert batch["tokens"] == [row for host in each for row in plain(next(host)["tokens"])]
        positions = [json.loads(host.get_state()["position"]) for host in each]
        state = whole.get_state()
        assert functools.reduce(states.merged, positions) == json.loads(state["position"])
        with resumed(plan, state) as restored:
            assert take(restored, 3) == take(whole, 3)


def test_a_datasets_output_is_shared_so_no_held_out_row_leaks_in():
    rows = numbered(1000).shuffle(0)
    found = ids(rows[100:].shuffle(1).batch(32, "pad", lanes=8))
    assert sorted(found) == sorted(ids(rows[100:]))


def test_each_lane_has_its_own_random_draws():
    rows = shards([50] * 4).random_map(lambda row, rng: rng.integers(1 << 62), 0).repeat(2)
    assert len(set(np.ravel(listed(rows.batch(8, "drop", lanes=4))))) == 400


def test_a_schedules_start_row_counts_all_lanes():
    zeros, ones = (jf.from_arrays(np.full(9, n)).repeat() for n in (0, 1))
    batches = take(jf.mix([zeros, ones], {0: [1, 0], 30: [0, 1]}).batch(4, lanes=4), 10)
    assert batches == [[0] * 4] * 8 + [[1] * 4] * 2


def test_dropping_says_that_the_plan_was_cut_short():
    for sizes, batches, cut_short in (([6, 6], 3, 0), ([9, 4], 2, 1)):
        with iter(shards(sizes).batch(4, "drop", lanes=2)) as iterator:
            assert len(list(iterator)) == batches and iterator.stats()["cut_short"] == cut_short


def test_a_host_computes_only_its_lanes():
    seen = set()
    rows = shards([400] * 16).map(lambda row: seen.add(int(row["id"])) or corpora.tokenise(row))
    plan = rows.pack(64, split=True).batch(16, "drop", lanes=8)
    seen.clear()
    list(as_host(plan, 1, 4))
    assert {i // 400 for i in seen} == {4, 5, 6, 7}


def test_the_lanes_of_one_host_run_in_parallel():
    together = threading.Barrier(2, timeout=30)

    def meet(row):
        return [row["id"] % 100 or together.wait()]

    rows = shards([100] * 2).flat_map(meet, spec=jf.Spec((), "i8"), window=100)
    assert len(list(rows.batch(2, "drop", lanes=2).iterate(jf.Threads(2)))) == 100


@pytest.mark.parametrize("split", [True, False])
def test_many_lanes_pack_with_little_padding(split):
    def documents(shard):
        sizes = np.random.default_rng(shard).lognormal(5.5, 1, 10**5).clip(1, 4096)
        return ({"tokens": np.ones(int(size), "u1")} for size in sizes)

    plan = jf.from_shards(range(16), documents).repeat().pack(4096, split).batch(16, lanes=16)
    assert np.mean([batch["tokens"].mean() for batch in itertools.islice(plan, 300)]) > 0.99


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: shards([9]).repeat().batch(6, lanes=4), "does not divide"),
        (lambda: shards([9]).batch(4, lanes=2), 'remainder="pad"'),
        (lambda: shards([9]).take(4).batch(2, "pad", lanes=2), "take or skip"),
        (lambda: jf.zip((shards([9]), numbered(9))).batch(2, "drop", lanes=2), "zip"),
        (lambda: jf.from_generator(lambda: [1]).batch(2, "drop", lanes=2), "live"),
        (lambda: shards([9]).map(corpora.tokenise).repeat().padded_batch(2, lanes=2), "pad_to"),
        (lambda: numbered(9).repeat().batch(2, lanes=0), "lanes"),
    ],
)
def test_what_lanes_cannot_keep_is_refused(build, words):
    with pytest.raises(jf.SpecError, match=words):
        build()


def test_state_from_another_number_of_lanes_is_refused():
    state = iter(shards([9]).repeat().batch(8, lanes=4)).get_state()
    for lanes in (8, None):
        with pytest.raises(jf.StateError, match=f"with lanes=4, but this plan has lanes={lanes}"):
            resumed(shards([9]).repeat().batch(8, lanes=lanes), state)


def test_each_step_has_its_own_counts_though_batches_are_built_together():
    rows = shards([3000] * 4).filter(lambda columns: columns["id"] % 7 > 0, batched=True, window=50)
    plan, found = rows.batch(16, "drop", lanes=2), []
    for executor in (jf.Threads(0), jf.Threads(2), None):
        with plan.iterate(executor) as batches:
            found.append([(b["id"].tolist(), batches.stats()["filtered_rows"]) for b in batches])
    assert found[0] == found[1] == found[2]
    assert len({count for _, count in found[0]}) > 100
