"""What the tests of cures share. Each provokes an error, does what it says, and counts the rows."""

import re
import typing

import pytest

import jaxfeed as jf
from jaxfeed.plan.contracts.operation import Change
from tests.streams import corpora
from tests.support import described, listed, resumed, take, through_json, until_error

EVERY_WORD = set(typing.get_args(Change))


def streamed(paths, *columns, **options):
    return jf.read_jsonl(paths, *columns, stream=True, **options)


def packed(rows, length=32):
    return rows.map(corpora.tokenise).pack(length, split=True, window=20)


def in_lanes(rows, size=4):
    return rows.batch(size, "pad", lanes=2)


def once(*ranges):
    """Returns what `corpora.documents` gives if each of these documents has come once."""
    return {n: 1 for each in ranges for n in each}


def checkpoint(plan, steps, state=None, allow=()):
    """Returns the next batches, and the state after them."""
    with resumed(plan, state, allow=allow) if state else iter(plan) as batches:
        return take(batches, steps), through_json(batches.get_state())


def rest(plan, state, allow=()):
    with resumed(plan, state, allow=allow) as batches:
        return listed(batches)


def refusal(words, plan, state, allow=EVERY_WORD):
    """Asserts that a state is refused with these words, and returns any `allow` that they name."""
    with pytest.raises(jf.StateError, match=re.escape(words)) as raised:
        rest(plan, state, allow)
    named = re.findall(r"allow=\{(.*?)\}", str(raised.value))
    return set(re.findall(r"\w+", " ".join(named)))


def failure(words, plan):
    """Asserts that a run fails with these words, and returns its batches and its last state."""
    with iter(plan) as batches:
        before, error = until_error(batches)
        assert words in described(error)
        return before, through_json(batches.get_state())


def refused(words, call):
    """Asserts that building a plan, or else reading it, fails with these words."""
    with pytest.raises(Exception, match=re.escape(words)):
        list(call())


def follow(words, make, given, cure, expected):
    """Asserts that `make(given)` fails with these words, and that `make(cure)` gives these rows."""
    refused(words, lambda: make(given))
    assert listed(make(cure)) == expected
