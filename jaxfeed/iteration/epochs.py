"""How many passes a run has made over its sources. It is worked out from the position alone."""

import functools
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed.algorithms.lanes import Lane, RowShare
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import added_shards, carrying, taken
from jaxfeed.plan.recipes.outline import Dropped, part_names
from jaxfeed.plan.recipes.places import Place, at_row
from jaxfeed.plan.relay import Relay
from jaxfeed.plan.streams.cursor import EarlierPosition, Position
from jaxfeed.plan.streams.shard_node import ShardNode
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array

_UNEVEN_EPOCHS = 32  # that are added up. The shares of those before them have evened out.


def lane_epochs(plan: Node, position: Any) -> dict[str, list[int]]:
    """Returns the lowest and highest epoch that a lane is in, for the source with the most drift.

    It is empty for a plan without lanes or shards, and for one whose shards workers read.
    """
    if not plan.traits.lanes:
        return {}
    by_source = added_shards.lane_epochs(plan, position and position.root).values()
    epochs = (lanes.values() for lanes in by_source)
    widest = max(epochs, key=lambda each: (max(each) - min(each), max(each)), default=None)
    return {"lane_epochs": [min(widest), max(widest)]} if widest else {}


class _Way(NamedTuple):
    """What the stages after a node say about it.

    Attributes:
        ahead: About how many of its items past its position they have used.
        path: The names of the parts that it lies in.
        outer: Turns its passes, so far and from start to end, into those of the whole run.
    """

    lane: Lane | None = None
    ahead: float = 0
    epoch: int = 0
    path: tuple[str, ...] = ()
    outer: Callable[[float, float], float] = lambda passes, whole: passes


