import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.algorithms import mixing, order_kernels, randomness
from tests.support import resumed, take, until_error

QUICK = hypothesis.settings(max_examples=60, deadline=None, derandomize=True)


@QUICK
@hypothesis.given(st.integers(257, 2**63 - 1) | st.integers(257, 9000), st.integers(0, 2**62))
def test_the_compiled_permutation_is_the_plain_one(size, seed):
    rng, key = np.random.default_rng(seed), randomness.key("shuffle", seed)
    index, epochs = rng.integers(size, size=40), rng.integers(3, size=40) + seed
    expected = randomness.permute(index, size, randomness.fold_epochs(key, epochs))
    assert randomness.permute_by_epoch(index, size, key, epochs).tolist() == expected.tolist()


@QUICK
@hypothesis.given(
    st.lists(st.integers(0, 3) | st.integers(0, 30_000), min_size=1, max_size=31).filter(any),
    st.integers(0, 2**50),
)
def test_the_compiled_mix_is_the_plain_one(quotas, start):
    phase = mixing.Phase(quotas, 7, 0)
    positions = np.r_[start : start + 300, 5, 2**40, 0:70]
    found = order_kernels.locate(positions, phase._quota_array, phase._block_size, phase._key)
    np.testing.assert_array_equal(found, phase.locate(positions))


def test_many_streams_mix_as_datasets_do_and_fail_in_order():
    def check(x):
        if x == 5090:
            raise ValueError("A bad row.")
        return True

    parts = [jf.arange(10**6)[1000 * n :][:1000].repeat() for n in range(40)]
    expected = take(iter(jf.mix(parts, range(1, 41))), 14_000)
    streams = jf.mix([part.filter(check) for part in parts], range(1, 41))
    with iter(streams) as rows:
        before = take(rows, 3000)
        assert take(resumed(streams, rows.get_state()), 3000) == expected[3000:6000]
        later, error = until_error(rows)
    assert before + later == expected[: expected.index(5090)]
    assert str(error) == "A bad row."


def test_a_filter_that_keeps_nothing_of_many_streams_raises():
    parts = [jf.arange(200).repeat().filter(bool) for _ in range(40)]
    with pytest.raises(jf.DataError, match="Check the filter"):
        next(iter(jf.mix(parts, [1] * 40).filter(lambda n: n < 0)))
