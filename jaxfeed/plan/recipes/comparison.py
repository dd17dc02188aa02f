"""Compares a plan with the outline of an earlier one, and rebuilds that one's stages and shards."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from jaxfeed.plan import place_columns
from jaxfeed.plan.contracts.block_op import Windowing
from jaxfeed.plan.node import Node, function_of, varies
from jaxfeed.plan.recipes import outline
from jaxfeed.plan.recipes.outline import (
    ON_WORKERS,
    Compound,
    Difference,
    Outline,
    ShardsEntry,
    served,
    with_settings,
)
from jaxfeed.plan.streams.positions import as_stored
from jaxfeed.rows.indices import ENDLESS

_MOST_CANDIDATES = 256
_NO_LIST = (
    "neither its first {0:,} nor its oldest are those that the run had. Keep those as they were, "
    "with exclude= for any to be left out, and list new ones after them"
)
_NO_EARLIER_LIST = (
    "its oldest are no longer the {0:,} that it had before shards were added. Touch the added "
    "files, or upload them again, in the order in which they were added"
)


def differences(
    stored: Any, node: Node, compares_data: bool, where: str = "the plan"
) -> Iterator[Difference]:
    """Yields the ways in which `node` differs from the one that has a stored outline."""
    saved = Outline(*stored)
    _, node, found = as_built(node, saved, where)
    yield from found
    if any(each.word is None for each in found):
        return
    pairs = zip(
        outline.DIGEST_PARTS,
        outline.pieces(saved.digest),
        outline.pieces(outline.digest_of(node)),
        strict=True,
    )
    changed = [what for what, a, b in pairs if a != b and outline.NOT_READ not in (a, b)]
    if changed[:1] == [outline.DIGEST_PARTS[0]]:
        changed = changed[:1]  # other stages change the rest too
    if changed and (changed != ["data"] or (compares_data and not varies(node))):
        yield Difference(None, f"{where} has other {', and other '.join(changed)}")
        return
    ours = zip(with_settings(node), outline.settings_of(node), saved.settings, strict=True)
    for each, own, was in ours:
        if isinstance(each, Compound):
            yield from each.differences(was, compares_data, where)
        elif served(each):
            if as_stored(own) != was:
                yield Difference(None, f"{where} {ON_WORKERS}")
        elif (now := each.setting) and (value := now.value_in(was)) != now.value:
            before, after = ("none" if one is None else one for one in (value, now.value))
            text = f"{now.what} in {where} was {before}, and is {after}"
            yield Difference(now.word, text)


class Earlier(NamedTuple):
    """A segment with the functions and the shards of an outline, but its own settings.

    Attributes:
        runnable: The same as `exact`, unless alike stages leave it open which of them are new.
            It then has them all, and the checksums of open windows tell if that does any harm.
        exact: It has the outline's digest, if any such plan has.
    """

    runnable: Node
    exact: Node
    differences: list[Difference]


def as_built(node: Node, saved: Outline, where: str = "the plan") -> Earlier:
    stages, found = list(outline.segment(node)), list[Difference]()
    if any(map(served, stages)) or isinstance(node, outline.Dropped):
        return Earlier(node, node, found)
    sources = [stage for stage in stages if stage.own_traits.has_shards]
    if len(sources) == len(saved.shards):
        pairs = zip(sources, itertools.starmap(ShardsEntry, saved.shards), strict=True)
        sources = [_earlier_shards(source, entry, where, found) for source, entry in pairs]
    functions = [stage for stage in stages if function_of(stage)]
    tags = list(map(outline.function_tag, functions))
    was = [saved.functions[at : at + 3] for at in range(0, len(saved.functions), 3)]
    same = _rebuilt(node, iter(tags), iter(sources))
    if tags == was or _has_digest(same, saved):  # state of version 2 may have no tags
        return Earlier(same, same, found)
    fitting = {}
    for choice in itertools.islice(_choices(tags, was), _MOST_CANDIDATES):
        with contextlib.suppress(Exception):  # then it is not the plan that has run
            if _has_digest(earlier := _rebuilt(node, iter(choice), iter(sources)), saved):
                fitting[choice] = earlier
    if len(fitting) > 1:
        fitting = {choice: each for choice, each in fitting.items() if _has_schema(each)}
    if not fitting:
        if len(was) > len(tags):
            cure = "Put it back: stages can be added at a checkpoint, but not removed"
            found.append(Difference(None, f"{where} has lost a map or a filter. {cure}"))
        return Earlier(same, same, found)
    choice, exact = next(iter(fitting.items()))
    if len(fitting) == 1:
        return Earlier(exact, exact, found + list(_changes(functions, tags, choice, where)))
    options = [set(each) for each in zip(*fitting, strict=True)]
    if any(own - {None, tag} and len(own) > 1 for own, tag in zip(options, tags, strict=True)):
        text = f"{where} has alike stages, of which any may be the new one. Pass version= to it"
        return Earlier(same, same, [*found, Difference(None, text)])
    wide = [tag if len(own) > 1 else own.pop() for own, tag in zip(options, tags, strict=True)]
    found += [
        Difference("functions", f"{where} has further stages"),
        *_changes(functions, tags, wide, where),
    ]
    return Earlier(_rebuilt(node, iter(wide), iter(sources)), exact, found)


def _has_digest(node: Node, saved: Outline) -> bool:
    return outline.pieces(outline.digest_of(node))[:2] == outline.pieces(saved.digest)[:2]


def _has_schema(node: Node) -> bool:
    try:
        return bool(node.schema.fields)
    except Exception:
        return False


def _choices(tags: Sequence[str], was: Sequence[str]) -> Iterator[tuple[str | None, ...]]:
    """Yields each way to find `was` among `tags`: a stage's earlier tag, or `None` if it is new."""
    if not was:
        yield (None,) * len(tags)
    for at in range(len(tags) - len(was) + 1 if was else 0):
        if tags[at][:2] == was[0][:2]:
            yield from ((*[None] * at, was[0], *rest) for rest in _choices(tags[at + 1 :], was[1:]))


