"""Parses the `tf.train.Example` records that TFDS writes into columns, by their features."""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested
from jaxfeed.readers.examples import examples
from jaxfeed.readers.examples.examples import Cures
from jaxfeed.readers.nested import NestedColumn
from jaxfeed.readers.tfds.tfds_features import Feature
from jaxfeed.rows import ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import Array, Shape, Spec
from jaxfeed.storage import limits

_AGAIN = "Prepare or copy the dataset again"
CURES = Cures(
    _AGAIN,
    "Check that features.json belongs to these shards",
    "Leave it out of columns=, or read it as bytes with read_tfrecord or read_array_record",
)


class TfdsParser:
    """Each feature is one or more of an Example's flat lists. See `Feature.stored`.

    Attributes:
        lists: For each feature, the names of its lists with the spec of a value in each.
    """

    def __init__(self, features: Iterable[Feature]) -> None:
        self.schema, leaves = nested.arranged(features)
        self.features = cast(tuple[Feature, ...], leaves)
        self.lists = [feature.stored() for feature in self.features]
        self._readers = list(map(_FeatureReader, self.features))

    def options(self) -> Any:
        return [[f.sequences, f.encoding, repr(f.fill), repr(f.default)] for f in self.features]

    def names(self, numbers: Iterable[int]) -> list[str]:
        """Returns the names of the lists of the numbered features."""
        return [name for number in numbers for name in self.lists[number]]

    def parse(self, data: Array, spans: Array, request: ReadRequest) -> list[Column]:
        """Parses the records at `spans` of `data`, and only the fields that are wanted."""
        wanted, filled = request.wanted(len(self.features)), list[Array]()
        distinct = list(dict.fromkeys(wanted))
        located = examples.locate(data, spans, self.names(distinct), cures=CURES)
        found = self.columns(data, located, distinct, request.allocate, filled)
        nested.count_filled(request, filled)
        return [found[distinct.index(number)] for number in wanted]

    def columns(
        self,
        data: Array,
        located: Iterable[Array],
        numbers: Sequence[int],
        allocate: Allocate,
        filled: list[Array],
    ) -> list[Column]:
        """Builds the numbered features, given the spans of each of their lists in turn."""
        lists = iter(located)
        return [self._readers[number].column(data, lists, allocate, filled) for number in numbers]


