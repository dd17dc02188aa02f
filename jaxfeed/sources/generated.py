"""`from_shards`: the rows that a user's function yields for each shard."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.contracts.shard_source import ShardBlock, ShardSource
from jaxfeed.plan.functions import Function
from jaxfeed.rows import collate
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage import urls

_BLOCK_ROWS, _BLOCK_BYTES = 256, 1 << 20
_ROWS_SAMPLED, _MOST_COUNTED = 4096, 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class GeneratedShards(ShardSource):
    """A scan resumes by calling the function again, and passing over the rows before."""

    name = "from_shards"
    runs_users_code = True

    shards: tuple[Any, ...]
    function: Function
    given_sizes: tuple[int, ...] | None = None

    @classmethod
    def of(cls, shards: Any, function: Function, sizes: Any = None) -> GeneratedShards:
        arguments.ordered("shards", shards)
        if isinstance(shards, str | bytes | Mapping) or not isinstance(shards, Iterable):
            raise TypeError(f"shards is {reprlib.repr(shards)}. Pass a list of strings or numbers.")
        listed = tuple(s.item() if isinstance(s, np.generic) else s for s in shards)
        for shard in listed:
            if not isinstance(shard, str | int | float):
                raise TypeError(
                    f"from_shards was given the shard {reprlib.repr(shard)}. Name each by a string "
                    "or a number, which saved state can identify; for a path, use str(path)."
                )
        if not listed:
            raise SpecError("from_shards was given no shards. Pass at least one.")
        if sizes is not None:
            arguments.ordered("sizes", sizes)
            sizes = tuple(arguments.integer("A shard's size", size, 0) for size in sizes)
            if len(sizes) != len(listed):
                raise SpecError(
                    f"from_shards has {len(listed)} shards, but {len(sizes)} sizes. Give one each."
                )
        return cls(listed, function, sizes)

    @lazy
    def schema(self) -> Schema:
        if self.function.declared:
            return self.function.declared
        every_row = itertools.chain.from_iterable(map(self._rows, range(len(self.shards))))
        rows = itertools.islice(every_row, _ROWS_SAMPLED)
        for first in rows:
            return self.function.inferred(itertools.chain([first], rows))
        raise NoRowsError(f"{self.name} has no rows to take a spec from. Pass spec=.")

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, function=self.function.with_objects(names))

    def shard_count(self) -> int:
        return len(self.shards)

    def sizes(self) -> Sequence[int]:
        return self.given_sizes or super().sizes()

    def rows_per_size(self) -> float | None:
        count = sum(1 for _ in itertools.islice(self._rows(0), _MOST_COUNTED))
        return count / self.sizes()[0] if 0 < count < _MOST_COUNTED else None

    def subset(self, shards: Sequence[int]) -> Self:
        sizes = self.given_sizes and tuple(self.given_sizes[n] for n in shards)
        return dataclasses.replace(
            self, shards=tuple(self.shards[n] for n in shards), given_sizes=sizes
        )

    def describe(self, shard: int, row: int) -> str:
        return f"row {row} of the shard {self.name_of(shard)!r}"

    def fingerprint(self) -> Fingerprint:
        """Folders are left out of paths and URLs, so that shards may move together."""
        names = list(map(self.name_of, range(len(self.shards))))
        texts = [name for name in names if isinstance(name, str)]
        folder = len(os.path.commonprefix(texts).rpartition("/")[0])  # noqa: RUF071
        relative = [name[folder:] if isinstance(name, str) else name for name in names]
        files = relative if self.given_sizes is None else [relative, self.given_sizes]
        return Fingerprint(files=files, versions=self.function.version)

    def value_key(self, is_portable: bool) -> Any:
        return [self.function.value_key(), list(map(self.name_of, range(len(self.shards))))]

    def unseen_inputs(self) -> list[str]:
        return [s for s in self.shards if isinstance(s, str) and self.function.version is None]

    def scan(self, shard: int, start: int | None, context: Context) -> Iterator[ShardBlock]:
        rows, passed = self._rows(shard), 0
        for _ in itertools.islice(rows, start or 0):
            passed += 1
            context.check_open()
        if passed < (start or 0):
            raise DataError(
                f"{self.name}: the shard {self.name_of(shard)!r} ended after {passed} rows, but "
                f"had at least {start} before. The function must always yield the same rows."
            )
        while True:
            collator, size, error = collate.Collator(self.schema, 0), 0, None
            try:
                for row in rows:
                    if not size:
                        size = min(-(_BLOCK_BYTES // -_size(self.schema, row)), _BLOCK_ROWS)
                        collator = collate.Collator(self.schema, size)
                    collator.add(row)
                    context.check_open()
                    if len(collator) == size:
                        break
            except Exception as raised:
                where = self.describe(shard, passed + len(collator))
                (error := raised).add_note(f"jaxfeed: in {self.function}, on {where}.")
            if not len(collator) and error is None:
                return
            passed += len(collator)
            yield ShardBlock(collator.columns() if len(collator) else [], passed, {}, error)

    def name_of(self, shard: int) -> Any:
        name = self.shards[shard]
        return urls.redacted(name) if isinstance(name, str) and "://" in name else name

    def _rows(self, shard: int) -> Iterator[Any]:
        rows = self.function.call(self.shards[shard])
        if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
            raise SpecError(
                f"{self.function} returned {reprlib.repr(rows)} for the shard "
                f"{self.name_of(shard)!r}. Return a list of rows, or yield them."
            )
        yield from rows


def _size(schema: Schema, row: Any) -> int:
    """Estimates a row's bytes, in a way that is the same in every process."""
    values = collate.flatten_row(schema, row)
    return 1 + sum(
        getattr(value, "nbytes", None) or operator.length_hint(value) for value in values
    )
