"""Checks of your own sources and plans, for unit tests. They need neither JAX nor a second host."""

from __future__ import annotations

import itertools
import json
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.share import Share
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.api.sources import from_source
from jaxfeed.errors import StateError
from jaxfeed.execution.executors import Executor, Processes, Threads
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.plan.stage import Stage
from jaxfeed.rows.spec import Array

__all__ = ["check_plan", "check_source"]

_Item = list[Array]  # its leaves

_IMPURE = (
    "A function or a source is not pure: take randomness from random_map's generator, and keep "
    "nothing from one row to the next."
)


def check_plan(
    plan: Plan | Callable[[], Plan], *, steps: int = 16, hosts: int = 2, processes: bool = False
) -> None:
    """Checks that a plan's first items are the same however they come to be computed.

    They are computed again: on threads, after a restore at each
    step, and a host's share at a time.

    Args:
        plan: A plan or, better, a function that builds it, which is then called afresh each time.
        steps: How many rows or batches to compare.
        hosts: How many hosts to split each batch among. It must divide the batches.
        processes: Also compute them in worker processes, which takes a second or two.

    Raises:
        AssertionError: Naming the first step and field that differ, and what to look for.
    """
    steps, hosts = arguments.integer("steps", steps, 1), arguments.integer("hosts", hosts, 1)

    def build() -> Stage:
        if not isinstance(built := plan() if callable(plan) else plan, Plan):
            raise TypeError(f"check_plan takes a plan, not {reprlib.repr(built)}.")
        return node_of(built)

    if (first := build()).is_live:
        raise AssertionError("A live input can be read only once. cache(path) it, and check that.")
    expected, states = _run(first, Threads(0), steps)
    if not expected:
        raise AssertionError("The plan has no items, so there is nothing to check.")
    compare = _Comparison(first, expected)
    compare(_run(first, Threads(0), steps)[0], "when the plan is iterated again", _IMPURE)
    compare(
        _run(build(), Threads(0), steps)[0],
        "when the plan is built again",
        "Give every shuffle a fixed seed, and sort lists of files.",
    )
    compare(_run(build(), Threads(4), steps)[0], "on threads", "Share no file handle or buffer.")
    if processes:
        cure = "Workers import modules afresh: bind what a function needs in a closure."
        compare(_run(build(), Processes(2), steps)[0], "in worker processes", cure)
    for step in reversed(range(len(expected))):
        try:
            found, _ = _run(build(), Threads(0), min(2, steps - step), states[step])
        except StateError as error:
            raise AssertionError(f"The plan refuses its own state. {error}") from error
        compare(found, f"after a restore at step {step}", _IMPURE, step, 2)
    if hosts > 1 and first.can_share:
        compare(_joined(build, hosts, steps), f"when {hosts} hosts each read their rows", _IMPURE)


def check_source(source: Any, *, rows: int = 64, processes: bool = False) -> None:
    """Checks an object for `from_source`: its first and last rows, and a sample of the others."""
    whole = from_source(source)
    for part in (whole, whole[::-1], whole.shuffle(0)):
        check_plan(part, steps=max(arguments.integer("rows", rows, 1) // 3, 1))
    if processes:
        check_plan(whole, steps=1, processes=True)


def _run(
    plan: Stage, executor: Executor, steps: int, state: Any = None, share: Share | None = None
) -> tuple[list[_Item], list[Any]]:
    """Returns some items, and the state before each."""
    items, states = list[_Item](), []
    shares = None if share is None else (share,) * len(plan.schema.fields)
    with Iterator(plan, executor, shares) as iterator:
        if state is not None:
            iterator.set_state(state)
        states.append(json.loads(json.dumps(iterator.get_state())))
        for item in itertools.islice(iterator, steps):
            items.append(list(map(_as_array, plan.schema.structure.flatten(item))))
            states.append(json.loads(json.dumps(iterator.get_state())))
    return items, states


def _as_array(leaf: Any) -> Array:
    return np.array(leaf, object if isinstance(leaf, str | bytes) else None)


def _joined(build: Callable[[], Stage], hosts: int, steps: int) -> list[_Item]:
    shares = (Share.of(hosts, [host]) for host in range(hosts))
    parts = [_run(build(), Threads(0), steps, share=share)[0] for share in shares]
    axis = build().batch_axes - 1
    return [
        [np.concatenate(leaves, axis) for leaves in zip(*items, strict=True)]
        for items in zip(*parts, strict=False)
    ]


class _Comparison:
    def __init__(self, plan: Stage, expected: list[_Item]) -> None:
        noun = "batch" if plan.batch_axes else "row"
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
