"""Parses `tf.train.Example` and `SequenceExample` records straight into columns."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.readers.nested import Leaf, NestedColumn
from jaxfeed.rows import leaves, ragged
from jaxfeed.rows.columns import Allocate, Column
from jaxfeed.rows.indices import first
from jaxfeed.rows.spec import Array, Schema, Spec, dtype_name

_LISTS = ("nothing", "bytes", "floats", "integers")  # by their field's number in a Feature
_MALFORMED = "is not a well-formed tf.train.Example"
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype("<f4")


class Cures(NamedTuple):
    """What a reader tells its user to do about each kind of bad record."""

    malformed: str
    wrong_kind: str
    not_text: str


class Parses(Protocol):
    """Turns Examples into columns: `Parser` by a user's specs, and `TfdsParser` by TFDS's."""

    schema: Schema

    def options(self) -> Any: ...

    def parse(self, data: Array, spans: Array, request: ReadRequest) -> list[Column]: ...


_OWN_SPECS = Cures(
    "For other records, omit features=", "Mend its Spec", "Give its Spec the dtype bytes"
)


class Parser:
    """Both kinds of record keep `features` in field 1; a SequenceExample has `sequences` in 2."""

    def __init__(self, features: Any, sequences: Any, defaults: Any) -> None:
        specs = _specs("features", features)
        self._sequences = _specs("sequences", sequences)
        if both := specs.keys() & self._sequences.keys():
            raise SpecError(f"{min(both)!r} is in both features and sequences. Read it as one.")
        specs |= self._sequences
        if not specs:
            raise SpecError("features is empty. Name at least one, or omit it for raw records.")
        if unknown := set(defaults or ()) - specs.keys():
            raise SpecError(f"defaults names {min(unknown)!r}, but the features are {list(specs)}.")
        self._defaults = {n: self._default(n, specs[n], v) for n, v in (defaults or {}).items()}
        self.schema, self._leaves = nested.arranged(Leaf((n,), spec) for n, spec in specs.items())

    def _default(self, name: str, spec: Spec, value: Any) -> Array:
        value = value.decode() if isinstance(value, bytes) and spec.dtype is str else value
        value = value.encode() if isinstance(value, str) and spec.dtype is bytes else value
        array = leaves.conform(value, Spec(None, spec.dtype), f"defaults[{name!r}]")
        if name in self._sequences and array.ndim:
            raise SpecError(f"defaults[{name!r}] pads a sequence's steps, so must be one value.")
        if name not in self._sequences and spec.is_fixed and not array.ndim:
            return np.broadcast_to(array, [size or 0 for size in spec.shape or ()])
        if name not in self._sequences and not spec.admits(array.shape):
            raise leaves.wrong_shape(f"defaults[{name!r}]", array.shape, spec, "")
        return array

    def refuse_absent(self, samples: Iterable[Iterable[bytes]]) -> None:
        """Refuses a feature that no sampled record has. It would give empty rows, not an error."""
        may_be_empty = (
            f for f in self._leaves if f.keys[0] in self._sequences or not f.spec.is_fixed
        )
        absent = {leaf.keys[0] for leaf in may_be_empty} - self._defaults.keys()
        records, count = itertools.chain.from_iterable(samples), 0
        while absent and (record := next(records, None)) is not None:
            absent, count = {name for name in absent if _key_of(name) not in record}, count + 1
        if absent and count:
            raise SpecError(
                f"None of the {count} records sampled has the feature(s) {sorted(absent)}. Check "
                "the spelling. If one is rare, give it a value in defaults=: [] for a feature, or "
                "what to pad with for a sequence."
            )

    def options(self) -> Any:
        return [list(self._sequences), {n: repr(v.tolist()) for n, v in self._defaults.items()}]

    def parse(self, data: Array, spans: Array, request: ReadRequest) -> list[Column]:
        """Parses the records at `spans` of `data`, and only the fields that are wanted."""
        wanted = [self._leaves[number] for number in request.wanted(len(self._leaves))]
        found: dict[Leaf, Column] = {}
        filled: list[Array] = []
        for field, build in ((1, self._feature), (2, self._sequence)):
            if own := [
                leaf for leaf in wanted if (leaf.keys[0] in self._sequences) == (field == 2)
            ]:
                located = locate(data, spans, [leaf.keys[0] for leaf in own], field)
                for leaf, places in zip(own, located, strict=True):
                    found[leaf] = build(data, places, leaf, request.allocate, filled)
        nested.count_filled(request, filled)
        return [found[leaf] for leaf in wanted]

    def _feature(
        self, data: Array, spans: Array, leaf: Leaf, allocate: Allocate, filled: list[Array]
    ) -> Column:
        lists = NestedColumn(leaf)
        values, counts, missing = values_at(data, spans, lists, allocate)
        default = self._defaults.get(leaf.keys[0])
        if default is not None and missing.any():
            filled.append(np.flatnonzero(missing))
            values, counts = with_fill(values, counts, missing, default.ravel())
        elif leaf.spec.is_fixed and (row := first(missing)) is not None:
            raise lists.refuse(row, "is missing. Check the name, or give it a value in defaults=")
        return reshaped(values, counts, leaf.spec.shape, lists, _OWN_SPECS.wrong_kind)

    def _sequence(
        self, data: Array, spans: Array, leaf: Leaf, allocate: Allocate, filled: list[Array]
    ) -> Column:
        from jaxfeed.readers.examples import example_kernels as kernels

        shape: Any = leaf.spec.shape
        steps = np.empty(len(spans), np.int64)
        if (row := kernels.members(data, spans, steps, np.empty((0, 2), np.int64))) >= 0:
            raise BadRecordError(row, f"{leaf} {_MALFORMED}. {_OWN_SPECS.malformed}")
        kernels.members(data, spans, steps, features := np.empty((steps.sum(), 2), np.int64))
        default = self._defaults.get(leaf.keys[0])
        lists = NestedColumn(
            Leaf(leaf.keys, leaf.spec, None if default is None else default[()]), [steps], filled
        )
        values, counts, _ = values_at(data, features, lists, allocate)
        step = math.prod(size for size in shape[1:] if size is not None)
        varies = len(shape) > 1 and shape[1] is None
        if (place := first(counts % step if varies else counts != step)) is not None:
            raise lists.refuse(place, f"has a step that {_misfit(counts[place], shape[1:])}")
        for size in shape[1:]:
            entries = int(lists.sizes[-1].sum())
            lists.sizes.append(counts // step if size is None else np.full(entries, size))
        try:
            return lists.column(values)
        except BadRecordError as error:
            raise BadRecordError(error.row, error.why.replace("nulls=", "defaults=")) from None


def _key_of(name: str) -> bytes:
    """Returns a feature's name as a record holds it, between its length and its value's tag."""
    return b"%c%s\x12" % (len(key), key) if len(key := name.encode()) < 128 else key


def _specs(option: str, given: Any) -> dict[str, Spec]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{option} is {given!r}. Pass a dict of names and jf.Spec(shape, dtype).")
    for name, spec in (given or {}).items():
        where = f"{option}[{name!r}] is {spec!r}"
        if not isinstance(name, str) or not isinstance(spec, Spec):
            raise TypeError(f'{where}. Write {{"name": jf.Spec(shape, dtype)}}.')
        if not spec.is_text and not nested.is_real(spec):
            raise SpecError(f"{where}, but an Example holds only integers, floats and bytes.")
        if spec.shape is None or 0 in spec.shape:
            raise SpecError(f"{where}. Give each axis a size of at least 1, or None.")
        if option == "features" and spec.shape.count(None) > 1:
            raise SpecError(f"{where}, but a feature is a flat list. Leave at most one axis free.")
        if option == "sequences" and (not spec.shape or None in spec.shape[2:]):
            raise SpecError(f"{where}. Axis 0 counts the steps; only it and axis 1 may be free.")
    return dict(given or {})


def _misfit(count: int, shape: Any) -> str:
    return f"holds {count} value(s), which do not make the shape {shape}. Mend its Spec"


def with_fill(values: Array, counts: Array, missing: Array, fill: Array) -> tuple[Array, Array]:
    """Gives the values `fill` to each record that is `missing`. Returns the values and counts."""
    places = np.repeat(ragged.offsets_of(counts)[:-1][missing], len(fill))
    values = np.insert(values, places, np.tile(fill, int(missing.sum())))
    return values, np.where(missing, len(fill), counts)


def free_sizes(counts: Array, shape: Any, lists: NestedColumn, cure: str) -> Array:
    """Returns the size of the free axis that each record's count of values makes in `shape`."""
    step = math.prod(size for size in shape if size is not None)
    if (row := first(counts % step if None in shape and step else counts != step)) is not None:
        why = f"holds {counts[row]} value(s), which do not make the shape {shape}"
        raise lists.refuse(row, f"{why}. {cure}")
    return counts // max(step, 1)


