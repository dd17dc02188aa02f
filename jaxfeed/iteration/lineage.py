"""Finds the source rows that make up one item of a plan."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import SpecError, StateError
from jaxfeed.iteration import states, stream_reader
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.handover import Recipes
from jaxfeed.plan.request import Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams.chain import Output, describe_place
from jaxfeed.plan.streams.cursor import Tally, Traversal
from jaxfeed.plan.streams.tables import Deferred, Items
from jaxfeed.plan.streams.windows import open_cursor
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.executors import Threads


def source_rows(plan: Node, step: int | None, state: Any = None) -> list[tuple[Node, str]]:
    """Returns `(source, row name)` for each row. A Stream is skipped to the step from `state`."""
    if plan.traits.is_live:
        raise SpecError("A live input's rows have no place to name. cache(path) it first.")
    try:
        plan, start, position = (plan, 0, None) if state is None else states.load(plan, state)
    except StateError as error:
        error.add_note("jaxfeed: to name the rows of a step, use the plan that saved the state.")
        raise
    step = start if step is None else arguments.integer("step", step, 0)
    if step < start and not plan.random_access:
        raise SpecError(f"The state is at step {start}, after step {step}. Pass an earlier state.")
    run = Run(Threads(), plan)
    run.context.spread = None  # the tracer records rows in the order in which they are read
    try:
        if plan.random_access:
            if step >= plan.length:
                raise _past_the_end(step, plan.length)
            return list(_origins(plan, Request.of([step], run.context)))
        passed, position, _ = stream_reader.skip(plan, position, run, step - start)
        tracer = _Tracer()
        traversal = Traversal(run, Tally(), defers=True, trace=tracer.traced, history=Recipes())
        traversal = traversal.replace(whole_shards=bool(position and position.whole_shards))
        cursor = open_cursor(plan, traversal, position and position.root)
        if start + passed < step or not cursor.ready(1):
            raise _past_the_end(step, start + passed)
        cursor.take(1).read(Request.of([0], run.context, window=tracer))
        return tracer.source_rows
    finally:
        run.close(lifetime.deadline())


def _past_the_end(step: int, count: int) -> SpecError:
    return SpecError(f"There is no step {step}: the plan has {count}, counted from 0.")


def _origins(node: Node, request: Request) -> Iterator[tuple[Node, str]]:
    for route in (routes := node.routes(request)):
        yield from _origins(route.parent, route.request)
    for row in () if routes else range(len(request)):
        yield node, node.origin(request.select(np.array([row])))


class _Tracer:
    """Wraps each window's output. A read with the tracer as its `window` records its sources."""

    def __init__(self) -> None:
        self.source_rows: list[tuple[Node, str]] = []

    def traced(
        self,
        base: Node,
        source: Request | None,
        table: Items | None,
        outputs: list[Output],
        made: Items,
    ) -> Items:
        def read(request: Request) -> list[Column]:
            if request.window is self:
                rows = request.index.tolist()
                for output in reversed(outputs):
                    rows = list(dict.fromkeys(itertools.chain(*map(output.inputs_of, rows))))
                if source is None:  # the rows come straight from shards
                    places = cast(Array, made.places)[rows].tolist()
                    self.source_rows += [(base, str(describe_place(base, *at))) for at in places]
                elif table is not None:
                    table.read(Request.of(rows, request.context, window=self))
                else:
                    self.source_rows += _origins(base, source.select(np.array(rows)))
                request = request.replace(window=None)
            return made.read(request)

        return Deferred.of(read, len(made), made, places=made.places) if len(made) else made
