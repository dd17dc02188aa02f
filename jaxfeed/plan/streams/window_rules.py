"""Sizes a window by the lengths of its rows, as the rule of its first stage asks."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxfeed.errors import WorkerError
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.block_op import WindowRule
from jaxfeed.plan.streams.intake import Intake
from jaxfeed.plan.streams.tables import Items, Table
from jaxfeed.plan.streams.window import Window
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.context import Context

if TYPE_CHECKING:
    from jaxfeed.plan.streams.window_node import WindowNode


def size_by_rule(
    stage: WindowNode, rule: WindowRule, intake: Intake, most: int, context: Context
) -> int:
    """Returns the rows of the next window: `most`, or as few as `rule` asks for."""
    lengths, count = [np.zeros((1, len(stage.parent.schema.fields)), np.int64)], 1
    error, runs = None, 0
    while True:
        intake.fill(count, most, is_greedy=True)
        for run in itertools.islice(intake.runs, runs, None):
            error = error or _measure(
                stage, run.items.cut(run.start, len(run.items)), context, lengths
            )
        runs, totals = len(intake.runs), np.concatenate(lengths).cumsum(axis=0)
        if (count := min(rule(totals), most)) < len(totals):
            return count
        if error is not None:  # it counts only now that the window reaches its row
            intake.has_ended, intake.error = True, error
            return intake.count + 1
        if intake.has_ended:
            return count


def _measure(
    stage: WindowNode, items: Items, context: Context, lengths: list[Array]
) -> Exception | None:
    """Appends the rows' lengths, up to the first row that fails, and returns that row's error."""
    try:
        lengths.append(_lengths(stage, items, context))
    except Exception as error:
        context.check_open()
        if len(items) == 1 or isinstance(error, WorkerError):
            return error
        halves = items.cut(0, middle := len(items) // 2), items.cut(middle, len(items))
        errors = (_measure(stage, half, context, lengths) for half in halves)
        return next(filter(None, errors), error)
    return None


def _lengths(stage: WindowNode, items: Items, context: Context) -> Array:
    if isinstance(items, Table) and all(isinstance(column, Ragged) for column in items.columns):
        return np.array([cast(Ragged, column).lengths for column in items.columns]).T
    request, fields = Window.of(stage.parent, items).request(context), stage.parent.schema.fields
    return np.stack(measuring.lengths(stage.rows, request, range(len(fields))), axis=1)
