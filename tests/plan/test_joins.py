import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import listed


def part(number, rows=None):
    """Rows of (number, position)."""
    ds = jf.arange(10**15 if rows is None else rows)
    return ds.map(lambda i: (np.full(len(i), number), i), True, spec=(jf.Spec((), int),) * 2)


def columns(ds, n=None):
    return ds[np.arange(len(ds) if n is None else n)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 6))
def test_concatenate_ignores_seams_and_nesting(sizes, cut):
    edges = np.cumsum([0, *sizes])
    whole = jf.arange(int(edges[-1]))
    parts = [whole[a:b] for a, b in itertools.pairwise(edges)]
    flat = jf.concatenate(parts)
    nested = jf.concatenate([jf.concatenate(g) for g in (parts[:cut], parts[cut:]) if g])
    assert listed(flat) == listed(whole)
    assert listed(flat.shuffle(1).repeat(2)) == listed(whole.shuffle(1).repeat(2))
    assert iter(flat).get_state() == iter(nested).get_state()


def test_concatenate_loosens_shapes_and_ignores_key_order():
    one = jf.from_arrays({"a": np.zeros((1, 2, 3)), "b": np.zeros((1, 2))})
    other = jf.from_arrays({"b": np.ones(1), "a": np.ones((1, 2, 4))})
    both = jf.concatenate([one, other])
    assert both.spec == {"a": jf.Spec((2, None), float), "b": jf.Spec(None, float)}
    assert [(row["a"].shape, row["b"].shape) for row in both] == [((2, 3), (2,)), ((2, 4), ())]


def test_concatenate_checks_parts_when_built_even_empty_ones():
    with pytest.raises(jf.SpecError, match=r'row\["a"\] is int32 in part 1, but int64 in part 0'):
        jf.concatenate([jf.from_arrays({"a": [1]}), jf.from_arrays({"a": np.zeros(0, "i4")})])
    with pytest.raises(jf.SpecError, match="part 1 has rows"):
        jf.concatenate([jf.from_arrays({"a": [1]}), jf.from_arrays({"b": [1]})])
    assert listed(jf.concatenate([jf.arange(0).map(abs), jf.arange(2)])) == [0, 1]
    with pytest.raises(TypeError, match=r"concatenate\(\[a, b\]\)"):
        jf.concatenate(jf.arange(3))


def test_concatenate_counts_past_64_bits():
    ds = jf.concatenate([jf.arange(2**62)] * 3)
    assert ds.cardinality == 3 * 2**62
    assert ds[2**62 + 5] == 5
    with pytest.raises(IndexError):
        ds[2**63]


def test_concatenate_warns_of_parts_after_an_endless_one():
    with pytest.warns(UserWarning, match="part 0 is endless"):
        ds = jf.concatenate([jf.arange(2).repeat(), jf.arange(9)])
    assert ds.cardinality == math.inf and listed(ds.take(5)) == [0, 1, 0, 1, 0]


def test_a_mix_that_may_leave_rows_out_must_be_told_how_to_end():
    long, short = jf.arange(100), jf.arange(10)
    for parts, loss in (([long, short], "would"), ([long.filter(bool), short], "may")):
        with pytest.raises(jf.SpecError, match=f"{loss} leave out .*on_exhausted="):
            jf.mix(parts, [1, 1])
    assert len(jf.mix([long, short], [10, 1])) == 110
    with pytest.raises(jf.SpecError, match="may leave out"):
        jf.mix([long, short], [10, 1]).batch(4, "pad", lanes=4)
    assert len(jf.mix([long, short], [0, 1])) == 10
    assert len(list(jf.mix([long.repeat(), short.filter(bool)], [1, 1]))) >= 18


@pytest.mark.slow
def test_a_deep_pile_of_concatenations_stays_flat():
    ds = jf.arange(1)
    for _ in range(1100):
        ds = jf.concatenate([ds, jf.arange(1)])
    assert len(columns(ds)) == 1101


@given(st.lists(st.integers(0, 150), min_size=1, max_size=5).filter(any), st.integers(0, 9))
def test_mix_is_exact_in_every_period_and_keeps_each_part_in_order(weights, seed):
    period = sum(weights) // math.gcd(*weights)
    which, position = columns(
        jf.mix([part(i) for i in range(len(weights))], weights, seed, "stop"), 3 * period
    )
    for number, weight in enumerate(weights):
        chosen = which == number
        assert (chosen.reshape(3, period).sum(1) * sum(weights) == weight * period).all()
        assert position[chosen].tolist() == list(range(chosen.sum()))


@given(
    st.lists(st.tuples(st.integers(0, 200), st.floats(0.05, 1)), min_size=1, max_size=4),
    st.integers(0, 9),
)
def test_mix_ends_as_asked(described, seed):
    sizes, weights = zip(*described)
    parts = [part(number, size) for number, size in enumerate(sizes)]
    endless = jf.mix([part(number) for number in range(len(sizes))], weights, seed, "stop")
    which, position = columns(endless, sum(sizes) + 1)
    end = int((position >= np.array(sizes)[which]).argmax())
    assert listed(jf.mix(parts, weights, seed, "stop")) == list(zip(which[:end], position[:end]))
    everything = listed(jf.mix(parts, weights, seed, "continue"))
    assert everything[:end] == list(zip(which[:end], position[:end]))
    assert sorted(everything, key=lambda row: row[0]) == [
        (number, i) for number, size in enumerate(sizes) for i in range(size)
    ]


