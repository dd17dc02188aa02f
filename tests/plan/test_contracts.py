"""New operations, written against the contracts alone: right ones work, and wrong ones raise."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.iteration import states
from jaxfeed.plan.adapters import IndexMapNode
from jaxfeed.plan.contracts.block_op import BlockOp, Expand, Keep, Windowing
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.row_op import RowOp
from jaxfeed.plan.row_node import row_node
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.rows.ragged import Ragged
from jaxfeed.testing import check_plan
from tests.support import listed, through_json

operation = dataclasses.dataclass(frozen=True, eq=False)


def index_map(kind, *options):
    return jf.Dataset(IndexMapNode.of(node_of(jf.arange(40).shuffle(0)), kind, *options))


def block_op(kind, *options):
    parent = jf.arange(20).filter(lambda n: n % 5, window=6).repeat(2)
    return jf.Stream(BlockNode.of(node_of(parent), kind, *options))


@operation
class Every(IndexMap):
    name = "every"
    step: int

    def length(self):
        return self.input_length // self.step

    def upstream(self, indices, epochs):
        return indices * self.step


@operation
class Reverse(BlockOp):
    name = "reverse"
    window: int

    def windowing(self):
        return Windowing(self.window)

    def needs_values(self):
        return False

    def apply(self, block):
        return Keep(np.arange(len(block))[::-1])


def variant(base, **members):
    return type("Variant", (base,), {"name": "variant", **members})


def test_an_index_map_keeps_its_rows_and_its_options_are_in_the_state():
    rows = listed(jf.arange(40).shuffle(0))[::4]
    assert listed(index_map(Every, 4).repeat(2)) == rows * 2
    check_plan(lambda: index_map(Every, 4).repeat().batch(4))
    with pytest.raises(jf.StateError, match="structure"):
        iter(index_map(Every, 5)).set_state(iter(index_map(Every, 4)).get_state())


def test_a_block_operation_resumes_is_shared_among_hosts_and_crosses_the_wire():
    batches = block_op(Reverse, 4).batch(4)
    assert listed(batches)[:2] == [[4, 3, 2, 1], [9, 8, 7, 6]]
    check_plan(batches, processes=True)
    with jf.Worker(batches) as worker:
        assert listed(jf.connect(worker.address)) == listed(batches)


def test_a_member_that_nothing_would_call_is_refused():
    with pytest.raises(TypeError, match="parent_reaches is not part of IndexMap"):
        variant(Every, parent_reaches=lambda self, reach: [reach])
    with pytest.raises(TypeError, match="has no name"):
        type("Nameless", (BlockOp,), {})
    with pytest.raises(TypeError, match="abstract"):
        index_map(variant(IndexMap))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"is_permutation": True}, "not a permutation"),
        ({"upstream": lambda self, indices, epochs: indices + 39}, "below 40"),
        ({"upstream": lambda self, indices, epochs: -indices - 1}, "below 40"),
        ({"upstream": lambda self, indices, epochs: indices / 1}, "int64"),
        ({"fingerprint": lambda self: {"indices": self.step}}, "Return a Fingerprint"),
        ({"fingerprint": lambda self: Fingerprint(indices=self.step)}, "indices"),
    ],
)
def test_a_wrong_index_map_raises(members, message):
    with pytest.raises(TypeError, match=message):
        listed(index_map(variant(Every, **members), 2))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"is_permutation": True, "upstream": lambda self, i, e: i // 2}, "repeats a row"),
        ({"fingerprint": lambda self: Fingerprint()}, "leaves out step"),
    ],
)
def test_check_plan_finds_what_only_a_trial_shows(members, message):
    with pytest.raises(AssertionError, match=message):
        check_plan(index_map(variant(Every, **members), 1))


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda self, block: Keep(np.array([0, 0])), "kept a row twice"),
        (lambda self, block: Keep(np.array([99])), "below 4"),
        (lambda self, block: Expand([np.zeros(3)], np.array([0])), "a row for each source"),
        (lambda self, block: block.each_row(print), "needs_values"),
        (lambda self, block: [0], "returned"),
    ],
)
def test_a_wrong_block_operation_raises(apply, message):
    with pytest.raises(TypeError, match=message):
        listed(block_op(variant(Reverse, apply=apply), 4))


def test_positions_mirror_the_plan():
    stream = jf.mix([jf.arange(9).filter(bool, window=4).repeat(), jf.arange(99)], [1, 1])
    with iter(stream) as rows:
        rows.skip(20)
        position = states.load(node_of(stream), through_json(rows.get_state())).position
    first, second = position.root.parts
    assert (position.root.rows, first.number, first.within.offset, second.offset) == (20, 1, 2, 10)


@dataclasses.dataclass(frozen=True, eq=False)
class Clip(RowOp):
    name = "clip"
    field: str
    most: int = dataclasses.field(kw_only=True)

    def compute(self, inputs, request):
        number = self.input.schema.find(self.field, "clip's field")
        if isinstance(column := inputs[number], Ragged):
            inputs[number] = Ragged(column.values.clip(max=self.most), column.offsets)
        else:
            inputs[number] = column.clip(max=self.most)
        return inputs


def clipped(rows, field, most):
    return type(rows)(row_node(node_of(rows), functools.partial(Clip, field=field, most=most)))


def test_a_row_operation_works_in_lanes_on_a_worker_and_across_a_change_of_recipe():
    def plan(clip, size=4):
        rows = jf.from_shards(range(4), lambda s: ({"x": np.arange(s + n + 1)} for n in range(9)))
        return clip(rows).shuffle(0).repeat().pack(16).batch(size, lanes=2)

    def ours(rows):
        return clipped(rows, "x", np.int64(3))

    def model(rows):
        return rows.map(lambda row: {"x": row["x"].clip(max=3)})

    def resized(clip):
        with iter(plan(clip)) as before, iter(plan(clip, 8)) as after:
            before.skip(3)
            after.set_state(before.get_state(), allow={"batch_size"})
            return listed(itertools.islice(after, 5))

    expected = listed(plan(model).take(9))
    assert listed(plan(ours).take(9)) == expected and resized(ours) == resized(model)
    with jf.Worker(plan(ours)) as worker:
        assert listed(itertools.islice(jf.connect(worker.address), 9)) == expected


def test_a_row_operation_cannot_change_a_dtype_unless_its_schema_does():
    with pytest.raises(jf.SpecError, match=r"clip made columns of .*float64.* define schema"):
        listed(clipped(jf.zip({"x": jf.arange(8)}), "x", 2.5).batch(4))
