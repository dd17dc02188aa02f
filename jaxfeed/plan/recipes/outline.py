"""What saved state records of a plan, so that a later plan can be compared with it part by part.

A plan is cut into *segments* at each named part. A segment's outline holds a digest of all that
must stay the same, and the settings that may change. Saved state stores these: change them only
with a new version of its format.
"""

from __future__ import annotations

import abc
import base64
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import NoRowsError, StateError
from jaxfeed.lazy import lazy
from jaxfeed.plan import place_columns
from jaxfeed.plan.contracts.operation import Change, Fingerprint
from jaxfeed.plan.node import Node, function_of
from jaxfeed.plan.request import Request
from jaxfeed.plan.streams.positions import as_stored
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Schema

# State must not grow with parts that have no names, so a large join of those counts as one stage.
_MOST_STAGES = 48
DIGEST_PARTS = (
    "operations, options, sizes or versions (of a tokenizer, say)",
    "seeds",
    "files or number of rows",
    "data",
)
ON_WORKERS = (
    "has changed in stages that workers compute. Serve each part from its own workers, and mix, "
    "pack and batch what connect() returns"
)
NO_LONGER_SKIPS = (
    'no longer skips bad rows, which moves the rows after it. Keep on_error="skip", which changes '
    "nothing where no row is bad"
)
_CHARACTERS, NOT_READ = 4, "...."  # of each part of a digest


class Outline(NamedTuple):
    """One segment.

    Attributes:
        kind: A Dataset's length, or -1 if it is endless. For a Stream, whether it is endless.
        settings: Those of each node that has any, in the order of `with_settings`.
        functions: The `function_tag` of each stage that has a function, each before its parents.
        shards: The `shards_entry` of each source that has shards, in the same order.
    """

    digest: str
    kind: int | bool
    settings: list[Any]
    functions: str = ""
    shards: Sequence[Any] = ()

    @property
    def is_dataset(self) -> bool:
        return not isinstance(self.kind, bool)

    @property
    def length(self) -> Any:
        if self.is_dataset:
            return ENDLESS if self.kind < 0 else self.kind
        return ENDLESS if self.kind else None


def part_names(node: Node) -> tuple[str, ...] | None:
    """Returns the names of a node's parents, if it is a mix of named parts."""
    return node.names if isinstance(node, Compound) else None


class Compound(abc.ABC):
    """A further base class of a node whose settings hold the outlines of its parents: a mix."""

    names: tuple[str, ...] | None  # of its parents, each of which then starts a segment

    @abc.abstractmethod
    def stored(self) -> Any:
        """Returns its settings, for an outline."""

    @abc.abstractmethod
    def fixed(self) -> list[Any]:
        """Returns what must stay the same in it, for each of `DIGEST_PARTS`."""

    @abc.abstractmethod
    def differences(self, stored: Any, compares_data: bool, where: str) -> Iterator[Difference]:
        """Yields the ways in which it differs from one with stored settings."""

    @abc.abstractmethod
    def as_it_was(self, stored: Any, rebuild: Callable[[Node], Node], keeps_form: bool) -> Node:
        """See `forms.as_it_was`. `rebuild` does the same for a parent in this segment."""

    @abc.abstractmethod
    def before_names(self, pairs: list[tuple[Node, Node]]) -> tuple[Node, Node]:
        """See `forms.before_names`, whose answers for the parents are `pairs`."""


class Difference(NamedTuple):
    """One way in which two plans differ, and the word that allows it, if any does."""

    word: Change | None
    text: str


@dataclasses.dataclass(frozen=True, eq=False)
class Dropped(Node):
    """Stands for a named part that the earlier plan had, and the present one lacks."""

    name = "dropped part"

    outline: Outline

    @lazy
    def length(self) -> Any:
        return self.outline.length

    @lazy
    def cycle(self) -> int:
        return INDEX_LIMIT

    @lazy
    def schema(self) -> Schema:
        raise NoRowsError("The part has been dropped.")

    def knows_lengths(self, column: int) -> bool:
        return True

    def produce(self, request: Request) -> list[Column]:
        raise StateError(
            "An open window holds rows of a part that has been dropped. Give it weight 0 with "
            'allow={"weights"}, and drop it at a later checkpoint.'
        )


def served(node: Node) -> Outline | None:
    """Returns the outline of a node that workers compute, as they have reported it."""
    stored = getattr(node, "summary", {}).get("outline")
    return stored and Outline(*stored)


def value_of(node: Node) -> Any:
    return setting.value if (setting := node.setting) else None


def stage_count(node: Node) -> int:
    """Counts the stages up to a node, as far as the limit that makes a join opaque."""
    count: int = getattr(node, "summary", {}).get("stages", 0)
    for parent in () if count else node.parents:
        if (count := count + stage_count(parent)) > _MOST_STAGES:
            break
    return count + (not served(node))


