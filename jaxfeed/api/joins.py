"""The functions that join plans. Datasets give a Dataset; any Stream among them gives a Stream."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from jaxfeed import arguments
from jaxfeed.algorithms import mixing
from jaxfeed.api.dataset import Dataset, Rows, Stream
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.errors import SpecError
from jaxfeed.plan import joins
from jaxfeed.plan.node import Node
from jaxfeed.rows import tree
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.streams import joins as stream_joins
from jaxfeed.streams import sequence

R = TypeVar("R", bound=Rows)


def concatenate(parts: Iterable[R]) -> R:
    """Returns all rows of each part in turn.

    The parts must have the same structure and dtypes. Axes on which they differ become free.
    """
    nodes = _nodes(parts, "concatenate")
    for number, node in enumerate(nodes[:-1]):
        if node.length == ENDLESS:
            warnings.warn(
                f"concatenate: part {number} is endless, so the parts after it are never reached. "
                "Bound it with take(n), or use mix.",
                stacklevel=2,
            )
            break
    joins.check_parts(nodes, "concatenate")
    joined: R = _join(joins.Concatenate.of, sequence.Concatenate.of, nodes)
    return joined


def mix(
    parts: Iterable[R],
    weights: Iterable[float] | Mapping[int, Iterable[float]],
    seed: int = 0,
    on_exhausted: str = "stop",
) -> R:
    """Interleaves parts in exact proportions, keeping each part's rows in order.

    Args:
        parts: Have the same structure and dtypes.
        weights: A share of the rows for each part, or a schedule, `{start_row: weights}`. Saved
            state stays valid when a phase that it has not reached is added.
        seed: Decides the pattern in which the parts take turns.
        on_exhausted: `"stop"` ends the mix when a part has no row for its turn. `"continue"`
            goes on with the others, so every row appears once.
    """
    nodes = _nodes(parts, "mix")
    schedule = mixing.Schedule.of(weights, len(nodes), seed, on_exhausted)
    joins.check_parts(nodes, "mix")
    joined: R = _join(joins.Mix, stream_joins.Mix, nodes, schedule)
    return joined


def interleave(parts: Iterable[R], cycle_length: int, block_length: int = 1) -> R:
    """Reads `cycle_length` parts at a time, taking `block_length` rows from each in turn.

    A part that ends gives its place to the next. The order is that of tf.data's `interleave`.
    """
    nodes = _nodes(parts, "interleave")
    cycle = arguments.integer("cycle_length", cycle_length, 1)
    block = arguments.integer("block_length", block_length, 1)
    joins.check_parts(nodes, "interleave")
    joined: R = _join(joins.Interleave, stream_joins.Interleave, nodes, cycle, block)
    return joined


def zip(tree_of_parts: Any) -> Any:
    """Returns rows shaped like `tree_of_parts`, each holding one row of every part.

    The finite parts must be equally long. A list of parts counts as a tuple.
    """
    if isinstance(tree_of_parts, list):
        tree_of_parts = tuple(tree_of_parts)
    structure, parts = tree.flatten(tree_of_parts)
    nodes = _nodes(parts, "zip")
    joins.zipped_length(structure, [node.length for node in nodes])
    return _join(joins.Zip, stream_joins.Zip, nodes, structure)


def _join(indexed: Any, in_order: Any, nodes: tuple[Any, ...], *options: Any) -> Any:
    if all(isinstance(node, Node) for node in nodes):
        return Dataset(indexed(nodes, *options))
    return Stream(in_order(nodes, *options))


def _nodes(parts: Any, join: str) -> tuple[Any, ...]:
    if isinstance(parts, Plan | Mapping) or not isinstance(parts, Iterable):
        raise TypeError(f"{join} takes a list of parts, not {parts!r}. Write {join}([a, b]).")
    parts = list(parts)
    if not parts:
        raise SpecError(f"{join} was given no parts. Pass at least one.")
    for number, part in enumerate(parts):
        if not isinstance(part, Rows):
            raise TypeError(
                f"{join}: part {number} is a {type(part).__name__}, not a Dataset or a Stream. "
                "Join before batching, and wrap arrays with jf.from_arrays."
            )
    return tuple(map(node_of, parts))