def reshaped(values: Array, counts: Array, shape: Any, lists: NestedColumn, cure: str) -> Column:
    """Cuts flat values into rows of a shape that has at most one free axis."""
    free = free_sizes(counts, shape, lists, cure)
    if None not in shape:
        return values.reshape(len(counts), *shape)
    if shape[0] is None:
        offsets = ragged.offsets_of(free)
        return ragged.unchecked(values.reshape(offsets[-1], *shape[1:]), offsets)
    rows = zip(np.split(values, np.cumsum(counts)[:-1]), free.tolist(), strict=True)
    return [row.reshape([size if n is None else n for n in shape]) for row, size in rows]


def joined(records: Array) -> tuple[Array, Array]:
    """Returns some records, which are `bytes`, end to end, and the span of each."""
    edges = ragged.offsets_of(list(map(len, records)))
    data = np.frombuffer(bytearray().join(records), np.uint8)
    return data, np.column_stack([edges[:-1], edges[1:]])


def locate(
    data: Array, spans: Array, names: Sequence[str], field: int = 1, cures: Cures = _OWN_SPECS
) -> Array:
    """Returns `[name, record] -> span` for the entries of a map. One that is absent has -1."""
    from jaxfeed.readers.examples import example_kernels as kernels

    encoded = [name.encode() for name in names]
    edges = ragged.offsets_of(list(map(len, encoded)))
    located = np.full((len(names), len(spans), 2), -1)
    text = np.frombuffer(bytearray(b"".join(encoded)), np.uint8)
    if (row := kernels.locate(data, spans, field, text, edges, located)) >= 0:
        raise BadRecordError(row, f"it {_MALFORMED}. {cures.malformed}")
    return located


