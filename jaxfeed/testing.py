"""Checks of your own sources and plans, for unit tests. They need neither JAX nor a second host."""

import contextlib
import dataclasses
import itertools
import json
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.api.batches import Batches
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.api.sources import from_source
from jaxfeed.errors import DataError, StateError
from jaxfeed.iteration.states import merge_states
from jaxfeed.plan.adapters import IndexMapNode, SourceNode
from jaxfeed.plan.contracts.column_source import SCATTERED
from jaxfeed.plan.contracts.index_map import IndexMap
from jaxfeed.plan.contracts.operation import options_of
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Executor, Processes, Threads

__all__ = ["check_plan", "check_source"]

_Item = list[Array]  # its leaves

_MOST_INDICES = 4096
_IMPURE = (
    "A function or a source is not pure: take randomness from random_map's generator, and keep "
    "nothing from one row to the next."
)


def check_plan(
    plan: Plan | Callable[[], Plan], *, steps: int = 16, hosts: int = 2, processes: bool = False
) -> None:
    """Checks that a plan's first items are the same however they come to be computed.

    It computes them a second time, then on threads, after a restore at each step, and as several
    hosts would. It also reads each field alone, as hosts do when fields are sharded differently.

    Args:
        plan: A plan or, better, a function that builds it, which is then called afresh each time.
        steps: How many rows or batches to compare.
        hosts: How many hosts to split each batch among. It must divide the batches.
        processes: Also compute them in worker processes, which takes a second or two.

    Raises:
        AssertionError: Naming the first step and field that differ, and what to look for.
    """
    steps, hosts = arguments.integer("steps", steps, 1), arguments.integer("hosts", hosts, 1)

    def build() -> Node:
        if not isinstance(built := plan() if callable(plan) else plan, Plan):
            raise TypeError(f"check_plan takes a plan, not {reprlib.repr(built)}.")
        return node_of(built)

    if (first := build()).traits.is_live:
        raise AssertionError("A live input can be read only once. cache(path) it, and check that.")
    expected, states = _run(first, Threads(0), steps)
    if not expected:
        raise AssertionError("The plan has no items, so there is nothing to check.")
    compare = _Comparison(first, expected)
    compare(_run(first, Threads(0), steps)[0], "when the plan is iterated again", _IMPURE)
    for node in stages_of(first):
        if isinstance(node, IndexMapNode):
            _check_index_map(node.op)
        elif isinstance(node, SourceNode) and node.length:
            _check_fields(node)
    compare(
        _run(build(), Threads(0), steps)[0],
        "when the plan is built again",
        "Give every shuffle a fixed seed, and sort lists of files.",
    )
    for step in reversed(range(len(expected))):
        try:
            found, _ = _run(build(), Threads(0), min(2, steps - step), states[step])
        except StateError as error:
            raise AssertionError(f"The plan refuses its own state. {error}") from error
        compare(found, f"after a restore at step {step}", _IMPURE, step, 2)
    if hosts > 1 and first.can_share:
        _check_shares(build, hosts, steps, compare, states)
    compare(_run(build(), Threads(4), steps)[0], "on threads", "Share no file handle or buffer.")
    if processes:
        cure = "Workers import modules afresh: bind what a function needs in a closure."
        compare(_run(build(), Processes(2), steps)[0], "in worker processes", cure)


