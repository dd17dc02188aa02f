import itertools
import os
import random
import threading

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.testing import check_plan, check_source


def documents():
    rows = jf.arange(300).shuffle(0).repeat()
    return rows.random_map(lambda n, rng: {"x": rng.random(n % 9 + 1)}, 0)


@pytest.mark.parametrize(
    "make",
    [
        documents,
        lambda: documents().pack(16, window=32).batch(4),
        lambda: documents().bucket([4, 9], 4, window=16),
        lambda: documents().padded_batch(4, pad_to=9).stack(2).map(dict),
        lambda: jf.from_arrays({"s": ["a\0", "b"] * 3, "x": np.full(6, np.nan)}).batch(2),
    ],
)
def test_sound_plans_pass(make):
    assert check_plan(make, steps=6) is check_plan(make(), steps=2) is None


def counting():
    counter = itertools.count()
    return jf.arange(99).map(lambda n: next(counter)).batch(4)


def remembering():
    """It gives the same from the start, but not from the middle."""
    last = [None]

    def follows(n):
        found, last[0] = n == 0 or last[0] == n - 1, n
        return bool(found)

    return jf.arange(4).map(follows, spec=jf.Spec((), bool)).batch(4)


def by_thread():
    return jf.arange(99).map(lambda n: threading.current_thread() is threading.main_thread())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (counting, "batch of step 0 changes when the plan is iterated again"),
        (lambda: jf.arange(999).shuffle(random.getrandbits(64)), "built again.*fixed seed"),
        (by_thread, "changes on threads"),
        (lambda: remembering().repeat(2), "when 2 hosts each read their rows"),
        (lambda: jf.arange(9).map(int, version=random.getrandbits(64)), "refuses its own state"),
        (lambda: jf.from_generator(lambda: range(9)), "live"),
        (lambda: jf.arange(0), "no items"),
    ],
)
def test_faults_are_named(make, message):
    with pytest.raises(AssertionError, match=message):
        check_plan(make)


def test_processes_are_checked_on_request():
    plan = jf.arange(4).map(lambda n: os.getpid())
    check_plan(plan)
    with pytest.raises(AssertionError, match="in worker processes"):
        check_plan(plan, processes=True)


def test_a_source_that_must_be_read_in_order_fails():
    class Tape:
        at = 0

        def __len__(self):
            return 9

        def __getitem__(self, index):
            self.at = index and self.at + 1
            return self.at

    check_source(list("abcdefg"))
    with pytest.raises(AssertionError, match="row of step"):
        check_source(Tape())