class Epochs:
    """Estimates a Stream's passes. An open shard's rows are set against its size by a sample.

    Attributes:
        by_part: The passes of each named part, by its path. Each of the `held` lanes adds its own.
        packed: Likewise, the rows that went into a part's `pack`, whatever its length was then.
    """

    def __init__(self, plan: Node, position: Any, held: Collection[Lane] | None) -> None:
        self.by_part: dict[tuple[str, ...], float] = {}
        self.packed: dict[tuple[str, ...], float] = {}
        self._whole_shards, self._held = bool(position and position.whole_shards), held
        self._stretches = functools.cache(ShardNode.stretches)
        self._passes(plan, position and position.root, _Way())

    def _passes(self, node: Node, at: Position, way: _Way) -> float | None:
        if node.traits.is_remote_stream or node.name == Dropped.name:
            return None
        if at is None and not way.ahead:
            return 0
        if isinstance(at, EarlierPosition):
            old, inner = carrying.recalled(node, at, way.lane)
            inner = _with_earlier_rows(old, inner, at.repacked, way.lane) if at.repacked else inner
            return self._passes(old, inner, way._replace(ahead=way.ahead + at.skip))
        if node.random_access:
            rows = Place.of(node, at, way.lane).rows_read + way.ahead
            return rows * (way.lane.lanes if way.lane else 1) / max(rows_in_a_pass(node), 1)
        if chain_of(node):
            return self._of_chain(Place.of(node, at, way.lane), way)
        if node.parents:
            return self._of_relay(cast(Relay, node), at, way)
        return self._of_shards(cast(ShardNode, node), at, way)

    def _of_chain(self, place: Place, way: _Way) -> float | None:
        at, base = place.position, place.chain.base
        used: float = rows_used(place)
        per_item = place.chain.rows_per_item(at.window) or (used / at.offset if at.offset else 1)
        inner = at_row(place.first_row) if base.random_access else at.input
        used += way.ahead * per_item
        passes = self._passes(base, inner, way._replace(ahead=used))
        if any(map(is_pack, place.chain.stages)):
            times = way.outer(passes, _whole_passes(base)) / passes if passes else 1
            self.packed[way.path] = self.packed.get(way.path, 0) + (place.first_row + used) * times
        return passes

    def _of_relay(self, node: Relay, at: Position, way: _Way) -> float | None:
        found, names = list[float | None](), part_names(node)
        ahead = node.ahead_by_part(at, way.lane, way.ahead)
        inner = way._replace(
            epoch=node.epoch_at(at, way.epoch),
            outer=lambda own, whole: way.outer(
                node.passes(at, own, whole), node.whole_passes(whole)
            ),
        )

        def visit(number: int, position: Position, lane: Lane | None) -> None:
            if lane is None or self._held is None or lane in self._held:
                path = (*way.path, names[number]) if names else way.path
                own = inner._replace(lane=lane, ahead=ahead[number], path=path)
                found.append(passes := self._passes(node.parents[number], position, own))
                if names and passes is not None:
                    share = way.outer(passes, _whole_passes(node.parents[number]))
                    share /= lane.lanes if lane else 1
                    self.by_part[path] = self.by_part.get(path, 0) + share

        if at is None:
            for number in range(len(node.parents) if names else 1):
                visit(number, None, way.lane)
        else:
            node.with_inputs(at, way.lane, visit)
        known = [each for each in found if each is not None]
        whole = statistics.fmean(map(_whole_passes, node.parents))
        return node.passes(at, statistics.fmean(known), whole) if known else None

    def _of_shards(self, node: ShardNode, at: Any, way: _Way) -> float | None:
        """A lane's pass is an equal share. Its own may be more or less, as after `exclude`."""
        lane, rate, sizes = way.lane or Lane(0, 1), node.rows_per_size, np.array(node.op.sizes())
        sizes[list(node.excluded)] = 0
        stretches = functools.partial(self._stretches, node)

        def shares(epoch: int) -> tuple[Array, Array, float]:
            """Returns the sizes of the lane's shards, its part of each, and an equal share."""
            share = node.share_of(lane, (epoch, epoch), self._whole_shards, stretches)
            own = [share.partial.get(place, RowShare()).fraction for place in share.places]
            equal = sizes[list(node.listed(epoch))].sum() if node.joins else sizes.sum()
            shards = node.shards_at(np.array(share.places), epoch)
            return sizes[shards], np.array(own), equal / lane.lanes

        whole, own, equal = shares(way.epoch)
        done = np.where(np.arange(len(own)) < (at.opened if at else 0), whole * own, 0)
        for number, position in filter(None, at.slots if at else ()):
            rows = position.rows_before * own[number] + position.offset if position else 0
            done[number] = min(rows / rate, done[number]) if rate else done[number] / 2
        if not equal:
            return None
        passes = (done.sum() + (way.ahead / rate if rate else 0)) / equal
        if lane.lanes > 1 and (node.excluded or self._whole_shards):
            first = max(way.epoch - _UNEVEN_EPOCHS, 0) // lane.lanes * lane.lanes
            for whole, own, equal in map(shares, range(first, way.epoch)):
                passes += whole @ own / equal - 1 if equal else 0
        return float(passes)


def _with_earlier_rows(node: Node, at: Any, repacked: Sequence[Any], lane: Lane | None) -> Any:
    """Counts as used the rows that an open window of `pack` gave at its earlier lengths."""
    place = Place.of(node, at, lane)
    if not (used := rows_used(place)):
        return at
    settings = filter(None, (stage.setting for stage in place.chain.stages))
    length = np.max([each.value for each in settings if each.finish][-1])
    before = sum(np.max(earlier) * rows for earlier, rows in repacked) / length
    left = at.offset * place.size / used  # the rows that the rest of the window has filled
    return at._replace(seen={"seen": [0, place.size * (before + at.offset) / (before + left)]})


def _whole_passes(node: Node) -> float:
    """Returns the passes that a node makes from its start to its end. Endless ones count once."""
    inner = statistics.fmean(map(_whole_passes, node.parents)) if node.parents else 1
    passes = node.whole_passes(inner) if isinstance(node, Relay) else inner
    return inner if passes == ENDLESS else passes


def is_pack(stage: Node) -> bool:
    return bool(stage.setting and stage.setting.word == "row_length")


def rows_used(place: Place) -> int:
    """Returns about how many input rows of a chain's window its items so far stand for."""
    at = place.position
    return at.seen["seen"][1] if at.seen and place.used is None else place.used or at.offset


def rows_in_a_pass(dataset: Node) -> int:
    length = taken.length_before_repeat(dataset)
    return int(dataset.cycle if length == ENDLESS else length)