def _changes(
    stages: list[Node], tags: list[str], earlier: Sequence[str | None], where: str
) -> Iterator[Difference]:
    for stage, tag, was in zip(stages, tags, earlier, strict=True):
        if was is None:
            yield Difference("functions", f"{where} has the further stage {function_of(stage)}")
        elif was != tag and stage.random_access:
            yield Difference(None, f"{function_of(stage)} in {where} {outline.NO_LONGER_SKIPS}")
        elif was != tag:
            yield Difference("functions", f"{function_of(stage)} in {where} has another on_error")


def _rebuilt(node: Node, tags: Iterator[str | None], sources: Iterator[Node]) -> Node:
    """Takes a tag for each function and a source for each with shards, in the segment's order."""
    if node.own_traits.has_shards:
        return next(sources)
    tag = next(tags) if function_of(node) else ""
    parents = [_rebuilt(parent, tags, sources) for parent in outline.parents_in_segment(node)]
    if tag is None:
        return parents[0]
    if tag and tag != outline.function_tag(node):
        return cast(Node, cast(Any, node).with_skips(parents[0], (Exception,) * tag.endswith("+")))
    if not parents or parents == list(node.parents):
        return node
    changed = node.with_parents(parents)
    if changed.random_access and not node.random_access and isinstance(node, Compound):
        return changed.with_options(is_stream=True)  # so that it can run in the place of `node`
    if parents[0].random_access and getattr(changed, "windowing", Windowing()).rule:
        return changed.for_lanes(1)
    return changed


def _earlier_shards(node: Any, entry: ShardsEntry, where: str, found: list[Difference]) -> Node:
    """Returns a source as it was, and adds to `found` how it has changed."""
    if as_stored(now := outline.shards_entry(node)) == as_stored(entry):
        return cast(Node, node)
    what, joins = f"{node.name} in {where}", list[Any]()
    for until, count, digest in [(ENDLESS, entry.shards, entry.digest), *reversed(entry.joins)]:
        orders = range(node.op.shard_count()), node.op.by_age()
        lists = (tuple(sorted(order[:count])) for order in orders if count <= len(order))
        if (
            own := next((s for s in lists if outline.list_digest(node, s) == digest), None)
        ) is None:
            why = f"file times: {_NO_EARLIER_LIST}" if joins else f"files: {_NO_LIST}"
            found.append(Difference(None, f"{what} has other {why.format(count)}"))
            return cast(Node, node)
        joins.insert(0, (until, own))
    runs = zip(entry.excluded[::2], entry.excluded[1::2], strict=True)
    excluded = frozenset(shard for start, stop in runs for shard in joins[-1][1][start:stop])
    joins = [each for each in joins if len(each[1]) < node.op.shard_count()]
    if added := now.shards - entry.shards:
        found.append(Difference("shards", f"{what} has {added:,} further shard(s)"))
    if excluded != node.excluded:
        text = f"{what} excludes other shards ({len(excluded):,} then, {len(node.excluded):,} now)"
        found.append(Difference("shards", text))
    source = node.op
    if (skips := bool(entry.flags & 1)) != source.skips:
        found.append(Difference("functions", f"{what} has another on_error"))
        source = dataclasses.replace(source, skips=skips)
    columns = tuple(
        name for bit, name in enumerate(place_columns.NAMES, 1) if entry.flags >> bit & 1
    )
    return cast(
        Node,
        dataclasses.replace(
            node, op=source, excluded=excluded, joins=tuple(joins), place_columns=columns
        ),
    )
