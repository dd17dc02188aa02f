import collections
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxfeed as jf


def order(ds):
    return ds[np.arange(len(ds))]


def epochs(n, count, **options):
    return order(jf.arange(n).shuffle(0, **options).repeat(count)).reshape(count, n)


@given(st.integers(0, 3000), st.integers(-(2**70), 2**70))
def test_is_a_permutation(n, seed):
    assert sorted(order(jf.arange(n).shuffle(seed))) == list(range(n))


@given(st.integers(0, 2000), st.integers(1, 300), st.integers(1, 5))
def test_block_shuffle_is_a_permutation_in_every_epoch(n, block, blocks):
    assert (np.sort(epochs(n, 3, block=block, window=block * blocks)) == np.arange(n)).all()


@pytest.mark.parametrize("n", [300, 5000, 70_000])
def test_the_order_does_not_depend_on_how_it_is_read(n):
    ds = jf.arange(n).shuffle(3).repeat(2)
    whole = np.concatenate(list(ds.batch(100)))
    assert (whole == order(ds)).all()
    for size in (1, 7, 500):
        index = np.random.default_rng(0).integers(2 * n, size=size)
        assert (ds[index] == whole[index]).all()


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_tiny_sizes_give_every_order_equally_often(n):
    seen = collections.Counter(map(tuple, epochs(n, 200 * math.factorial(n)).tolist()))
    assert len(seen) == math.factorial(n)
    assert stats.chisquare(list(seen.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [257, 300, 1000])
def test_positions_and_neighbours_are_uniform(n):
    found = epochs(n, 4000)
    for values in (found[:, 0], found[:, -1], found.argmin(1)):
        assert stats.chisquare(np.bincount(values, minlength=n)).pvalue > 1e-4
    for gap in (1, 2, 16, 32):
        steps = (found[:, gap:] - found[:, :-gap]).ravel() % n
        assert stats.chisquare(np.bincount(steps)[1:]).pvalue > 1e-4
    assert abs((found == np.arange(n)).sum(1).mean() - 1) < 0.1


def test_seeds_and_epochs_do_not_alias():
    found = [order(jf.arange(500).shuffle(seed).repeat(3)).reshape(3, -1) for seed in range(3)]
    assert len({row.tobytes() for rows in found for row in rows}) == 9


@pytest.mark.parametrize("n", [10**12, 2**63])
def test_a_huge_shuffle_takes_constant_memory(n):
    tracemalloc.start()
    with jf.arange(n).shuffle(0).batch(4096).iterate(jf.Threads(0)) as batches:
        first = next(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert len(set(first)) == 4096
    assert stats.kstest(first / float(n), "uniform").pvalue > 1e-3


def test_block_shuffle_reads_few_blocks_at_a_time_and_mixes_them():
    (found,) = epochs(100_030, 1, block=100)
    blocks = found // 100
    assert max(len(set(batch)) for batch in np.array_split(blocks, 400)) <= 2 * 33
    spans = [np.ptp(np.flatnonzero(blocks == block)) for block in range(0, 1001, 50)]
    assert max(spans) < 3300
    assert len(set(found[:256] // 10_000)) >= 8


def test_a_slice_keeps_its_rows_while_randomness_moves_on():
    shuffled = jf.arange(100).random_map(lambda x, rng: (x, rng.random()), 0).shuffle(0)
    rows, draws = order(shuffled[:80].repeat(3))
    assert set(rows) == set(order(shuffled)[0][:80])
    assert not set(rows) & set(order(shuffled[80:].repeat(3))[0])
    assert len(set(draws)) == 240
    again = order(shuffled[:80].shuffle(1).repeat(2))[0].reshape(2, 80)
    assert set(again[0]) == set(again[1]) and (again[0] != again[1]).any()


def test_nested_repeats_number_their_epochs_in_turn():
    base = jf.zip({"x": jf.arange(2)}).with_index()
    assert order(base.repeat(2).repeat(3))["epoch"][::2].tolist() == [0, 1, 2, 3, 4, 5]
    assert order(base.repeat().take(4).repeat(3))["epoch"][::2].tolist() == [0, 1, 2, 3, 4, 5]


def test_what_cannot_be_shuffled_is_refused():
    with pytest.raises(jf.SpecError, match="Shuffle first"):
        jf.arange(3).repeat().shuffle(0)
    with pytest.raises(jf.SpecError, match="multiple of block"):
        jf.arange(3).shuffle(0, block=4, window=6)
    with pytest.raises(TypeError, match="seed must be an integer"):
        jf.arange(3).shuffle(None)
