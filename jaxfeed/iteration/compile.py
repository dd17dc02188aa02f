"""The one step from a plan to what runs: it decides how the plan is read, and opens its run."""

from typing import Any

from jaxfeed.iteration.reader import Finish, Reader
from jaxfeed.iteration.stream_reader import DeferredUnits, Shares, StreamReader
from jaxfeed.iteration.units import IndexedUnits, UnitReader
from jaxfeed.plan.node import Node, function_of
from jaxfeed.plan.run import Exchange, Run
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.arena import Arena
from jaxfeed.runtime.executors import Executor
from jaxfeed.runtime.totals import Totals


def compile_plan(
    plan: Node,
    start: tuple[int, Any],
    shares: Shares,
    executor: Executor,
    finish: Finish,
    destination: Arena | None,
    totals: Totals,
    exchange: Exchange | None,
) -> Reader:
    """Returns the reader of a plan's items. Nothing is read until it is asked.

    A Dataset is read in units, each a job. So is a Stream whose rows are deferred, with a thread
    to plan their order. Any other Stream is computed a window at a time.

    Args:
        start: The step to start at and, for a Stream, its position.
        shares: The rows of each batch that this host holds, if not all.
        destination: The memory to write items to, if not the run's own.
    """
    (step, position), defers = start, _defers(plan, shares)
    run = Run(executor, plan, destination, totals, defers and executor.n != 0, exchange)

    def deferring() -> Reader:
        return UnitReader(DeferredUnits(plan, position, run, shares), run, finish, shares, plan)

    try:
        if plan.random_access:
            return UnitReader(IndexedUnits(plan, step), run, finish, shares, plan)
        if defers:
            return deferring()
        is_resumed = position is not None and not plan.traits.is_live
        return StreamReader(plan, position, run, finish, deferring if is_resumed else None)
    except BaseException:
        run.close(lifetime.deadline())
        raise


def _defers(plan: Node, shares: Shares) -> bool:
    """Whether a Stream's order is planned first, and each row is computed only for its batch.

    That lets a host compute only its own rows. With no such gain, whole windows are quicker.
    """
    if plan.random_access or shares is not None or plan.traits.lanes:
        return not plan.random_access
    return not plan.traits.is_live and _buckets_by_declared_lengths(plan)


def _buckets_by_declared_lengths(node: Node, is_bucketed: bool = False) -> bool:
    """Whether a `bucket` can sort its window by `lengths_from=`, and compute a batch at a time."""
    function = function_of(node)
    if is_bucketed and function is not None and function.lengths_from is not None:
        return True
    is_bucketed |= node.name == "bucket" and node.can_share
    return any(_buckets_by_declared_lengths(parent, is_bucketed) for parent in node.parents)
