"""What a run will take from each part of its mixes, worked out from samples before it starts."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed.iteration.epochs import Epochs, is_pack, rows_in_a_pass, rows_used
from jaxfeed.plan.node import Node, function_of, stages_of
from jaxfeed.plan.recipes.outline import part_names
from jaxfeed.plan.recipes.places import Place
from jaxfeed.plan.recipes.taken import named_parts
from jaxfeed.plan.relay import Relay
from jaxfeed.plan.request import Request
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams import tables
from jaxfeed.plan.streams.cursor import Cursor, Tally, Traversal
from jaxfeed.plan.streams.shard_node import ShardNode
from jaxfeed.plan.streams.window import Window
from jaxfeed.plan.streams.window_node import WindowRows, chain_of
from jaxfeed.plan.streams.windows import gather, open_cursor
from jaxfeed.rows import columns
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Threads

_SAMPLED_ROWS = 2000


class Taken(NamedTuple):
    """What one part gives. `epochs` is `None` if the size of a pass cannot be estimated."""

    rows: float
    epochs: float | None


def forecast(plan: Node, steps: int) -> dict[tuple[str, ...], Taken]:
    """Returns what each named part, by its path, gives to the first `steps` items."""
    found: dict[tuple[str, ...], Taken] = {}

    def passes(node: Node, items: float, lanes: int, path: tuple[str, ...]) -> float | None:
        """`items` are those of one lane."""
        if node.random_access and not node.traits.has_named_mix and not node.traits.batch_axes:
            return items * lanes / max(rows_in_a_pass(node), 1)
        if node.own_traits.has_shards:
            return _passes_over(cast(ShardNode, node), items * lanes)
        if not node.parents:
            return None
        if (chain := chain_of(node)) and any(stage.own_traits.reshapes for stage in chain.stages):
            return passes(chain.base, items * _rows_per_item(node), lanes, path)
        if node.own_traits.lanes_agree:
            count = node.own_traits.lanes
            return passes(node.parents[0], items * _rows_per_batch(node) / count, count, path)
        if grouping := getattr(node.op or node, "grouping", None):
            lanes *= (count := node.own_traits.lanes or 1)
            return passes(node.parents[0], grouping.rows_before(round(items)) / count, lanes, path)
        ahead = node.ahead_by_part(None, None, items) if isinstance(node, Relay) else [items]
        names, known = part_names(node), []
        for number, (parent, rows) in enumerate(zip(node.parents, ahead, strict=True)):
            own = (*path, names[number]) if names else path
            known.append(epochs := passes(parent, rows, lanes, own))
            if names:
                found[own] = Taken(rows * lanes, epochs)
        return None if None in known else statistics.fmean(cast(list[float], known))

    whole = passes(plan, steps, 1, ())
    return found or {(): Taken(steps, whole)}


def rows_as_packed_now(plan: Node, position: Any) -> dict[tuple[str, ...], float]:
    """Returns the rows that each packed part would have given at its present length."""
    packed = Epochs(plan, position, None).packed
    return {
        path: packed[path] / _rows_per_item(next(filter(is_pack, reversed(stages_of(part)))))
        for path, part in named_parts(plan, ())
        if path in packed and any(map(is_pack, stages_of(part)))
    }


def _passes_over(node: ShardNode, rows: float) -> float | None:
    size = sum(size for shard, size in enumerate(node.op.sizes()) if shard not in node.excluded)
    return rows / (size * rate) if (rate := node.rows_per_size) and size else None


@contextlib.contextmanager
def _from_the_start(node: Node) -> Iterator[Cursor]:
    run = Run(Threads(), node)
    try:
        yield open_cursor(node, Traversal(run, Tally(), defers=True), None)
    finally:
        run.close(lifetime.deadline())


def _rows_per_item(node: Node) -> float:
    """Returns how many input rows make one item of a chain, judging by its first windows."""
    items, rows = 0, 0
    with _from_the_start(node) as cursor:
        while rows < _SAMPLED_ROWS and (ready := cursor.ready(_SAMPLED_ROWS)):
            items += len(cursor.take(ready))
            place = Place.of(node, cursor.position, None)
            rows = place.first_row + rows_used(place)
    return rows / items if items else 1


def _rows_per_batch(buckets: Any) -> float:
    """Returns the mean size of the batches in the first window of a `bucket` in lanes."""
    count = 0
    with _from_the_start(buckets) as cursor:
        while (not count or cursor.position.offset) and cursor.ready(1):
            count += len(cursor.take(1))
    return float(buckets.window / max(count, 1))


def tokens_per_row(plan: Node, part: Node) -> float | None:
    """Returns the mean number of tokens in a sample of a part's rows, without any padding.

    If its rows are still text, the maps that follow the mix are applied to the sample.
    """
    children = {parent: stage for stage in stages_of(plan) for parent in stage.parents}
    rows, after = part, children[part]
    while (number := _tokens_field(rows)) is None:
        if (after := children.get(after, plan)) is plan or not function_of(after):
            return None
        rows = after.with_parents([rows])
    sampled = rows if rows.random_access else WindowRows(rows)
    with contextlib.closing(Context()) as context:
        for request in _sample(rows, sampled, context):
            column: Any = sampled.read(request)[number]
            is_packed = rows.schema.fields[number].path.endswith('_segment_ids"]')
            tokens = np.count_nonzero(column) if is_packed else columns.lengths(column).sum()
            return float(tokens / len(column))
    return None


def _sample(rows: Node, sampled: Node, context: Context) -> Iterator[Request]:
    """`first_items` cuts windows short, which would leave a pack's long rows mostly empty."""
    count = _SAMPLED_ROWS // 4
    if rows.random_access or rows.traits.is_live or not any(map(is_pack, stages_of(rows))):
        yield from sampled.first_items(context, count, count)
        return
    with _from_the_start(rows) as cursor:
        if gather(cursor, count, taken := list[tables.Items]()):
            yield Window.of(rows, tables.joined(taken, np.empty)).request(context)


def _tokens_field(rows: Node) -> int | None:
    """Returns the field that tells how many tokens a row has: segment ids, if there are any."""
    fields = rows.schema.fields
    sequences = [
        n
        for n, f in enumerate(fields)
        if len(f.spec.shape or ()) == 1 and f.spec.storage.kind in "iu"
    ]
    ranked = sorted(
        sequences,
        key=lambda n: ("_segment_ids" not in fields[n].path, "tokens" not in fields[n].path),
    )
    return next(iter(ranked), None)