def is_opaque(node: Node) -> bool:
    """Whether nothing may change in the node or before it."""
    if not node.parents or hasattr(node, "summary"):
        return True
    return (
        len(node.parents) > 1 and not node.traits.has_named_mix and stage_count(node) > _MOST_STAGES
    )


def parents_in_segment(node: Node) -> Sequence[Node]:
    return () if is_opaque(node) or part_names(node) else node.parents


def with_settings(node: Node) -> Iterator[Node]:
    """Yields the node behind each of a segment's settings. Each comes before its parents."""
    if outline := served(node):
        yield from [node] * len(outline.settings)
    elif not is_opaque(node) and (node.setting or isinstance(node, Compound)):
        yield node
    for parent in parents_in_segment(node):
        yield from with_settings(parent)


def outline_of(node: Node) -> Outline:
    if isinstance(node, Dropped):
        return node.outline
    kind = node.length == ENDLESS
    if node.random_access:
        kind = -1 if kind else node.length
    functions, shards = "", list[Any]()
    for stage in segment(node):
        if outline := served(stage):
            functions, shards = functions + outline.functions, [*shards, *outline.shards]
        elif stage.own_traits.has_shards:
            shards.append(as_stored(shards_entry(stage)))
        elif function_of(stage):
            functions += function_tag(stage)
    return Outline(digest_of(node), kind, settings_of(node), functions, shards)


def segment(node: Node) -> Iterator[Node]:
    """Yields the stages of a segment, each before its parents."""
    yield node
    for parent in parents_in_segment(node):
        yield from segment(parent)


def function_tag(stage: Node) -> str:
    """Returns two characters for its kind and options, and one for whether it skips bad rows."""
    return (
        hashed([stage.op.name, stage.fingerprint(ENDLESS)])[:2]
        + "-+"[bool(getattr(stage, "skips", ()))]
    )


class ShardsEntry(NamedTuple):
    """What state keeps of a list of shards, which is not their names.

    Attributes:
        flags: 1 if bad records are skipped, plus 2 for `__file__`, plus 4 for `__record__`.
        excluded: The places in the list at which runs of excluded shards start and stop, by turns.
        joins: For each earlier list that some lane may still read: its epoch, count and digest.
    """

    shards: int
    digest: str
    flags: int = 0
    excluded: Sequence[int] = ()
    joins: Sequence[Any] = ()


def shards_entry(node: Any) -> ShardsEntry:
    listed = node.listed(INDEX_LIMIT)
    is_out = np.isin(listed, list(node.excluded)) if node.excluded else np.zeros(0, bool)
    flags = [node.op.skips, *(name in node.place_columns for name in place_columns.NAMES)]
    return ShardsEntry(
        len(listed),
        list_digest(node, listed),
        sum(flag << bit for bit, flag in enumerate(flags)),
        np.flatnonzero(np.diff(is_out, prepend=False, append=False)).tolist(),
        [
            [until, len(own), list_digest(node, own)]
            for until, own in node.joins
            if until != ENDLESS
        ],
    )


def list_digest(node: Any, shards: Sequence[int]) -> str:
    return hashed(node.fingerprint_of(shards).files)


def settings_of(node: Node) -> list[Any]:
    if is_opaque(node):
        return list(outline.settings) if (outline := served(node)) else []
    setting = node if isinstance(node, Compound) else node.setting
    own = [setting.stored()] if setting else []
    return own + [each for parent in parents_in_segment(node) for each in settings_of(parent)]


def digest_of(node: Node) -> str:
    """Joins a hash for each of `DIGEST_PARTS`, of the node and its parents in the segment."""
    if outline := served(node):
        return outline.digest
    own: list[Any]
    if is_opaque(node):
        parts = Fingerprint(**node.digests(ENDLESS))
        operations = [parts.structure, parts.versions, parts.weights]
        own = [operations, parts.seeds, [parts.files, parts.lengths], parts.data or NOT_READ]
    elif isinstance(node, Compound):
        own = node.fixed()
    else:
        parts = setting.fixed if (setting := node.setting) else node.fingerprint(ENDLESS)
        own = [[node.name, parts.structure, parts.lengths, parts.versions], parts.seeds, None, None]
    inherited = [pieces(digest_of(parent)) for parent in parents_in_segment(node)]
    by_part = zip(own, *inherited, strict=True)
    return "".join(NOT_READ if NOT_READ in each else hashed(each) for each in by_part)


def pieces(digest: str) -> list[str]:
    return [digest[at : at + _CHARACTERS] for at in range(0, len(digest), _CHARACTERS)]


def hashed(value: Any) -> str:
    digest = hashlib.blake2b(json.dumps(value).encode(), digest_size=_CHARACTERS * 3 // 4).digest()
    return base64.b64encode(digest).decode()


def part_name(name: str, where: str) -> str:
    """Names a part of a mix that lies in `where`, for messages."""
    return f"part {name!r}" + ("" if where == "the plan" else f" of {where}")
