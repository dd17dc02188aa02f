"""What `jaxfeed.testing` finds, and passes once that is put right."""

import itertools
import os
import threading

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.testing import check_plan
from tests.cures.following import follow
from tests.cures.test_sources import INT, own
from tests.plan.test_contracts import Every, index_map, variant
from tests.support import listed

FOUR, COUNTER = jf.arange(4), itertools.count()
SHUFFLED = listed(jf.arange(40).shuffle(0))
PAIRS = [{"x": 0, "y": 0}, {"x": 1, "y": 1}]


def checked(make, **options):
    check_plan(make, steps=2, **options)
    return make()


def every(**members):
    return lambda: index_map(variant(Every, **members), 1)


def halved(_, indices, epochs):
    return indices // 2


def pairs(read):
    return own(spec={"x": INT, "y": INT}, read=lambda _, rows, fields: read(rows, fields))


def both(rows, fields):
    return {"x": rows, "y": rows}


def by_thread(n):
    """Stands for a buffer that another thread has written to."""
    return n + (threading.current_thread() is not threading.main_thread())


# Each is the advice, a plan that fails its check, what it says to write, and the rows of that.
CASES = [
    (
        "take randomness from random_map's generator",
        lambda: FOUR.map(lambda _: np.random.default_rng().random()),
        lambda: FOUR.random_map(lambda n, rng: n + int(rng.random()), 0),
        [0, 1, 2, 3],
    ),
    (
        "keep nothing from one row to the next",
        lambda: FOUR.map(lambda _: next(COUNTER)),
        lambda: FOUR.map(int),
        [0, 1, 2, 3],
    ),
    (
        "Give every shuffle a fixed seed",
        lambda: jf.arange(10**9).shuffle(next(COUNTER)),
        lambda: jf.arange(40).shuffle(0),
        SHUFFLED,
    ),
    ("Share no file handle", lambda: FOUR.map(by_thread), lambda: FOUR.map(int), [0, 1, 2, 3]),
    (
        "Return the rows at the indices, in their order",
        pairs(lambda rows, _: both(rows[::-1], None)),
        pairs(both),
        PAIRS,
    ),
    (
        "return at least those",
        pairs(lambda rows, fields: {} if fields else both(rows, None)),
        pairs(lambda rows, fields: dict.fromkeys(fields or "xy", rows)),
        PAIRS,
    ),
    (
        "with the same values",
        pairs(lambda rows, fields: both(rows + bool(fields), None)),
        pairs(both),
        PAIRS,
    ),
    (
        "Remove is_permutation",
        every(is_permutation=True, upstream=halved),
        every(upstream=halved),
        np.repeat(SHUFFLED[:20], 2).tolist(),
    ),
    (
        "leaves out step, so another plan's state would be accepted. Add it",
        every(fingerprint=lambda _: Fingerprint()),
        every(fingerprint=lambda self: Fingerprint(lengths=self.step)),
        SHUFFLED,
    ),
    ("or remove fingerprint()", every(fingerprint=lambda _: Fingerprint()), every(), SHUFFLED),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_passes_the_check(words, wrong, cured, rows):
    follow(words, checked, wrong, cured, rows)


def test_a_live_input_is_checked_through_its_cache(tmp_path):
    live = jf.from_generator(lambda: range(3))
    follow("cache(path) it", checked, lambda: live, lambda: live.cache(tmp_path), [0, 1, 2])


@pytest.mark.slow
def test_what_a_module_was_told_is_bound_in_a_closure(monkeypatch):
    def in_processes(function):
        return checked(lambda: FOUR.map(function), processes=True)

    monkeypatch.setattr(os, "offset", offset := 5, raising=False)
    wrong, cured = lambda n: n + getattr(os, "offset", 0), lambda n: n + offset
    follow("bind what a function needs in a closure", in_processes, wrong, cured, [5, 6, 7, 8])
