"""Changes of recipe when workers compute the plan, or its parts."""

import contextlib

import pytest

import jaxfeed as jf
from tests.recipes.test_changes import (
    ALL_PARTS,
    DOCUMENTS,
    EVERYTHING,
    Recipe,
    all_tokens,
    state_after,
    tokens,
)
from tests.streams.corpora import tokenise, write
from tests.support import listed, resumed, take


@pytest.fixture
def served():
    """Returns a function that starts a worker for a plan, and connects to it."""
    with contextlib.ExitStack() as stack:
        yield lambda plan: jf.connect(stack.enter_context(jf.Worker(plan)).address)


@pytest.fixture
def shards(tmp_path):
    return {n: write(tmp_path / n, [20, len(ids) - 20], ids.start) for n, ids in DOCUMENTS.items()}


def test_a_served_stream_changes_as_the_local_plan_does(served):
    old = Recipe("pack then mix")
    new = old.but(weights=ALL_PARTS, size=6)
    before, state = state_after(served(old.plan()), 3)
    with pytest.raises(jf.StateError, match='allow={"batch_size", "sources"'):
        resumed(served(new.plan()), state)
    with resumed(served(new.plan()), state, allow=EVERYTHING) as far:
        after, later = take(far, 2), far.get_state()
        after += listed(far)
    with resumed(new.plan(), state, allow=EVERYTHING) as near:
        assert after == listed(near) and far.stats()["sources"] == near.stats()["sources"]
    assert tokens(before + after) == all_tokens()
    assert listed(resumed(new.plan(), later)) == listed(resumed(served(new.plan()), later))


@pytest.mark.parametrize("streamed", ["", "b", "abc"])
def test_parts_that_are_mixed_after_connect_change_freely(served, shards, streamed):
    recipe = Recipe(shards={name: shards[name] for name in streamed})
    parts = {name: served(recipe.part(name).map(tokenise)) for name in DOCUMENTS}

    def plan(size, length, **weights):
        packed = {name: parts[name].pack(length, split=True, window=24) for name in weights}
        return jf.mix(packed, weights, on_exhausted="continue").batch(size, "pad")

    seen, state = state_after(plan(4, 32, a=2, b=1), 3)
    for changed in (plan(6, 32, a=1, c=3), plan(2, 50, b=1, c=1)):
        with resumed(changed, state, allow=EVERYTHING) as batches:
            seen += take(batches, 3)
            state = batches.get_state()
    seen += listed(resumed(plan(4, 24, a=1, b=1, c=1), state, allow=EVERYTHING))
    assert tokens(seen) == all_tokens()


@pytest.mark.parametrize(
    ("shape", "streamed", "lanes"),
    [("padded", "", None), ("mix then pack", "", None), ("pack then mix", "abc", 2)],
)
def test_a_change_in_what_workers_compute_whole_is_refused(served, shards, shape, streamed, lanes):
    old = Recipe(shape, lanes=lanes, shards={name: shards[name] for name in streamed})
    new, (before, state) = old.but(weights=ALL_PARTS), state_after(served(old.plan()), 3)
    with pytest.raises(jf.StateError, match="workers"):
        resumed(served(new.plan()), state, allow=EVERYTHING)
    with resumed(new.plan(), state, allow=EVERYTHING) as local:
        changed = local.get_state()
        assert tokens(before + (after := listed(local))) == all_tokens()
    if lanes:
        assert listed(resumed(served(new.plan()), changed)) == after
    else:
        with pytest.raises(jf.StateError, match="workers"):
            resumed(served(new.plan()), changed)