class _FeatureReader:
    """An *entry* is one tensor, image or text. Sequences arrange a row's entries in levels."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._rows = NestedColumn(feature)  # has no levels, so a place in it is a row
        stored = feature.stored().values()
        self._lists = [NestedColumn(dataclasses.replace(feature, spec=spec)) for spec in stored]

    def column(
        self, data: Array, located: Iterator[Array], allocate: Allocate, filled: list[Array]
    ) -> Column:
        feature = self._feature
        (values, counts, missing), *others = [
            examples.values_at(data, next(located), lists, allocate, CURES) for lists in self._lists
        ]
        if feature.encoding == "none" and values.dtype != feature.spec.storage:
            values = values.view(np.uint64)
        if feature.encoding == "none" and feature.sequences < 2:
            if feature.spec.is_fixed and missing.any():  # any other is empty, as in TFDS
                fill = self._fill(missing, filled).ravel()
                values, counts = examples.with_fill(values, counts, missing, fill)
            return self._reshaped(values, counts, feature.shape)

        shapes = others.pop(0)[:2] if feature.stores_shapes else None
        if feature.encoding == "none":
            counts = self._divided(counts, (None, *feature.entry_shape))
        elif not feature.sequences:
            if missing.any():
                values, counts, shapes = self._with_stand_ins(
                    values, counts, shapes, missing, filled
                )
            self._divided(counts, ())
        levels = self._levels(counts, [pair[:2] for pair in others]) if feature.sequences else []
        entries = NestedColumn(feature, levels, filled)
        if feature.encoding == "none":
            sizes = np.tile(np.array(feature.entry_shape, np.int64), (int(counts.sum()), 1))
        else:
            values, sizes = self._decoded(values, counts, shapes, entries, allocate)
        return self._arranged(values, sizes, entries)

    def _fill(self, missing: Array, filled: list[Array]) -> Array:
        """Returns the values that stand for a feature that some records lack, and counts those."""
        feature = self._feature
        if (fill := feature.default if feature.fill is None else feature.fill) is None:
            cure = f'Pass nulls={{{feature}: value}} or nulls="zero", or leave it out of columns='
            raise self._rows.refuse(int(missing.argmax()), f"is missing. {cure}")
        filled.append(np.flatnonzero(missing))
        return np.full([size or 0 for size in feature.shape], fill, feature.spec.storage)

    def _with_stand_ins(
        self, strings: Array, counts: Array, shapes: Any, missing: Array, filled: list[Array]
    ) -> tuple[Array, Array, Any]:
        fill = self._fill(missing, filled)
        raw = zlib.compress(fill.tobytes()) if self._feature.encoding == "zlib" else fill.tobytes()
        shapes = shapes and examples.with_fill(shapes[0], shapes[1], missing, np.array(fill.shape))
        return *examples.with_fill(strings, counts, missing, nested.objects([raw], 1)), shapes

    def _divided(self, counts: Array, shape: Shape) -> Array:
        return examples.free_sizes(counts, shape, self._rows, CURES.wrong_kind)

    def _reshaped(self, values: Array, counts: Array, shape: Any) -> Column:
        return examples.reshaped(values, counts, shape, self._rows, CURES.wrong_kind)

    def _levels(self, entries: Array, lengths: list[tuple[Array, Array]]) -> list[Array]:
        """Returns the length of each sequence, level by level, once they are seen to add up."""
        below = [counts for _, counts in lengths[1:]] + [entries]
        for (sizes, counts), expected in zip(lengths, below, strict=False):
            owners = np.repeat(np.arange(len(counts)), counts)
            wrong = np.bincount(owners, sizes, len(counts)) != expected
            wrong[owners[sizes < 0]] = True
            if (row := first(wrong)) is not None:
                raise self._rows.refuse(row, f"has sequences whose lengths do not add up. {_AGAIN}")
        return [lengths[0][1], *(sizes for sizes, _ in lengths)] if lengths else [entries]

    def _decoded(
        self, strings: Array, counts: Array, shapes: Any, entries: NestedColumn, allocate: Allocate
    ) -> tuple[Array, Array]:
        """Returns the values of tensors that are stored as strings, and the shape of each."""
        shape, dtype = self._feature.entry_shape, self._feature.spec.storage
        declared = np.array([-1 if size is None else size for size in shape], np.int64)
        if shapes is None:
            sizes = np.tile(declared, (len(strings), 1))
        elif (row := first(shapes[1] != counts * len(shape))) is not None:
            raise self._rows.refuse(row, f"lacks the shape of a tensor. {_AGAIN}")
        else:
            sizes = shapes[0].reshape(len(strings), len(shape))
            wrong = (sizes < 0) | ((declared >= 0) & (sizes != declared))
            if (place := first(wrong.any(axis=1))) is not None:
                raise entries.refuse(place, f"is {sizes[place].tolist()}, not {shape}. {_AGAIN}")
        is_known = shapes is not None or None not in shape
        step = np.abs(sizes.prod(axis=1, dtype=float)) * dtype.itemsize
        too_large = f"unpacks to over the limit of {limits.RECORD_BYTES} bytes. Leave it out"
        if (place := first(step > limits.RECORD_BYTES)) is not None:
            raise entries.refuse(place, too_large)
        step, raw = step.astype(np.int64), strings.tolist()
        for place, size in enumerate(step.tolist() if self._feature.encoding == "zlib" else ()):
            most, unpacker = size if is_known else limits.RECORD_BYTES, zlib.decompressobj()
            try:
                raw[place] = unpacker.decompress(raw[place], most + 1)
            except zlib.error as error:
                raise entries.refuse(place, f"is not zlib data ({error}). {_AGAIN}") from None
            if len(raw[place]) > limits.RECORD_BYTES:
                raise entries.refuse(place, too_large)
            if len(raw[place]) <= most and not unpacker.eof:
                raise entries.refuse(place, f"has zlib data that is cut short. {_AGAIN}")
        nbytes = np.fromiter(map(len, raw), np.int64, len(raw))
        misfit = nbytes != step if is_known else nbytes % np.maximum(step, 1)
        if (place := first(misfit)) is not None:
            wanted = Spec(sizes[place].tolist() if is_known else shape, dtype)
            why = f"has {nbytes[place]} bytes, which do not make a {wanted}. {CURES.wrong_kind}"
            raise entries.refuse(place, why)
        if not is_known:
            sizes[:, shape.index(None)] = nbytes // np.maximum(step, 1)
        edges = ragged.offsets_of(nbytes).tolist()
        values = allocate((edges[-1] // dtype.itemsize,), dtype)
        view = values.view(np.uint8).data
        for start, stop, string in zip(edges, edges[1:], raw, strict=False):
            view[start:stop] = string
        return values, sizes

    def _arranged(self, values: Array, sizes: Array, entries: NestedColumn) -> Column:
        """Makes rows of entries that have the shapes `sizes`."""
        feature, levels = self._feature, entries.sizes
        if len(levels) < 2 and None not in feature.entry_shape:
            per_row = levels[0] if levels else np.ones(len(sizes), np.int64)
            step = math.prod(cast(Any, feature.entry_shape))
            return self._reshaped(values, per_row * step, feature.shape)
        if not levels:
            parts = np.split(values, np.cumsum(sizes.prod(axis=1))[:-1])
            return list(map(np.reshape, parts, sizes.tolist()))
        if len(levels) == 1 and levels[0].all():
            starts = ragged.offsets_of(levels[0])[:-1]
            shapes = np.column_stack([levels[0], sizes[starts]])
            is_even = (sizes == np.repeat(sizes[starts], levels[0], axis=0)).all()
            if is_even and all(map(feature.spec.admits, shapes.tolist())):
                parts = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
                return list(map(np.reshape, parts, shapes.tolist()))
        for axis in range(sizes.shape[1]):
            levels.append(np.repeat(sizes[:, axis], sizes[:, :axis].prod(axis=1)))
        return entries.column(values)
