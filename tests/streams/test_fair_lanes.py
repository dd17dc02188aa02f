"""One epoch's worth of batches holds nearly every row once, whatever the shards are like."""

import collections

import numpy as np
import pytest

import jaxfeed as jf
from tests.streams import corpora
from tests.streams.corpora import ids
from tests.support import resumed, take

SIZES = {
    "equal": [640] * 100,
    "uneven": np.random.default_rng(0).lognormal(6, 1, 100).astype(int).tolist(),
    "one large": [40_000, *[240] * 99],
    "nearly equal": np.random.default_rng(0).integers(480, 520, 128).tolist(),
    "few": [9000, 20_000, 3000],
}


def numbered(counts, opened=None, **options):
    edges = np.cumsum([0, *counts])

    def rows(shard):
        if opened is not None:
            opened[shard] += 1
        return ({"id": n} for n in range(edges[shard], edges[shard + 1]))

    return jf.from_shards(range(len(counts)), rows, {"id": jf.Spec((), "i8")}, **options)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.slow
def test_an_epoch_misses_under_one_row_in_a_hundred_and_opens_few_shards_again(name):
    sizes, opened = SIZES[name], collections.Counter()
    batches = (
        numbered(sizes, opened, sizes=sizes).shuffle(0, window=64).repeat().batch(64, lanes=64)
    )
    with batches.iterate(jf.Threads(0)) as iterator:
        assert len(set(ids(take(iterator, sum(sizes) // 64)))) > 0.99 * sum(sizes)
    assert opened.total() <= 2 * (len(sizes) + 64)  # a lane may have begun its second epoch


def test_shards_that_are_nearly_equal_are_not_cut():
    sizes, opened = SIZES["nearly equal"], collections.Counter()
    batches = numbered(sizes, opened, sizes=sizes).shuffle(0).batch(6400, "pad", lanes=64)
    assert len(ids(batches)) == sum(sizes) and set(opened.values()) == {1}


def test_files_are_dealt_by_their_bytes(tmp_path):
    for number, (start, stop) in enumerate([(0, 5000), (5000, 5300), (5300, 6400)]):
        lines = (f'{{"id": {n:4}}}\n' for n in range(start, stop))
        (tmp_path / f"{number}.jsonl").write_text("".join(lines))
    batches = jf.read_jsonl(tmp_path, stream=True).shuffle(1).repeat().batch(64, lanes=4)
    assert len(set(ids(take(batches, 100)))) > 0.99 * 6400


def test_stats_show_how_far_misleading_sizes_let_the_lanes_drift():
    for sizes, epochs in ((None, [0, 1]), ([9000, 1000], [0, 0])):
        with iter(numbered([9000, 1000], sizes=sizes).repeat().batch(200, lanes=2)) as batches:
            take(batches, 30)
            assert batches.stats()["lane_epochs"] == epochs


def test_a_run_from_older_state_keeps_whole_shards_through_later_checkpoints(tmp_path):
    plan = jf.read_jsonl(corpora.write(tmp_path, [9, 2, 5]), stream=True).repeat().batch(4, lanes=2)
    with resumed(plan, iter(plan).get_state() | {"version": 2}) as batches:
        assert ids(take(batches, 1)) == [0, 1, 9, 10]
        assert (state := batches.get_state())["version"] == 2
        assert take(resumed(plan, state), 20) == take(batches, 20)


@pytest.mark.parametrize("sizes", [[1], [1, -1], [1, 0.5], {1, 2}])
def test_sizes_that_do_not_fit_are_refused(sizes):
    with pytest.raises((jf.SpecError, TypeError), match="size"):
        jf.from_shards(range(2), range, sizes=sizes)


def test_a_count_that_an_open_window_has_passed_cannot_be_raised():
    def plan(count):
        return numbered([10] * 4).repeat(count).repeat(2).shuffle(0).batch(4, "pad", lanes=2)

    with iter(plan(1)) as batches, pytest.raises(jf.StateError):
        next(batches)
        resumed(plan(2), batches.get_state(), allow={"duration"})


def test_lanes_that_share_a_shard_do_not_start_it_again_and_again():
    opened = collections.Counter()
    assert len(list(numbered([50_000] * 2, opened).batch(1000, "drop", lanes=20))) == 100
    assert max(opened.values()) <= 2


def test_a_lane_in_its_epochs_first_window_is_counted():
    with iter(numbered([50] * 4).shuffle(0).repeat().batch(8, lanes=2)) as batches:
        take(batches, 260)
        assert batches.stats()["lane_epochs"] == [10, 10]