def check_source(source: Any, *, rows: int = 64, processes: bool = False) -> None:
    """Checks a `jf.Source`, or another object for `from_source`, as `check_plan` would.

    It reads about `rows` rows: the first, the last, and a sample of the others.
    """
    whole = from_source(source)
    for part in (whole, whole[::-1], whole.shuffle(0)):
        check_plan(part, steps=max(arguments.integer("rows", rows, 1) // 3, 1))
    if processes:
        check_plan(whole, steps=1, processes=True)


def _check_fields(source: SourceNode) -> None:
    """Checks that some rows are the same when they are read one by one, or a field at a time."""
    index = np.unique(np.linspace(0, min(source.length, 2**53) - 1, 5).astype(np.int64))

    def read(rows: Array, **options: Any) -> list[list[Array]]:
        with contextlib.closing(Context()) as context:
            request = Request.of(rows, context, locality=SCATTERED, **options)
            return list(map(columns.arrays, source.read(request)))

    try:
        together = read(index)
    except DataError:
        return  # a bad row that the plan may never reach
    apart = [read(row) for row in index[:, None]]
    for number, field in enumerate(source.schema.fields):
        name, expected = f"row{field.path} of {source.label}", together[number]
        if not all(map(_are_same, expected, (row[number][0] for row in apart))):
            raise AssertionError(
                f"{name} changes with the other rows that are read. Return the rows at the "
                f"indices, in their order. {_IMPURE}"
            )
        cure = "A host may want only some fields: return at least those, with the same values."
        try:
            (alone,) = read(index, columns=(number,))
        except Exception as error:
            raise AssertionError(f"{name} cannot be read alone ({error!r}). {cure}") from error
        if not all(map(_are_same, expected, alone)):
            raise AssertionError(f"{name} changes when it is read alone. {cure}")


def _check_index_map(op: IndexMap) -> None:
    """Checks the two things that an index map declares and the framework cannot work out."""
    index = np.arange(min(op.length(), _MOST_INDICES))
    orders = [op.upstream(index, np.full_like(index, epoch)) for epoch in (0, 1) if len(index)]
    if op.is_permutation and any(len(np.unique(order)) < len(index) for order in orders):
        raise AssertionError(
            f"{op.name} says that it is a permutation, but repeats a row, so an earlier shuffle "
            "would change its rows in each epoch. Remove is_permutation."
        )
    for name, option in options_of(op).items():
        if isinstance(option, int | np.ndarray):
            changed: dict[str, Any] = {name: option + 1}
            if dataclasses.replace(op, **changed).fingerprint() == op.fingerprint():
                raise AssertionError(
                    f"The fingerprint of {op.name} leaves out {name}, so another plan's state "
                    "would be accepted. Add it, or remove fingerprint() to cover every option."
                )


def _run(
    plan: Node, executor: Executor, steps: int, state: Any = None, share: Any = None
) -> tuple[list[_Item], list[Any]]:
    """Returns some items, and the state before each and after the last."""
    items, states = list[_Item](), []
    with Batches(plan).iterate(executor, share=share) as iterator:
        if state is not None:
            iterator.set_state(state)
        states.append(json.loads(json.dumps(iterator.get_state())))
        for item in itertools.islice(iterator, steps):
            items.append(list(map(_as_array, plan.schema.structure.flatten(item))))
            states.append(json.loads(json.dumps(iterator.get_state())))
    return items, states


def _as_array(leaf: Any) -> Array:
    return np.array(leaf, object if isinstance(leaf, str | bytes) else None)


def _check_shares(
    build: Callable[[], Node], hosts: int, steps: int, compare: "_Comparison", states: list[Any]
) -> None:
    """Checks that the hosts' rows and states join into those of the whole batches."""
    shares = (_run(build(), Threads(0), steps, share=(host, hosts)) for host in range(hosts))
    (parts, own_states), traits = zip(*shares, strict=True), build().traits
    joined = [
        [np.concatenate(leaves, traits.batch_axes - 1) for leaves in zip(*items, strict=True)]
        for items in zip(*parts, strict=False)
    ]
    # A share ends with its own lanes, which may be before or after the whole plan does.
    most = min(len(joined), len(states) - 1) if traits.ends_by_lane else None
    compare(joined[:most], f"when {hosts} hosts each read their rows", _IMPURE, most=most)
    for step, (whole, *own) in enumerate(zip(states, *own_states, strict=False)):
        if merge_states(own) != whole:
            raise AssertionError(f"The state of step {step} changes on {hosts} hosts. {_IMPURE}")


class _Comparison:
    """Compares the items of another run with the `expected` ones."""

    def __init__(self, plan: Node, expected: list[_Item]) -> None:
        noun = "batch" if plan.traits.batch_axes else "row"
        self._names = [noun + field.path for field in plan.schema.fields]
        self._expected = expected

    def __call__(
        self, found: Sequence[_Item], when: str, cure: str, start: int = 0, most: int | None = None
    ) -> None:
        expected = self._expected[start:][:most]
        for step, pair in enumerate(zip(expected, found, strict=False), start):
            for name, ours, theirs in zip(self._names, *pair, strict=True):
                if not _are_same(ours, theirs):
                    before, after = (np.array2string(a, threshold=12) for a in (ours, theirs))
                    raise AssertionError(
                        f"{name} of step {step} changes {when}. {cure}\n"
                        f"It was {before}\nand is {after}"
                    )
        if len(found) != len(expected):
            raise AssertionError(f"The number of items changes {when}. {cure}")


def _are_same(one: Array, other: Array) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return (
        bool(one.tolist() == other.tolist())
        if one.dtype.hasobject
        else one.tobytes() == other.tobytes()
    )
