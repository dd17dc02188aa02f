import numpy as np
import pytest

import jaxfeed as jf
from tests.support import listed


def test_indices_in_any_order_and_masks():
    data = jf.arange(10)
    assert listed(data.select([3, 3, 9, 0])) == [3, 3, 9, 0]
    assert listed(data.select(np.arange(10) % 4 == 1)) == [1, 5, 9]
    assert listed(data.select(np.array([2], "u1"))) == [2] and listed(data.select([])) == []
    assert listed(data.repeat().select([10**15 + 3])) == [3]


def test_the_plan_does_not_change_with_its_argument():
    chosen = jf.arange(10).select(which := np.array([1, 2]))
    which[:] = 0
    assert listed(chosen) == [1, 2]


def test_earlier_shuffles_are_fixed_and_random_functions_are_not():
    data = jf.arange(500).shuffle(0).random_map(lambda n, rng: (n, rng.random()), 0)
    rows = listed(data.select(range(20)).repeat(2))
    assert [n for n, _ in rows] == listed(jf.arange(500).shuffle(0)[:20]) * 2
    assert len({draw for _, draw in rows}) == 40


def test_state_of_another_selection_or_a_later_phase_is_refused():
    def plan(which, later=(1, 1)):
        return jf.mix([jf.arange(99), jf.arange(99)], {0: [1, 1], 50: later}, 0, "stop").select(
            which
        )

    state = iter(plan([90, 1])).get_state()
    for other in (plan([90, 2]), plan([90, 1], (1, 2))):
        with pytest.raises(jf.StateError):
            iter(other).set_state(state)


def test_in_processes_and_through_a_worker():
    batches = jf.arange(10**5).shuffle(0).select(np.arange(10**5)[::-7]).batch(1000)
    expected = listed(batches)
    assert listed(batches.iterate(jf.Processes(1))) == expected
    with jf.Worker(batches) as worker:
        assert listed(jf.connect(worker.address)) == expected


@pytest.mark.parametrize(
    ("which", "message"),
    [
        ([1, 10], "index 10, at position 1.*below 10"),
        ([-1], "index -1.*Count from 0"),
        (np.array([2**63], "u8"), "index 9223372036854775808"),
        ([True] * 9, "9 entries.*10 rows.*flatnonzero"),
        ([1.0, 2.5], "float64.*2.5.*astype"),
        ([[1]], r"shape \(1, 1\)"),
        (3, r"shape \(\)"),
    ],
)
def test_bad_input(which, message):
    with pytest.raises(jf.SpecError, match=message):
        jf.arange(10).select(which)
