"""What the readers share once they have their source: `exclude=`, `on_error=` and places."""

import collections
import fnmatch
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxfeed import arguments
from jaxfeed.api.dataset import Stream
from jaxfeed.errors import SpecError
from jaxfeed.plan import place_columns
from jaxfeed.plan.adapters import SourceNode
from jaxfeed.plan.contracts.column_source import ColumnSource
from jaxfeed.plan.contracts.shard_source import ShardSource
from jaxfeed.plan.node import Node
from jaxfeed.plan.streams.shard_node import ShardNode
from jaxfeed.storage import names, urls


class Extras(NamedTuple):
    """The options that do not depend on the format."""

    exclude: Any = None
    skips: bool = False
    places: tuple[str, ...] = ()

    @classmethod
    def of(cls, columns: Any, on_error: Any, exclude: Any = None) -> tuple[Any, "Extras"]:
        """Returns `columns`, or a dict of features, without those of places; and the extras."""
        skips = arguments.skips_errors(on_error)
        if columns is None or not (places := tuple(n for n in place_columns.NAMES if n in columns)):
            return columns, cls(exclude, skips)
        if not (own := [name for name in columns if name not in places]):
            raise SpecError(f"Only {list(places)} is to be read. Name a column of the files too.")
        rest = {name: columns[name] for name in own} if isinstance(columns, Mapping) else tuple(own)
        return rest, cls(exclude, skips, places)

    def indexed(self, source: ColumnSource) -> Node:
        if self.exclude is not None:
            raise SpecError(
                f"{source.name}: exclude= needs stream=True. For a Dataset, leave those files out "
                "of the paths."
            )
        if self.places:
            return place_columns.PlacedRows(source, columns=self.places)
        return SourceNode(source)

    def streamed(self, source: ShardSource) -> Stream:
        excluded = _excluded(source, () if self.exclude is None else self.exclude)
        return Stream(ShardNode(op=source, excluded=excluded, place_columns=self.places))


def _excluded(source: ShardSource, exclude: Any) -> frozenset[int]:
    """An entry is a shard's whole name, the end of its path, or a pattern for either."""
    is_one = isinstance(exclude, str | os.PathLike) or not isinstance(exclude, Iterable)
    entries, found = [exclude] if is_one else list(exclude), set[int]()
    shards = list(map(source.name_of, range(source.shard_count()))) if entries else []
    by_name = collections.defaultdict(list)
    for number, name in enumerate(shards):
        by_name[name].append(number)
    for entry in entries:
        given = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
        if not (own := by_name.get(given) or _matching(given, shards)):
            raise SpecError(
                f"{source.name}: exclude has {given!r}, which matches none of the {len(shards):,} "
                f"shards, such as {shards[0]!r}. Give a shard's path or name, or a pattern."
            )
        found.update(own)
    if entries and len(found) == len(shards):
        raise SpecError(f"{source.name}: exclude matches every shard. Drop the source instead.")
    return frozenset(found)


def _matching(entry: Any, shards: list[Any]) -> list[int]:
    if not isinstance(entry, str):
        return []
    whole = urls.redacted(entry) if "://" in entry else os.path.abspath(os.path.expanduser(entry))
    forms = [whole.removeprefix("file://"), entry, f"*/{entry}"]
    choices = itertools.chain(*(names.expand_braces(form, lambda _: False) for form in forms))
    pattern = re.compile("|".join([*map(fnmatch.translate, choices), f".*/{re.escape(entry)}$"]))
    return [n for n, name in enumerate(shards) if isinstance(name, str) and pattern.match(name)]
