"""Counts the rows that the parts of a mix have given, by arithmetic alone.

Counts are keyed by path: the names of the enclosing parts and the part's own, joined by "/".
"""

import collections
from collections.abc import Iterable
from typing import TypeAlias

from jaxfeed.algorithms.lanes import Lane
from jaxfeed.ops.concatenate import Concatenate
from jaxfeed.ops.interleave import Interleave
from jaxfeed.ops.mix import Mix, MixPosition
from jaxfeed.ops.repeat import Repeat
from jaxfeed.ops.slice import Slice
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.outline import served
from jaxfeed.plan.recipes.settings import grouping_of

Counts: TypeAlias = collections.Counter[str]


def is_counted(node: Node) -> bool:
    """Whether there are named parts, other than on workers or within `interleave`."""
    return node.has_named_mix and not (isinstance(node, Interleave) or served(node))


def given_by_parts(mix: Mix, position: MixPosition, lane: Lane | None, ahead: int = 0) -> list[int]:
    """Returns how many rows each part has given, once `ahead` more have been taken from the mix."""
    offsets, lengths = position.offsets or [0] * len(mix.parts), dict(position.ended)
    for number, part in enumerate(mix.parts if ahead and lane is None else ()):
        if part.random_access:
            lengths.setdefault(number, part.length - offsets[number])
    timeline = mix.timeline(lane, lengths)
    turns = timeline.counts(min(position.rows + ahead, timeline.length))
    return [turn + offset for turn, offset in zip(turns, offsets, strict=True)]


def in_mix(mix: Mix, given: Iterable[int], inner: Iterable[Counts]) -> Counts:
    """Joins the rows that each part has given with the counts of the mixes inside each."""
    counts = Counts()
    for number, (rows, within) in enumerate(zip(given, inner, strict=True)):
        if mix.names:
            counts[name := mix.names[number]] += rows
            within = Counts({f"{name}/{path}": count for path, count in within.items()})
        counts.update(within)
    return counts


def in_dataset(node: Node, rows: int) -> Counts:
    """Returns the counts behind a Dataset's first rows. A shuffled mix counts as if in order."""
    if not is_counted(node) or not (rows := min(rows, node.length)):
        return Counts()
    if isinstance(node, Mix):
        given = node.parent_rows_read(rows)
        return in_mix(node, given, map(in_dataset, node.parts, given))
    if isinstance(node, Repeat):
        passes, rest = divmod(rows, node.parent.length)
        whole = in_dataset(node.parent, node.parent.length)
        return Counts({path: n * passes for path, n in whole.items()}) + in_dataset(
            node.parent, rest
        )
    is_exact = isinstance(node, Concatenate | Slice) or grouping_of(node)
    bounds = node.parent_rows_read(rows) if is_exact else [rows] * len(node.parents)
    return sum(map(in_dataset, node.parents, bounds), Counts())
