"""Lets the hosts' planners combine a few numbers, through the key-value store."""

import collections
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.run import Run

_WAKE_MILLISECONDS = 200
_MOST_REMEMBERED = 1 << 14


class StoreExchange:
    """Implements `Exchange`. The first host gathers the numbers, and tells the others the result.

    It has no deadline, since a host's planner may be far ahead of a training loop that is busy.
    Results are remembered, for a host that plans the same windows again after an error or a skip.
    A result that starts with a number other than 0 is a failure, which is tried anew.
    """

    def __init__(self, store: Any, prefix: str, processes: Sequence[int], plan: Node) -> None:
        self._store, self._prefix, self._processes = store, prefix, processes
        self._numbers = {stage: number for number, stage in enumerate(stages_of(plan))}
        self._results: collections.OrderedDict[str, list[int]] = collections.OrderedDict()
        self._gathered: dict[int, list[int]] = {}  # for the exchange that is under way
        self._count = 0  # of those that are over

    def greatest(self, run: Run, stage: Node, name: str, own: list[int]) -> list[int] | None:
        if (name := f"{self._numbers[stage]}-{name}") in self._results:
            return own if own[0] else self._results[name]
        (leader, *others), process = self._processes, jax.process_index()
        if process != leader and not self._gathered:
            self._store.key_value_set(self._key(self._count, process), json.dumps(own))
        self._gathered[process] = own
        for other in others if process == leader else [leader]:
            if other not in self._gathered:
                if (theirs := self._fetched(run, self._key(self._count, other))) is None:
                    return None
                self._gathered[other] = theirs
        result: list[int] = np.max(list(self._gathered.values()), axis=0).tolist()
        if process == leader:  # the others have all read its last result by now
            self._store.key_value_set(self._key(self._count, leader), json.dumps(result))
            self._store.key_value_delete(self._key(self._count - 1, leader))
            for other in others:
                self._store.key_value_delete(self._key(self._count, other))
        self._gathered, self._count = {}, self._count + 1
        if not result[0]:
            self._results[name] = result
        if len(self._results) > _MOST_REMEMBERED:
            self._results.popitem(last=False)
        return result

    def _key(self, number: int, process: int) -> str:
        return f"{self._prefix}-exchange-{number}-{process}"

    def _fetched(self, run: Run, key: str) -> Any:
        while True:
            run.context.check_open()
            try:
                if run.may_wait:
                    return json.loads(self._store.blocking_key_value_get(key, _WAKE_MILLISECONDS))
                return json.loads(self._store.key_value_try_get(key))
            except jax.errors.JaxRuntimeError as error:
                if not str(error).startswith(("DEADLINE_EXCEEDED", "NOT_FOUND")):
                    raise
                if not run.may_wait:
                    return None