@pytest.mark.parametrize("weights", [[1, 1], [0.5001, 0.4999], [math.pi, math.e]])
def test_mix_does_not_alias_with_a_stride(weights):
    which, _ = columns(jf.mix([part(0), part(1)], weights, 0, "stop"), 64_000)
    share = weights[1] / sum(weights)
    assert abs(which.mean() - share) < 1e-3
    for stride in (2, 4, 64):
        assert np.abs(which.reshape(-1, stride).mean(0) - share).max() < 0.07


def test_mix_reads_far_positions_at_once():
    which, position = jf.mix([part(0), part(1)], [0.7, 0.3], 0, "stop")[np.arange(10) + 10**14]
    assert which.sum() == 3 and position[which == 1][0] == 3 * 10**13


def test_a_schedule_changes_the_weights_and_skips_nothing():
    which, position = columns(
        jf.mix([part(0), part(1)], {0: [3, 1], 101: [0, 1], 150: [1, 1]}, 0, "stop"), 250
    )
    assert (which[:100].sum(), which[101:150].sum(), which[150:].sum()) == (25, 49, 50)
    for number in (0, 1):
        assert position[which == number].tolist() == list(range((which == number).sum()))


def test_adding_a_future_phase_keeps_state_valid():
    def batches(weights):
        return iter(jf.mix([part(0), part(1)], weights, 0, "stop").batch(8).take(20))

    before, after = batches([3, 1]), batches({0: [3, 1], 42: [0, 1]})
    early = listed(itertools.islice(before, 5))
    assert listed(itertools.islice(after, 5)) == early
    after.set_state(before.get_state())
    next(before)
    with pytest.raises(jf.StateError, match='"weights" digest'):
        after.set_state(before.get_state())


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([1], "2 parts"),
        ([1, -1], "-1"),
        ([1, math.nan], "nan"),
        ([0, 0], "all 0"),
        ([1, 1e-9], "never be read"),
        ({5: [1, 1]}, "row 0"),
    ],
)
def test_bad_weights_are_refused(weights, words):
    with pytest.raises(jf.SpecError, match=words):
        jf.mix([part(0), part(1)], weights, 0, "stop")


def as_stream(ds):
    return ds.filter(lambda _: True, window=7)


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), min_size=1, max_size=4),
    st.sampled_from(["stop", "continue"]),
    st.integers(1, 80),
    st.integers(1, 40),
)
def test_streams_mix_as_datasets_do(described, ending, change, size):
    sizes, weights = zip(*described)
    parts = [part(number, rows) for number, rows in enumerate(sizes)]
    schedule = {0: weights, change: [0, *weights[:0:-1]] if len(parts) > 1 else weights}
    expected = jf.mix(parts, schedule, 3, ending)
    found = jf.mix(map(as_stream, parts), schedule, 3, ending)
    assert listed(found.batch(size)) == listed(expected.batch(size))


def interleaved(parts, cycle, block):
    """tf.data's rule, a row at a time."""
    waiting, slots = list(map(iter, parts)), [None] * cycle
    while waiting or any(slots):
        for turn in range(cycle):
            slots[turn] = slots[turn] or (waiting.pop(0) if waiting else None)
            if slots[turn]:
                yield from (drawn := list(itertools.islice(slots[turn], block)))
                slots[turn] = slots[turn] if len(drawn) == block else None


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=7),
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(0, 40),
)
def test_interleave_follows_the_rule_and_resumes(sizes, cycle, block, step):
    parts = [part(number, rows) for number, rows in enumerate(sizes)]
    expected = list(interleaved(map(listed, parts), cycle, block))
    assert listed(jf.interleave(parts, cycle, block)) == expected
    stream = jf.interleave(map(as_stream, parts), cycle, block)
    assert listed(stream.shuffle(0, window=1)) == expected
    assert listed(stream.filter(lambda _: True, window=11)) == expected
    with iter(stream) as first, iter(stream) as second:
        first.skip(step)
        second.set_state(first.get_state())
        assert listed(second) == expected[step:]


def test_an_endless_part_keeps_its_slot():
    ds = jf.interleave([jf.arange(2).repeat(), jf.arange(9)[7:], jf.arange(9)[5:6]], 2)
    assert listed(ds.take(9)) == [0, 7, 1, 8, 0, 1, 5, 0, 1] and ds.cardinality == math.inf


def test_what_a_mix_leaves_unread_is_counted_or_read():
    parts = [part(0, 10), part(1, 1000)]
    stopped = jf.mix(parts, [1, 1], on_exhausted="stop")
    assert iter(stopped).stats()["unmixed_rows"] == 1010 - len(stopped) > 0
    assert len(jf.mix(parts, {0: [1, 0], 100: [1, 1]}, on_exhausted="continue")) == 1010


def test_zip_drops_nothing_in_silence():
    with pytest.raises(jf.SpecError, match=r'parts\["b"\] has 4 rows, but parts\["a"\] has 3'):
        jf.zip({"a": jf.arange(3), "b": jf.arange(4)})
