"""`set_state(allow=)`: finds how two plans differ, and carries the position across."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from typing import Any, NamedTuple, cast, get_args

from jaxfeed.errors import DataError, SpecError, StateError
from jaxfeed.plan.contracts.operation import Change
from jaxfeed.plan.node import Node, rewritten
from jaxfeed.plan.recipes import added_shards, carrying, forms, handover, refusals
from jaxfeed.plan.recipes.comparison import differences
from jaxfeed.plan.recipes.outline import Difference, part_name, part_names
from jaxfeed.plan.recipes.places import at_row
from jaxfeed.plan.run import Run
from jaxfeed.plan.streams.cursor import Position, Tally, Traversal
from jaxfeed.plan.streams.positions import parse_position
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.executors import Threads


class Saved(NamedTuple):
    """What a state says of where the earlier plan stood.

    Attributes:
        root: The stored position, if the plan was a stream.
    """

    outline: Any
    step: int
    is_stream: bool
    root: Any
    compares_data: bool
    whole_shards: bool


def words(allow: Any) -> frozenset[str]:
    given = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    for word in given:
        if not isinstance(word, str) or word not in get_args(Change):
            known = ", ".join(f'"{each}"' for each in get_args(Change))
            raise SpecError(f"allow holds {word!r}, which is no kind of change. Use {known}.")
    return frozenset(given)


def found(plan: Node, saved: Saved) -> list[Difference]:
    return list(differences(saved.outline, plan, saved.compares_data))


def before_names(plan: Node, saved: Saved) -> tuple[Node, Node]:
    """Returns `forms.before_names`, for the mixes none of whose names the state holds."""
    known = json.dumps(saved.outline)
    return forms.before_names(
        plan, lambda names: not any(f"{json.dumps(name)}:" in known for name in names)
    )


def carry(
    plan: Node, saved: Saved, found: list[Difference], allowed: frozenset[str]
) -> tuple[Node, Position]:
    """Returns the form of `plan` that goes on from the saved place, and its position there."""
    new, changed = forms.as_stream(plan), {each.word for each in found}
    earlier = forms.as_it_was(new if saved.is_stream else plan, saved.outline, keeps_form=False)
    if changed == {"duration"} and plan.random_access and not saved.is_stream:
        with contextlib.suppress(StateError):  # after a short last batch, say
            refusals.check_dataset(earlier, plan, saved.step, "the plan")
            return plan, None
    old = forms.as_it_was(new, saved.outline, keeps_form=True)
    root = parse_position(earlier, saved.root) if saved.is_stream else at_row(saved.step)
    root = carrying.in_form(earlier, old, root, None)
    run = Run(Threads(0), old)
    traversal = Traversal(run, Tally(), history=handover.Recipes(), whole_shards=saved.whole_shards)

    def advance(node: Node, position: Position, count: int, at: refusals.Reading) -> Position:
        own = traversal.replace(lane=at.lane, order_epoch=at.order_epoch, random_epoch=at.epoch)
        try:
            return handover.skipped(own, node, position, count)
        except DataError:  # no window reaches past it, and it may be the reason for the change
            return position

    # How far open windows reach decides where added shards join, also in a part that returns.
    may_join = added_shards.has_joins(old)
    reads = may_join or "duration" in changed or ("sources" in changed and "shards" in allowed)
    reading = refusals.Reading(saved.compares_data, allowed, advance=advance if reads else None)
    try:
        refusals.check(old, new, root, reading)
    finally:
        run.close(lifetime.deadline())
    joined = _with_joins(new, reading.joins, reading.where)
    carried = carrying.carried(old, new, root, None, saved.step)
    return added_shards.without_passed_lists(joined, carried), carried


def _with_joins(node: Node, joins: dict[tuple[str, Node], dict[Any, int]], where: str) -> Node:
    """Parts that share a source may each be in another epoch of it."""
    if not (known := joins.get((where, node))):
        names = part_names(node)
        places = iter([part_name(name, where) for name in names or ()])
        return rewritten(node, lambda parent: _with_joins(parent, joins, next(places, where)))
    lists: list[tuple[int, Any]] = []
    for shards in sorted(known, key=len):
        if not lists or known[shards] > lists[-1][0]:  # or no epoch would read it
            lists.append((known[shards], shards))
    return cast(Node, dataclasses.replace(cast(Any, node), joins=tuple(lists)))


def rows_behind(plan: Node, saved: Saved) -> int:
    """Bounds how far any mix had been read, for the state of a Dataset."""
    earlier = forms.as_it_was(plan, saved.outline, keeps_form=False)
    bounds = [saved.step]
    while (
        len(earlier.parents) == 1 and (bound := earlier.parent_rows_read(bounds[-1])[0]) != ENDLESS
    ):
        earlier = earlier.parents[0]
        bounds.append(bound)
    return max(bounds)
