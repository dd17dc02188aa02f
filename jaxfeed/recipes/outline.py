"""What saved state records of a plan, so that a later plan can be compared with it part by part.

A plan is cut into *segments* at each named part. A segment's outline holds a digest of all that
must stay the same, and the settings that may change. Saved state stores these: change them only
with a new version of its format.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.errors import NoRowsError, StateError
from jaxfeed.lazy import lazy
from jaxfeed.ops.mix import Mix
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.request import Request
from jaxfeed.recipes.settings import Change, setting_of
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Schema

# State must not grow with parts that have no names, so a large join of those counts as one stage,
# and a long schedule of their weights is only hashed.
_MOST_STAGES, _MOST_WEIGHTS = 48, 32
_DIGEST_PARTS = ("operations or their options", "seeds", "files or number of rows", "data")
_CHARACTERS, _NOT_READ = 4, "...."  # of each part of a digest


class Outline(NamedTuple):
    """One segment.

    Attributes:
        kind: A Dataset's length, or -1 if it is endless. For a Stream, whether it is endless.
        settings: Those of each node that has any, in the order of `segment`.
    """

    digest: str
    kind: int | bool
    settings: list[Any]

    @property
    def is_dataset(self) -> bool:
        return not isinstance(self.kind, bool)

    @property
    def length(self) -> Any:
        if self.is_dataset:
            return ENDLESS if self.kind < 0 else self.kind
        return ENDLESS if self.kind else None


class MixSetting(NamedTuple):
    """The settings of a mix.

    Attributes:
        phases: The phases of its schedule that have begun, or a hash of them.
        rows_read: How far it has been read, or `None` if it has a single phase.
        in_order: As in `Mix`, but 0 or 1.
        random_stages: Its `Node.random_stages`, which depends on the parts.
        parts: The outline of each part by name, if they have names.
    """

    phases: Any
    rows_read: int | None
    in_order: int
    random_stages: int
    parts: dict[str, Any] | None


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
            "An open window holds rows of a part that has been dropped. Restore with that part at "
            "weight 0, and drop it at a later checkpoint."
        )


def is_opaque(node: Node) -> bool:
    """Whether a segment covers the node, with all that comes before it, by its digests alone."""
    if not node.parents or type(node).digests is not Node.digests:
        return True
    is_unnamed_join = len(node.parents) > 1 and not node.has_named_mix
    return is_unnamed_join and len(stages_of(node)) > _MOST_STAGES


def segment(node: Node, rows_read: int) -> Iterator[tuple[Node, int]]:
    """Yields each node before its parents, with how far it is read, as `Node.digests` has it."""
    yield node, rows_read
    if not (is_opaque(node) or (isinstance(node, Mix) and node.names)):
        for parent, bound in _parents_read(node, rows_read):
            yield from segment(parent, bound)


def _parents_read(node: Node, rows_read: int) -> Iterator[tuple[Node, int]]:
    is_followed = node.random_access and node.has_schedule and rows_read != ENDLESS
    bounds = node.parent_rows_read(rows_read) if is_followed else [rows_read] * len(node.parents)
    return zip(node.parents, bounds, strict=True)


def has_setting(node: Node) -> bool:
    return not is_opaque(node) and (isinstance(node, Mix) or setting_of(node) is not None)


def outline_of(node: Node, rows_read: int = ENDLESS) -> Outline:
    if isinstance(node, Dropped):
        return node.outline
    nodes = list(segment(node, rows_read))
    kind = node.length == ENDLESS
    if node.random_access:
        kind = -1 if kind else node.length
    stored = [_stored_setting(*each) for each in nodes if has_setting(each[0])]
    return Outline(_digest(nodes), kind, stored)


def _stored_setting(node: Node, rows_read: int) -> Any:
    if not isinstance(node, Mix):
        setting = setting_of(node)
        assert setting is not None
        return setting.stored()
    bound = min(rows_read, INDEX_LIMIT) if len(node.schedule.phases) > 1 else None
    outlines = (outline_of(*each) for each in _parents_read(node, rows_read))
    parts = dict(zip(node.names, outlines, strict=True)) if node.names else None
    return MixSetting(phases_of(node, bound), bound, int(node.in_order), node.random_stages, parts)


def phases_of(mix: Mix, rows_read: int | None) -> Any:
    begun = mix.schedule.begun(ENDLESS if rows_read is None else rows_read)
    phases = [[start, *quotas] for start, quotas in begun]
    return _hashed(phases) if not mix.names and sum(map(len, phases)) > _MOST_WEIGHTS else phases


def _digest(nodes: list[tuple[Node, int]]) -> str:
    operations, seeds, files, data = [], [], [], []
    for node, rows_read in nodes:
        if is_opaque(node):
            parts = Fingerprint(**node.digests(rows_read))
            operations.append([parts.structure, parts.versions, parts.weights])
            files.append([parts.files, parts.lengths])
            data.append(parts.data)
        elif isinstance(node, Mix):
            parts = node.fingerprint(0)
            count = None if node.names else len(node.parts)
            operations.append([node.name, count, node.schedule.on_exhausted])
        else:
            parts = setting.fixed if (setting := setting_of(node)) else node.fingerprint(rows_read)
            operations.append(
                [node.name, len(node.parents), parts.structure, parts.lengths, parts.versions]
            )
        seeds.append(parts.seeds)
    known = "".join(map(_hashed, (operations, seeds, files)))
    return known + (_NOT_READ if None in data else _hashed(data))


def _hashed(value: Any) -> str:
    digest = hashlib.blake2b(json.dumps(value).encode(), digest_size=_CHARACTERS * 3 // 4).digest()
    return base64.b64encode(digest).decode()


def differences(
    stored: Any, node: Node, rows_read: int, compares_data: bool, where: str = "the plan"
) -> Iterator[Difference]:
    """Yields the ways in which `node` differs from the one that has a stored outline."""
    saved, nodes = Outline(*stored), list(segment(node, rows_read))
    ours = _digest(nodes)
    changed = [
        what
        for what, at in zip(_DIGEST_PARTS, range(0, len(ours), _CHARACTERS), strict=True)
        if _NOT_READ not in (pair := {each[at : at + _CHARACTERS] for each in (ours, saved.digest)})
        and len(pair) > 1
    ]
    if changed[:1] == [_DIGEST_PARTS[0]]:
        changed = changed[:1]  # other stages change the rest too
    if changed and (changed != ["data"] or (compares_data and not node.varies())):
        yield Difference(None, f"{where} has other {', and other '.join(changed)}")
        return
    with_settings = [each for each in nodes if has_setting(each[0])]
    for (each, bound), was in zip(with_settings, saved.settings, strict=True):
        if isinstance(each, Mix):
            yield from _mix_differences(MixSetting(*was), each, bound, compares_data, where)
        elif (now := setting_of(each)) and (value := now.value_in(was)) != now.value:
            before, after = ("none" if one is None else one for one in (value, now.value))
            yield Difference(now.word, f"{now.what} in {where} was {before}, and is {after}")


def _mix_differences(
    was: MixSetting, mix: Mix, rows_read: int, compares_data: bool, where: str
) -> Iterator[Difference]:
    parts, names = was.parts or {}, mix.names or ()
    for name in sorted(set(parts) ^ set(names)):
        yield Difference(
            "sources", f"{part_name(name, where)} is {'gone' if name in parts else 'new'}"
        )
    if list(parts) == list(names) and was.phases != phases_of(mix, was.rows_read):
        if isinstance(was.phases, str):
            yield Difference(
                None, f"the mix in {where} has other weights, and too many to keep without names"
            )
        else:
            yield Difference(
                "weights", f"the mix in {where} has other weights{_shares(mix, rows_read)}"
            )
    for name, (part, bound) in zip(names, _parents_read(mix, rows_read), strict=False):
        if name in parts:
            yield from differences(parts[name], part, bound, compares_data, part_name(name, where))


def _shares(mix: Mix, rows_read: int) -> str:
    quotas = mix.schedule.begun(rows_read)[-1][1]
    pairs = zip(mix.names or range(len(quotas)), quotas, strict=True)
    return f" ({', '.join(f'{name!r}: {quota / sum(quotas):.3g}' for name, quota in pairs)})"


def part_name(name: str, where: str) -> str:
    """Names a part of a mix that lies in `where`, for messages."""
    return f"part {name!r}" + ("" if where == "the plan" else f" of {where}")