def list_kind(spec: Spec) -> int:
    """Returns which of a Feature's lists holds values of this spec."""
    return _LISTS.index(
        "bytes" if spec.is_text else "integers" if spec.storage.kind in "biu" else "floats"
    )


def values_at(
    data: Array, spans: Array, lists: NestedColumn, allocate: Allocate, cures: Cures = _OWN_SPECS
) -> tuple[Array, Array, Array]:
    """Returns the values of the Features at `spans`, how many each has, and which have no list."""
    from jaxfeed.readers.examples import example_kernels as kernels

    def check(malformed: int) -> None:
        if malformed >= 0:
            raise lists.refuse(malformed, f"{_MALFORMED}. {cures.malformed}")

    spec = lists.leaf.spec
    kind = list_kind(spec)
    kinds, counts = np.empty((2, len(spans)), np.int64)
    check(kernels.open_features(data, spans, kinds, inner := np.empty_like(spans)))
    if (place := first((kinds != kind) & (kinds != 0))) is not None:
        why = f"holds {_LISTS[kinds[place]]}, not {dtype_name(spec.dtype)}. {cures.wrong_kind}"
        raise lists.refuse(place, why)
    if kind == kernels.BYTES:
        check(kernels.members(data, inner, counts, np.empty((0, 2), np.int64)))
        kernels.members(data, inner, counts, strings := np.empty((counts.sum(), 2), np.int64))
        values = _strings(data, strings, NestedColumn(lists.leaf, [*lists.sizes, counts]), cures)
        return values, counts, kinds == 0
    check(kernels.count_numbers(data, inner, kind, counts))
    values = allocate((int(counts.sum()),), _FLOAT32 if kind == kernels.FLOATS else _INT64)
    if kind == kernels.FLOATS:
        kernels.copy_floats(data, inner, values.view(np.uint8))
    else:
        check(kernels.decode_integers(data, inner, values))
    if values.dtype != spec.storage:
        values = nested.narrowed(values, NestedColumn(lists.leaf, [*lists.sizes, counts]), allocate)
    return values, counts, kinds == 0


def _strings(data: Array, spans: Array, lists: NestedColumn, cures: Cures) -> Array:
    view = data.data
    pairs = zip(*spans.T.tolist(), strict=True)
    found: list[Any] = [view[start:stop].tobytes() for start, stop in pairs]
    for place, raw in enumerate(found if lists.leaf.spec.dtype is str else ()):
        try:
            found[place] = raw.decode()
        except UnicodeDecodeError:
            raise lists.refuse(place, f"is not UTF-8 text. {cures.not_text}") from None
    return nested.objects(found, len(found))
