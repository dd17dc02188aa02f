"""The functions that join plans. Datasets give a Dataset; any Stream among them gives a Stream."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, overload

from jaxfeed import arguments
from jaxfeed.algorithms import mixing
from jaxfeed.api.batches import Batches
from jaxfeed.api.dataset import Dataset, Rows, Stream
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.api.types import OnExhausted, Weights
from jaxfeed.errors import SpecError
from jaxfeed.ops.concatenate import Concatenate
from jaxfeed.ops.interleave import Interleave
from jaxfeed.ops.join import check_parts
from jaxfeed.ops.label import Label
from jaxfeed.ops.mix import Mix
from jaxfeed.ops.zip import Zip
from jaxfeed.plan.node import Node
from jaxfeed.plan.row_node import row_node
from jaxfeed.rows import tree
from jaxfeed.rows.indices import ENDLESS

_DatasetTree: TypeAlias = "Dataset | Sequence[_DatasetTree] | Mapping[Any, _DatasetTree]"
_RowsTree: TypeAlias = "Rows | Sequence[_RowsTree] | Mapping[Any, _RowsTree]"


@overload
def concatenate(parts: Iterable[Dataset]) -> Dataset: ...  # type: ignore[overload-overlap]
@overload
def concatenate(parts: Iterable[Rows]) -> Stream: ...
def concatenate(parts: Iterable[Rows]) -> Rows:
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
    check_parts(nodes, "concatenate")
    return _plan_of(Concatenate.of(nodes))


@overload
def mix(  # type: ignore[overload-overlap]
    parts: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Weights,
    seed: int = 0,
    on_exhausted: OnExhausted | None = None,
    *,
    label: str | None = None,
) -> Dataset: ...
@overload
def mix(
    parts: Iterable[Batches] | Mapping[str, Batches],
    weights: Weights,
    seed: int = 0,
    on_exhausted: OnExhausted | None = None,
) -> Batches: ...
@overload
def mix(
    parts: Iterable[Rows] | Mapping[str, Rows],
    weights: Weights,
    seed: int = 0,
    on_exhausted: OnExhausted | None = None,
    *,
    label: str | None = None,
) -> Stream: ...
def mix(
    parts: Iterable[Plan] | Mapping[str, Plan],
    weights: Weights,
    seed: int = 0,
    on_exhausted: OnExhausted | None = None,
    *,
    label: str | None = None,
) -> Plan:
    """Interleaves parts in exact proportions, keeping each part's rows in order.

    The parts may also all be `Batches`, each with its own shapes, batch size and lanes. Every batch
    then comes whole from one part, and weights count batches.

    Args:
        parts: Datasets or Streams, all with the same structure and dtypes. Give them as a dict to
            name them: you can then add and drop parts at a checkpoint, and `stats()` counts each.
        weights: A proportion of the rows for each part, as a list or by name, or a schedule,
            `{start_row: weights}`. Saved state stays valid if you add a phase that the run has not
            reached.
        seed: Decides the pattern in which the parts take turns.
        on_exhausted: `"stop"` ends the mix when a part has no row for its turn. `"continue"`
            goes on with the others, so every row appears once. It must be given if the choice
            matters: that is, if `"stop"` might leave out rows of a part that ends.
        label: The name of an int32 field to add: the part's place among the sorted names, or in
            the list. If a `pack` follows, each token has it.
    """
    names = listed = None
    if isinstance(parts, Mapping):
        for name in (listed := tuple(parts)):
            if not isinstance(name, str):
                raise TypeError(f"mix: the name {name!r} is not a string. Name parts with strings.")
        names = tuple(sorted(listed))
        parts = [parts[name] for name in names]
    nodes = _nodes(parts, "mix", names)
    schedule = mixing.Schedule.of(weights, len(nodes), seed, on_exhausted or "stop", names)
    if label is not None and nodes[0].traits.batch_axes:
        raise SpecError(f"mix: label={label!r} is for rows. Add that field in a map before batch.")
    if label is not None:
        if not isinstance(label, str):
            raise TypeError(f'mix: label is {label!r}. Give the name of a field, such as "source".')
        nodes = tuple(row_node(part, Label, label, n) for n, part in enumerate(nodes))
    check_parts(nodes, "mix", names)
    node = Mix(nodes, schedule, names=names, listed=listed, may_leave_rows=on_exhausted is not None)
    node.refuse_leftovers(in_lanes=False)
    return Batches(node) if node.traits.batch_axes else _plan_of(node)


@overload
def interleave(parts: Iterable[Dataset], cycle_length: int, block_length: int = 1) -> Dataset: ...  # type: ignore[overload-overlap]
@overload
def interleave(parts: Iterable[Rows], cycle_length: int, block_length: int = 1) -> Stream: ...
def interleave(parts: Iterable[Rows], cycle_length: int, block_length: int = 1) -> Rows:
    """Reads `cycle_length` parts at a time, taking `block_length` rows from each in turn.

    A part that ends gives its place to the next. The order is that of tf.data's `interleave`.
    """
    nodes = _nodes(parts, "interleave")
    cycle = arguments.integer("cycle_length", cycle_length, 1)
    block = arguments.integer("block_length", block_length, 1)
    check_parts(nodes, "interleave")
    return _plan_of(Interleave(nodes, cycle, block))


@overload
def zip(tree_of_parts: _DatasetTree) -> Dataset: ...  # type: ignore[overload-overlap]
@overload
def zip(tree_of_parts: _RowsTree) -> Stream: ...
def zip(tree_of_parts: _RowsTree) -> Rows:
    """Returns rows shaped like `tree_of_parts`, each holding one row of every part.

    The finite parts must be equally long. A list of parts counts as a tuple.
    """
    if isinstance(tree_of_parts, list):
        tree_of_parts = tuple(tree_of_parts)
    structure, parts = tree.flatten(tree_of_parts)
    node = Zip(_nodes(parts, "zip"), structure)
    _ = node.length  # refuses parts of different lengths
    return _plan_of(node)


def _plan_of(node: Node) -> Dataset | Stream:
    return Dataset(node) if node.random_access else Stream(node)


def _nodes(parts: Any, join: str, names: Sequence[str] | None = None) -> tuple[Any, ...]:
    if isinstance(parts, Plan | Mapping) or not isinstance(parts, Iterable):
        raise TypeError(f"{join} takes a list of parts, not {parts!r}. Write {join}([a, b]).")
    arguments.ordered(f"The parts of {join}", parts)
    parts = list(parts)
    if not parts:
        raise SpecError(f"{join} was given no parts. Pass at least one.")
    for number, part in enumerate(parts):
        name = names[number] if names else number
        if join == "mix" and isinstance(part, Plan):
            if node_of(part).traits.batch_axes != node_of(parts[0]).traits.batch_axes:
                raise TypeError(
                    f"mix: part {name!r} is {part!r}, but the first is {parts[0]!r}. Batch and "
                    "stack all of the parts, or none."
                )
        elif not isinstance(part, Rows):
            raise TypeError(
                f"{join}: part {name!r} is a {type(part).__name__}, "
                "not a Dataset or a Stream. Join before batching, and wrap arrays with "
                "jf.from_arrays."
            )
    return tuple(map(node_of, parts))
