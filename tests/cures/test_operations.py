"""Operations that refuse their input, and new ones that break their contracts."""

import functools

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.plan.contracts.block_op import Expand, Keep
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.row_node import row_node
from jaxfeed.rows.spec import Schema
from tests.cures.following import follow, refused
from tests.plan.test_contracts import Clip, Every, Reverse, block_op, index_map, variant
from tests.support import listed
from tests.test_laws import LETTERS

TWO = jf.arange(2)
NAMED = jf.zip({"x": TWO})
EPISODES = jf.from_arrays({"e": [1, 1, 2]})
UNEVEN = jf.from_arrays({"x": [[1], [2, 3]], "y": [[4], [5, 6]]})
TEXT = jf.from_arrays({"text": ["a"]})
SHUFFLED = listed(jf.arange(40).shuffle(0))


def sized(lengths):
    rows = jf.from_arrays({"n": lengths}).map(lambda _: {"x": np.ones(2, int)}, lengths_from="n")
    return (batch["x"] for batch in rows.pack(2).batch(2, "pad").iterate(share=(1, 2)))


def every(step=20, **members):
    return index_map(variant(Every, **members), step)


def first_two(**members):
    members |= {"length": lambda _: 2, "upstream": lambda _, indices, __: indices}
    return index_map(type("FirstTwo", (IndexMap,), members))


def state_of(plan):
    with iter(plan) as rows:
        return rows.get_state()


def each_window(apply):
    return block_op(variant(Reverse, apply=apply, needs_values=lambda _: True), 1).take(4)


def doubled(_, block):
    ((_, (values,)),) = block.runs()
    return Expand([np.repeat(values, 2)], np.array([0, 0]))


def clipped(**members):
    kind = functools.partial(variant(Clip, **members), field="x", most=0.5)
    return jf.Dataset(row_node(node_of(NAMED), kind))


def as_floats(_):
    return Schema.of({"x": jf.Spec((), "f8")})


# Each is the advice, what is refused, what it says to write, and the rows of that.
CASES = [
    (
        "Bound it with take(n)",
        lambda: TWO.flat_map(lambda _: TWO.repeat()),
        lambda: TWO.flat_map(lambda _: TWO.repeat().take(3)),
        [0, 1, 0] * 2,
    ),
    ("which is no length. Mend it", lambda: sized([2, -2]), lambda: sized([2, 2]), [[[1, 1]]]),
    (
        "Omit spec=",
        lambda: TEXT.map(jf.text.tokenize(LETTERS), spec={"tokens": jf.Spec((1,), "i8")}),
        lambda: TEXT.map(jf.text.tokenize(LETTERS)),
        [{"tokens": [ord("a")]}],
    ),
    (
        "Slice before repeat()",
        lambda: TWO.repeat()[-1:],
        lambda: TWO[-1:].repeat().take(2),
        [1, 1],
    ),
    (
        "Change them in a map",
        lambda: TWO.sliding(2, pad="edge"),
        lambda: (row["x"] for row in TWO.map(lambda x: {"x": x}).sliding(2, pad="edge")),
        [[0, 1], [1, 1]],
    ),
    (
        "where episodes end. Slide first, and then repeat",
        lambda: EPISODES.repeat().sliding(2, by="e"),
        lambda: EPISODES.sliding(2, by="e").repeat().take(2),
        [{"e": [1, 1]}] * 2,
    ),
    (
        "Name one that is no scalar with by=",
        lambda: UNEVEN.bucket([2], 2, pad_to=3),
        lambda: (sorted(b["x"].tolist()) for b in UNEVEN.bucket([2], 2, by="x", pad_to=3)),
        [[[1, 0], [2, 3]]],
    ),
    (
        "give it no pad_to of its own",
        lambda: UNEVEN.bucket([2], 2, pad_to={"x": 3, "y": 3}),
        lambda: (sorted(b["x"].tolist()) for b in UNEVEN.bucket([2], 2, by="x", pad_to={"y": 3})),
        [[[1, 0], [2, 3]]],
    ),
    (
        "Batch and stack all of the parts",
        lambda: jf.mix([TWO.batch(2), TWO], [1, 1], on_exhausted="continue"),
        lambda: jf.mix([TWO.batch(2), TWO.batch(2)], [1, 1], on_exhausted="continue"),
        [[0, 1]] * 2,
    ),
    (
        "all of the parts, or none",
        lambda: jf.mix([TWO, TWO.batch(2)], [1, 1], on_exhausted="continue"),
        lambda: sorted(jf.mix([TWO, TWO], [1, 1], on_exhausted="continue")),
        [0, 0, 1, 1],
    ),
    (
        "Give each host its own input",
        lambda: jf.from_generator(lambda: range(4)).batch(4).iterate(share=(1, 2)),
        lambda: jf.from_generator(lambda: range(2, 4)).batch(2).iterate(),
        [[2, 3]],
    ),
    (
        "Remove is_permutation, and it will choose the same rows each epoch",
        lambda: every(is_permutation=True),
        lambda: every().repeat(2),
        SHUFFLED[::20] * 2,
    ),
    ("Add one, such as name =", first_two, lambda: first_two(name="first"), SHUFFLED[:2]),
    (
        "Choose among",
        lambda: every(size=lambda _: 1),
        lambda: every(length=lambda _: 1),
        SHUFFLED[:1],
    ),
    (
        "start a helper's name with an underscore",
        lambda: every(helper=print),
        lambda: every(_helper=print),
        SHUFFLED[::20],
    ),
    (
        "To repeat rows, return Expand",
        lambda: each_window(lambda *_: Keep(np.array([0, 0]))),
        lambda: each_window(doubled),
        [1, 1, 2, 2],
    ),
    (
        "Give one row for each",
        lambda: clipped(compute=lambda _, inputs, __: [np.append(inputs[0], 0)]),
        lambda: clipped(compute=lambda _, inputs, __: inputs),
        [{"x": 0}, {"x": 1}],
    ),
    (
        "define schema() if the fields change",
        clipped,
        lambda: clipped(schema=as_floats),
        [{"x": 0}, {"x": 0.5}],
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_rows(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)


def test_an_option_that_is_not_plain_data_is_covered_by_a_fingerprint():
    members = {"length": lambda _: 2, "upstream": lambda self, rows, _: rows + self.step.start}
    refused("Override fingerprint()", lambda: state_of(every(range(3), **members)))
    members["fingerprint"] = lambda self: Fingerprint(structure=self.step.start)
    with iter(every(range(3, 5), **members)) as rows:
        with pytest.raises(jf.StateError, match="another plan"):
            rows.set_state(state_of(every(range(4, 5), **members)))
        rows.set_state(state_of(every(range(3, 5), **members)))
        assert listed(rows) == SHUFFLED[3:5]


def test_lengths_are_left_unchanged_while_they_are_packed():
    def tokens(is_changed):
        offsets = np.arange(0, 40_001, 2)
        rows = jf.from_arrays({"x": jf.Ragged(np.arange(40_000), offsets)})
        with rows.pack(2, window=20_000).batch(2).iterate(jf.Threads(0), share=(0, 2)) as batches:
            for batch in batches:
                offsets[-2] = 39_997 if is_changed else 39_998
                yield batch["x"][0, 0]

    follow("Leave the data unchanged", tokens, True, False, list(range(0, 40_000, 4)))
