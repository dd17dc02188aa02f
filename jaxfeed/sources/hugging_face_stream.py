"""A Hugging Face `IterableDataset`, as shards that can be read again from their starts."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.operation import UNKNOWN, Fingerprint
from jaxfeed.plan.functions import Function
from jaxfeed.readers import sample
from jaxfeed.rows import as_given, collate
from jaxfeed.rows.spec import Schema
from jaxfeed.sources.generated import GeneratedShards

# The steps of `datasets` that give the same rows in the same order when run shard by shard. Others
# do not: `take(10)` would take a few rows from each shard, and `skip` would let held-out rows in.
_STEPS_BY_SHARD = frozenset(
    {
        "ArrowExamplesIterable",
        "ExamplesIterable",
        "FilteredExamplesIterable",
        "FormattedExamplesIterable",
        "MappedExamplesIterable",
        "RebatchedArrowExamplesIterable",
        "SelectColumnsIterable",
        "VerticallyConcatenatedMultiSourcesExamplesIterable",
    }
)


def is_iterable_dataset(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


class HuggingFaceShards(GeneratedShards):
    """The first row stands for the data, since a dataset does not say what its shards are."""

    name = "from_source"

    @classmethod
    def of_dataset(
        cls, dataset: Any, declared: Schema | None, version: str | None, by_shard: bool
    ) -> Any:
        count = dataset.num_shards
        if count > 1 and not _can_split(dataset, by_shard):
            logging.getLogger("jaxfeed").warning(
                "from_source reads this IterableDataset as one shard, not %d, since its rows or "
                "their order would change: it is shuffled, cut, interleaved, numbered or mapped in "
                "batches. So every host reads all of it, and resuming reads it from its start. To "
                "avoid that, do those steps on the Stream; for batches, pass by_shard=True.",
                count,
            )
            count = 1
        rows = _ShardRows(_independent(dataset), count)
        return cls(tuple(range(max(count, 1))), Function(cls.name, rows, declared, version))

    def with_objects(self, names: tuple[str, ...]) -> Self:
        call = functools.partial(_with_stored_structs, self.function.call, names)
        function = dataclasses.replace(self.function.with_objects(names), call=call)
        return dataclasses.replace(self, function=function)

    def fingerprint(self) -> Fingerprint:
        version = self.function.version
        data = self._first_row if version is None else None
        return Fingerprint(files=len(self.shards), versions=version, data=data)

    @lazy
    def _first_row(self) -> object:
        collator, digest = collate.Collator(self.schema, 1), hashlib.blake2b(digest_size=8)
        try:
            every_row = itertools.chain.from_iterable(map(self._rows, self.shards))
            collator.add(next(every_row))
        except Exception:  # its error arrives when it is due
            return UNKNOWN
        sample.add_first_row(digest, collator.columns())
        return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class _ShardRows:
    dataset: Any
    count: int

    __name__ = "IterableDataset"

    def __call__(self, shard: int) -> Any:
        if self.count <= 1:
            return _independent(self.dataset)
        return self.dataset.shard(self.count, shard)


def _with_stored_structs(
    rows_of: Callable[[int], Any], names: tuple[str, ...], shard: int
) -> Iterator[Any]:
    for row in rows_of(shard):
        yield row | {name: as_given.stored_structs(row[name]) for name in names}


def _is_step(value: Any) -> bool:
    return hasattr(value, "shard_data_sources")


def _can_split(dataset: Any, allows_batches: bool) -> bool:
    def is_by_shard(step: Any) -> bool:
        inputs = getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
        return (
            type(step).__name__ in _STEPS_BY_SHARD
            and not getattr(step, "with_indices", False)
            and not getattr(step, "drop_last_batch", False)
            and (allows_batches or not getattr(step, "batched", False))
            and all(map(is_by_shard, filter(_is_step, inputs)))
        )

    is_moved = dataset.epoch or dataset._distributed or dataset._starting_state_dict
    return not is_moved and is_by_shard(dataset._ex_iterable)


def _independent(dataset: Any) -> Any:
    """Copies a dataset's steps, but not its data or functions.

    Each step notes its position in itself, so two passes over the same steps would lose rows.
    """

    def copied(holder: Any) -> Any:
        twin = object.__new__(type(holder))
        for name, value in vars(holder).items():
            if type(value) is list and value and _is_step(value[0]):
                value = list(map(copied, value))
            setattr(twin, name, copied(value) if _is_step(value) else value)
        return twin

    twin = copied(dataset)
    twin._epoch = dataset.epoch  # with PyTorch it is a tensor, changed in place
    return twin
