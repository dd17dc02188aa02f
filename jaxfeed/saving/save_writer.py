"""`save`: cuts a plan's first epoch into tasks, and computes the shards that are not there yet.

The tasks depend on the plan alone, so any number of processes can share them without talking.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.errors import DataError, SpecError
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.contracts.operation import DIGESTS
from jaxfeed.plan.node import Node, stages_of, varies
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Tally, Traversal
from jaxfeed.plan.streams.positions import parse_position, position_text
from jaxfeed.plan.streams.tables import Items
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.plan.streams.windows import FALLBACK_WINDOW, open_cursor
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import dtype_name
from jaxfeed.runtime import cores, lifetime
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Executor, Threads
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.saving import cache, identity, save_format
from jaxfeed.saving.load import Saved, by_task, finished_shards, is_done, read_plan
from jaxfeed.storage import stores
from jaxfeed.storage.folders import Folder
from jaxfeed.storage.progress import progress

SHARD_BYTES = 1 << 26
# A Dataset's tasks. They decide which rows each file holds, so changing them needs a new version.
_FEWEST_TASKS, _FEWEST_ROWS, _MOST_ROWS = 64, 64, 1 << 16


class _Task(NamedTuple):
    """The rows of `node`, or of one lane of it, that follow the shards already `done`."""

    number: int
    node: Node
    lane: Lane | None = None
    done: Sequence[Any] = ()


def save(
    plan: Node, folder: Folder, executor: Executor, part: Any, overwrite: bool, version: str | None
) -> int:
    """Returns how many rows this call has written."""
    if plan.length == ENDLESS:
        raise SpecError("save needs a plan that ends, but this one does not. Save, then repeat.")
    identity.check_storable(plan.schema, "save")
    count, task_of = _tasks(plan)
    index, parts = (0, 1) if part is None else _checked_part(plan, part, overwrite)
    if overwrite:
        _check_not_own_input(plan, folder)
        folder.delete([save_format.PLAN])  # first, so that a kill leaves nothing that would load
        folder.delete(list(filter(save_format.OWN_FILE.fullmatch, folder.sizes())))
    described, sizes = _begin(plan, folder, count, version)

    def with_progress(number: int) -> _Task:
        done = finished_shards(folder, sizes, number, described["identity"])
        return task_of(number)._replace(
            done=done if is_done(done) or not plan.traits.is_live else ()
        )

    own = thread_map(with_progress, range(index, count, parts), stores.CONNECTIONS)
    written = 0
    if left := [task for task in own if not is_done(task.done)]:
        stale = tuple(f".{save_format.stem(task.number, len(task.done))}." for task in left)
        folder.delete([name for name in sizes if name.startswith(stale)])  # a killed run's
        if plan.traits.is_live:  # it starts afresh, and might give other rows this time
            folder.delete([name for name in sizes if re.fullmatch(r"shard-[\d-]+\.json", name)])
        written = _compute(plan, left, folder, described["identity"], executor)
    _list_all_shards(folder, described, is_changed=bool(left))
    return written


def _check_not_own_input(plan: Node, folder: Folder) -> None:
    for stage in stages_of(plan):
        if isinstance(source := stage.op, Saved):
            paths = {os.path.dirname(shard.file.path) for shard in source.shards}
            if os.path.realpath(folder.path) in map(os.path.realpath, paths):
                raise SpecError(
                    f"The plan loads its rows from {folder.path!r}, so overwrite=True would delete "
                    "them before they are read. Save to another path."
                )


def _tasks(plan: Node) -> tuple[int, Callable[[int], _Task]]:
    if plan.random_access:
        rows = min(max(-(-plan.length // _FEWEST_TASKS), _FEWEST_ROWS), _MOST_ROWS)
        return -(-plan.length // rows), lambda n: _Task(n, Slice(plan, n * rows, (n + 1) * rows))
    if count := _independent_shards(plan):
        return count, lambda n: _Task(n, plan, Lane(n, count))
    return 1, lambda n: _Task(n, plan)


def _independent_shards(node: Node) -> int | None:
    """Returns the number of shards, if each gives the same rows when it is read alone."""
    while (
        (chain := chain_of(node))
        and chain.stages
        and chain.is_row_wise
        and not node.traits.random_stages
    ):
        node = chain.base
    return node.op.shard_count() if node.own_traits.has_shards else None


def _checked_part(plan: Node, part: Any, overwrite: bool) -> tuple[int, int]:
    if not isinstance(part, Sequence) or len(part) != 2:
        raise SpecError(f"part is {part!r}. Give (index, count), such as (0, 8).")
    index = arguments.integer("part's index", part[0], 0)
    count = arguments.integer("part's count", part[1], 1)
    if index >= count:
        raise SpecError(f"part is {part!r}, but parts count from 0, so the last is {count - 1}.")
    if overwrite:
        raise SpecError(
            "part= excludes overwrite=True, since each part would delete the others' work. Delete "
            "the old save first, or choose another path."
        )
    if not (plan.random_access or _independent_shards(plan)):
        raise SpecError(
            "part= needs a Dataset, or a streaming source followed only by map, filter and "
            "flat_map. Save that much in parts, and apply the rest to jf.load; or omit part=."
        )
    return index, count


def _begin(
    plan: Node, folder: Folder, tasks: int, version: str | None
) -> tuple[dict[str, Any], dict[str, int]]:
    """Describes the plan in the folder, or checks the description that is there."""
    digests = plan.digests(ENDLESS) | ({"data": None} if varies(plan) else {})
    keys, bound = identity.value_keys(plan, True), identity.bound_hashes(plan, "save", version)
    ours = {
        "version": save_format.FORMAT_VERSION,
        "identity": identity.hashed([digests, keys, bound]),
        "digests": digests,
        "bound": bound,
        "tasks": tasks,
        "counts": plan.left_out(),
        "structure": cache.describe_structure(plan.schema.structure),
        "columns": [
            {"shape": f.spec.shape, "dtype": dtype_name(f.spec.dtype), "guessed": f.is_inferred}
            for f in plan.schema.fields
        ],
    } | ({"labels": plan.traits.labels} if plan.traits.labels else {})
    if save_format.PLAN not in (sizes := folder.sizes()):
        folder.write(save_format.PLAN, save_format.sealed(ours))
        return ours, sizes
    changed = identity.changes((theirs := read_plan(folder, sizes))["bound"], bound)
    if changed or theirs["identity"] != identity.hashed(
        [digests, keys, bound] if identity.INPUTS in theirs["bound"] else [digests, keys]
    ):
        differing = [DIGESTS[name] for name in DIGESTS if theirs["digests"][name] != digests[name]]
        differing = differing or changed[:5]
        raise SpecError(
            f"{folder.path!r} holds another plan, which differs in "
            f"{'; and in '.join(differing) or 'the code of a function, or an option'}. Choose "
            "another path, or pass overwrite=True. If machines have their own copies of the input, "
            "give all parts one version= from the start."
        )
    return theirs, sizes


def _compute(plan: Node, tasks: list[_Task], folder: Folder, key: str, executor: Executor) -> int:
    """Runs whole tasks in parallel or, if there is only one, the windows within it."""
    if len(tasks) == 1:
        with progress("save", tasks[0].node.length, "row") as advance:
            return _write_task(tasks[0], folder, key, executor, Context(), advance)
    workers = cores.usable() if executor.n is None else executor.n
    run = Run(dataclasses.replace(executor, n=workers), plan)
    alone = Threads(0, memory=executor.memory // max(workers, 1))

    def job(task: _Task) -> Any:
        arguments = task, folder, key, alone, run.context
        return run.context.call(
            lambda: save_format.stem(task.number, len(task.done)), _write_task, *arguments
        )

    written = 0
    try:
        with progress("save", len(tasks), "task") as advance:
            for each in [run.pool.submit(functools.partial(job, task), 0) for task in tasks]:
                written += run.pool.collect(each)
                advance(1)
    finally:
        run.close(lifetime.deadline())
    return written


def _write_task(
    task: _Task,
    folder: Folder,
    key: str,
    executor: Executor,
    outer: Context,
    advance: Callable[[int], None] | None = None,
) -> int:
    run, node, tally, written = Run(executor, task.node), task.node, Tally(), 0
    position = parse_position(node, json.loads(task.done[-1]["position"])) if task.done else None
    traversal = Traversal(run, tally, lane=task.lane, merges=False, whole_shards=True)
    try:
        cursor = open_cursor(node, traversal, position)
        for number in itertools.count(len(task.done)):
            held, nbytes = list[Items](), 0
            while (ready := cursor.ready(FALLBACK_WINDOW)) and nbytes < SHARD_BYTES:
                outer.check_open()
                held.append(cursor.take(ready))
                nbytes += held[-1].nbytes()
                if advance:
                    advance(ready)
            shard: dict[str, Any] = {"name": save_format.stem(task.number, number), "rows": 0}
            _check_still_ours(folder, key)
            if held:
                rows, held = tables.values(tables.joined(held, np.empty)), []
                data, described = save_format.encode(node.schema, rows)
                folder.write(f"{shard['name']}.npz", data)
                shard |= described
                del rows, data
            shard |= {"identity": key, "is_last": not ready, "counts": +tally.drain().counts}
            shard["position"] = position_text(
                cursor.position if ready and not node.traits.is_live else None
            )
            folder.write(f"{shard['name']}.json", save_format.sealed(shard))
            written += shard["rows"]
            if not ready:
                break
    finally:
        run.close(lifetime.deadline())
    return written


def _check_still_ours(folder: Folder, key: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if key.encode() in folder.head(save_format.PLAN, 64):  # only the version comes before it
            return
    raise DataError(
        f"Another save has replaced this one in {folder.path!r} while it ran. Give each a path."
    )


def _list_all_shards(folder: Folder, plan: dict[str, Any], is_changed: bool) -> None:
    """If every task is done, writes one file that spares `load` a request for each shard."""
    sizes = folder.sizes()
    have_begun = all(f"{save_format.stem(task, 0)}.json" in sizes for task in range(plan["tasks"]))
    is_due = have_begun and (is_changed or save_format.ALL_SHARDS not in sizes)
    if is_due and all(map(is_done, tasks := by_task(folder, sizes, plan))):
        shards = list(itertools.chain.from_iterable(tasks))
        listed = {"identity": plan["identity"], "shards": shards}
        folder.write(save_format.ALL_SHARDS, save_format.sealed(listed))
