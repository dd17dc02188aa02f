"""`sliding`: overlapping runs of consecutive rows, or of the steps within each row."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.context import Context
from jaxfeed.contracts.block_op import ItemShapes
from jaxfeed.contracts.column_source import SCATTERED
from jaxfeed.contracts.operation import Fingerprint
from jaxfeed.contracts.step_source import StepReader, StepSource
from jaxfeed.errors import DataError, NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.metering import spans
from jaxfeed.plan import measuring
from jaxfeed.plan.adapters import SourceNode
from jaxfeed.plan.node import Node, Unary
from jaxfeed.plan.request import Report, Request
from jaxfeed.rows import columns, ragged, tree
from jaxfeed.rows.columns import Allocate, Column, LazyRagged
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT, first, locate
from jaxfeed.rows.lookup import Lookup
from jaxfeed.rows.spec import Array, Field, Schema, Spec
from jaxfeed.storage import limits
from jaxfeed.storage.progress import progress

_WHOLE_BYTES = 1 << 24  # of the rows that are held at a time, if they must be read whole
_MOST_ROWS = 1 << 16
_LONGEST = limits.PADDED_ENTRIES


@dataclasses.dataclass(frozen=True, eq=False)
class _Sliding(Unary):
    """Runs of `size` steps, which start every `stride`. With `pad`, they may reach past the end."""

    name = "sliding"

    size: int
    stride: int
    pad: bool

    @property
    def stepped(self) -> tuple[int, ...]:
        """The numbers of the parent's fields that hold steps."""
        raise NotImplementedError

    def run_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        raise NotImplementedError

    def runs(self, request: Request, numbers: tuple[int, ...]) -> list[Column]:
        """Returns the requested runs in the parent's numbered fields."""
        raise NotImplementedError

    def valid(self, index: Array) -> Array:
        """Returns how many steps of each run are no padding."""
        raise NotImplementedError

    def runs_in(self, steps: Any) -> Any:
        last_start = steps - (1 if self.pad else self.size)
        return (last_start // self.stride + 1) * (last_start >= 0)

    def unused_in(self, steps: Any) -> Any:
        """Counts the steps that lie between runs, or after the last."""
        runs = self.runs_in(steps)
        skipped = (runs - 1) * max(self.stride - self.size, 0)
        after = steps - (runs - 1) * self.stride - self.size
        return (skipped + after * (after > 0)) * (runs > 0)

    @lazy
    def schema(self) -> Schema:
        fields = list(self.parent.schema.fields)
        for number in self.stepped:
            if (field := fields[number]).spec.dtype is object:
                raise SpecError(field.complaint)
            shape = None if field.spec.shape is None else self.run_shape(field.spec.shape)
            fields[number] = Field(field.path, Spec(shape, field.spec.dtype), field.is_inferred)
        schema = Schema(self.parent.schema.structure, tuple(fields))
        added = {"step_valid": Spec((self.size,), bool)}
        return schema.extended(added, "sliding(pad=True)") if self.pad else schema

    @lazy
    def _inputs(self) -> list[int | None]:
        return self.schema.columns_of(self.parent.schema)

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        return Node.item_shapes(self, start, stop)

    def knows_lengths(self, column: int) -> bool:
        number = self._inputs[column]
        return number is None or number in self.stepped or self.parent.knows_lengths(number)

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [ENDLESS]

    def produce(self, request: Request) -> list[Column]:
        inputs = [self._inputs[column] for column in request.wanted(len(self._inputs))]
        numbers = tuple(dict.fromkeys(number for number in inputs if number is not None))
        found: dict[int | None, Column]
        if request.lengths:
            found = {number: np.full(len(request), self.size) for number in inputs}
            if carried := tuple(number for number in numbers if number not in self.stepped):
                asked = self.upstream(request).replace(columns=carried)
                found.update(zip(carried, self.parent.read(asked), strict=True))
        else:
            found = dict(zip(numbers, self.runs(request, numbers) if numbers else (), strict=True))
            if None in inputs:
                out = request.allocate((len(request), self.size), np.dtype(bool))
                found[None] = np.less(np.arange(self.size), self.valid(request.index)[:, None], out)
        return [found[number] for number in inputs]

    def _fail(self, error: Exception, request: Request, row: int) -> Exception:
        self.blame(error, request, row, self.name)
        return error


class SlidingRows(_Sliding):
    """Runs of consecutive rows. A row that several requested runs share is read once."""

    @lazy
    def stepped(self) -> tuple[int, ...]:
        return tuple(range(len(self.parent.schema.fields)))

    def run_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return self.size, *shape

    @lazy
    def length(self) -> Any:
        return ENDLESS if self.parent.length == ENDLESS else self.runs_in(self.parent.length)

    def left_out(self) -> collections.Counter[str]:
        rows = 0 if self.parent.length == ENDLESS else self.parent.length
        unused = self.unused_in(rows) if self.length else rows
        return super().left_out() + collections.Counter(unused_steps=unused)

    def fingerprint(self, rows_read: int) -> Fingerprint:
        return Fingerprint(structure=[None, self.pad], lengths=[self.size, self.stride])

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [rows_read * self.stride + self.size]

    def valid(self, index: Array) -> Array:
        rows = min(self.parent.length, INDEX_LIMIT - 1)
        return cast(Array, np.minimum(rows - index * self.stride, self.size))

    def upstream(self, request: Request) -> Request:
        """Returns the request for the first row of each run."""
        if int(request.index.max()) * self.stride + self.size > INDEX_LIMIT:
            raise IndexError("A run of sliding reaches past row 2**63, which cannot be read.")
        bound, locality = request.rows_read_bound, request.locality
        if locality not in (None, SCATTERED):
            locality = locality[0] * self.stride, locality[1] * self.stride
        return request.replace(
            index=request.index * self.stride,
            order_epoch=np.zeros_like(request.order_epoch),
            rows_read_bound=None if bound is None else self.parent_rows_read(bound)[0],
            locality=locality,
        )

    def runs(self, request: Request, numbers: tuple[int, ...]) -> list[Column]:
        firsts, valid = self.upstream(request), self.valid(request.index)
        is_real = np.arange(self.size) < valid[:, None]
        owners, offsets = np.nonzero(is_real)
        asked = firsts.select(owners, index=firsts.index[owners] + offsets).replace(columns=numbers)
        if self.parent.has_lookups and is_real.all():  # reading again costs no more than copying
            found: Any = self.parent.read(asked)
            return [rows.reshape(len(request), self.size, *rows.shape[1:]) for rows in found]
        chosen, which = _distinct(asked)
        found = self.parent.read(asked.select(chosen).as_input().replace(columns=numbers))
        answer = []
        for number, column in zip(numbers, found, strict=True):
            field = self.parent.schema.fields[number]
            if columns.is_uniform(column):
                rows = columns.as_dense(column, columns.row_shape(column, 0))
                shape = len(request), self.size, *rows.shape[1:]
                out = request.allocate(shape, field.spec.storage)
                if is_real.all():
                    columns.gather(rows, which, out.reshape(len(which), *rows.shape[1:]))
                else:
                    out[is_real], out[~is_real] = rows[which], field.spec.zero
                answer.append(cast(Column, out))
            else:
                runs = np.split(which, np.cumsum(valid)[:-1])
                answer.append(self._stacked(columns.arrays(column), runs, field, request))
        return answer

    def _stacked(
        self, rows: list[Array], runs: list[Array], field: Field, request: Request
    ) -> Column:
        stacked = []
        for number, run in enumerate(runs):
            if len(shapes := sorted({rows[row].shape for row in run})) > 1:
                error = SpecError(
                    f"sliding: row{field.path} has the shapes {shapes[0]} and {shapes[-1]} in one "
                    "run, so they cannot be stacked. Pad it in a map first; for runs along its "
                    "own first axis, pass within=."
                )
                raise self._fail(error, request, number)
            stacked.append(_padded(np.stack([rows[row] for row in run]), self.size, field.spec))
        return stacked


@dataclasses.dataclass(frozen=True, eq=False)
class SlidingSteps(_Sliding):
    """Runs along the first axis of some fields of each row.

    Attributes:
        numbers: Those fields.
        steps: The length of each row in them.
        reader: Reads steps without the rest of their rows, if the source can.
    """

    numbers: tuple[int, ...]
    steps: Array
    reader: StepReader | None

    @property
    def stepped(self) -> tuple[int, ...]:
        return self.numbers

    def run_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return self.size, *shape[1:]

    @lazy
    def _first_runs(self) -> Array:
        return ragged.offsets_of(self.runs_in(self.steps))

    @lazy
    def length(self) -> int:
        return int(self._first_runs[-1])

    def left_out(self) -> collections.Counter[str]:
        return super().left_out() + self._left_out

    @lazy
    def _left_out(self) -> collections.Counter[str]:
        short, unused = self.runs_in(self.steps) == 0, self.unused_in(self.steps)
        return collections.Counter(dropped_rows=int(short.sum()), unused_steps=int(unused.sum()))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        paths = [self.parent.schema.fields[number].path for number in self.numbers]
        steps = hashlib.blake2b(self.steps.astype("<i8").tobytes()).hexdigest()
        return Fingerprint(structure=[paths, self.pad], lengths=[self.size, self.stride, steps])

    def valid(self, index: Array) -> Array:
        rows, runs = locate(self._first_runs, index)
        return cast(Array, np.minimum(self.steps[rows] - runs * self.stride, self.size))

    def upstream(self, request: Request) -> Request:
        return request.replace(
            index=locate(self._first_runs, request.index)[0],
            order_epoch=np.zeros_like(request.order_epoch),
            rows_read_bound=None,
            locality=request.locality and SCATTERED,
        )

    def runs(self, request: Request, numbers: tuple[int, ...]) -> list[Column]:
        asked = self.upstream(request).replace(columns=numbers, python_rows=False)
        starts = locate(self._first_runs, request.index)[1] * self.stride
        valid = self.valid(request.index)
        if self.reader is not None:
            source, direct = _source_of(self.parent, asked)
            if (self.reader.counts(direct.index) >= 0).all():
                try:
                    read = self.reader.read
                    found = spans.timed(source.label, list, read, direct, starts, starts + valid)
                except RowError as wrapper:
                    request.report.failed_step = int(request.step[wrapper.row])
                    raise wrapper.error from None
                return [
                    self._filled(number, column, valid, request.allocate)
                    for number, column in zip(numbers, found, strict=True)
                ]
        if self.parent.has_lookups:
            lookups = self.parent.lookups(asked.replace(columns=None))
            return [
                self._looked_up(n, lookups[n], starts, valid, request.allocate) for n in numbers
            ]
        return self._from_whole_rows(request, asked, starts, valid)

    def _looked_up(
        self, number: int, lookup: Lookup, starts: Array, valid: Array, allocate: Allocate
    ) -> Column:
        """Copies runs straight from the one array that holds a field of all rows."""
        if number not in self.numbers:
            return lookup.copy(lookup.rows, allocate)
        if (stored := lookup.stored()).flags.c_contiguous:
            return self._cut(number, stored, lookup.rows, starts, valid, allocate)
        places = np.minimum(starts[:, None] + np.arange(self.size), stored.shape[1] - 1)
        runs = stored[lookup.rows[:, None], places]
        return self._cut(number, runs, np.arange(len(runs)), 0 * starts, valid, allocate)

    def _filled(self, number: int, steps: Column, valid: Array, allocate: Allocate) -> Column:
        """Makes runs of a column that holds just their steps."""
        if number not in self.numbers:
            return steps
        if isinstance(steps, ragged.Ragged) and (valid == self.size).all():
            return steps.values.reshape(len(valid), self.size, *steps.values.shape[1:])
        return self._cut(number, steps, np.arange(len(valid)), 0 * valid, valid, allocate)

    def _from_whole_rows(
        self, request: Request, asked: Request, starts: Array, valid: Array
    ) -> list[Column]:
        """Reads each row once, a few at a time, so that long rows do not fill the memory."""
        chosen, which = _distinct(asked)
        numbers, parts, places = cast(tuple[int, ...], asked.columns), [], []
        rows = asked.select(chosen).as_input().replace(columns=numbers, borrows=True)
        pace = request.context.resource((self, numbers), _Pace)
        for part, found in pace.read(self.parent.read, rows):
            where = np.flatnonzero((part.start <= which) & (which < part.stop))
            allocate = request.allocate if len(where) == len(request) else np.empty
            own, answer = which[where] - part.start, []
            for number, column in zip(numbers, found, strict=True):
                if number not in self.numbers:
                    answer.append(_taken(column, own, allocate))
                    continue
                lengths, known = columns.lengths(column, own), self.steps[asked.index[where]]
                if (row := first(lengths != known)) is not None:
                    error = DataError(
                        f"sliding: row{self.parent.schema.fields[number].path} has {lengths[row]} "
                        f"steps, but had {known[row]} when the plan was built. Move whatever "
                        "changes the lengths to after sliding."
                    )
                    raise self._fail(error, request, int(where[row]))
                answer.append(self._cut(number, column, own, starts[where], valid[where], allocate))
            parts.append(answer)
            places.append(where)
        if len(parts) == 1:
            return parts[0]
        return [columns.scatter(c, places, request.allocate) for c in zip(*parts, strict=True)]

    def _cut(
        self,
        number: int,
        column: Column,
        rows: Array,
        starts: Array,
        valid: Array,
        allocate: Allocate,
    ) -> Column:
        """Returns, padded, `valid` steps from `starts` of each of these rows of a column."""
        spec = self.parent.schema.fields[number].spec
        if isinstance(column, list):
            runs = zip(rows.tolist(), starts.tolist(), (starts + valid).tolist(), strict=True)
            return [_padded(column[row][a:b], self.size, spec) for row, a, b in runs]
        if isinstance(column, np.ndarray):
            values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
            starts = starts + rows * column.shape[1]
        else:
            values, origins = columns.runs(column)
            starts = starts + origins[rows]
        out = allocate((len(rows) * self.size, *values.shape[1:]), spec.storage)
        places = np.arange(len(rows)) * self.size
        if (valid == self.size).all():
            columns.copy_runs(values, starts, out, places, valid)
        else:
            columns.pad_runs(values, starts, out, places, valid, spec.zero)
        return out.reshape(len(rows), self.size, *values.shape[1:])


def sliding(parent: Node, size: int, stride: int, within: Any, pad: bool) -> Node:
    """Builds the node. With `within`, that learns the length of every row."""
    if max(size, stride) > _LONGEST:
        raise SpecError(
            f"sliding: length={size} or stride={stride} is over the limit of {_LONGEST}. Lower it."
        )
    if within is None:
        (node := SlidingRows(parent, size, stride, pad)).check()
        return node
    if parent.length == ENDLESS:
        raise SpecError(
            f"sliding(within={within!r}) needs the length of every row, but this Dataset is "
            "endless. Slide first, and then repeat."
        )
    try:
        numbers = _fields_under(parent.schema, within)
    except NoRowsError:
        return SlidingRows(parent, size, stride, pad)  # which has no rows either
    unmeasured = SlidingSteps(parent, size, stride, pad, numbers, np.empty(0, np.int64), None)
    unmeasured.check()
    source = _source_of(parent, None)[0]
    op = source.op if isinstance(source, SourceNode) else None
    reader = op.steps(numbers) if isinstance(op, StepSource) else None
    return dataclasses.replace(unmeasured, steps=_measure(parent, numbers, reader), reader=reader)


def _fields_under(schema: Schema, name: Any) -> tuple[int, ...]:
    """Returns the numbers of the fields under a key, a position or a path."""
    spellings = [tree.subscript(name), f".{name}"]
    if isinstance(name, str) and name:
        spellings += [name, "".join(map(tree.subscript, name.split("/")))]
    elif isinstance(name, tuple) and name:
        spellings.append("".join(map(tree.subscript, name)))
    for spelling in spellings:
        under = (spelling + "[", spelling + ".")
        paths = enumerate(field.path for field in schema.fields)
        if numbers := tuple(n for n, path in paths if path == spelling or path.startswith(under)):
            break
    else:
        raise SpecError(
            f"sliding: within is {name!r}, but the rows are {schema.structure}. Name a field."
        )
    for field in (schema.fields[number] for number in numbers):
        if not field.spec.shape:
            raise SpecError(
                f"sliding: row{field.path} is {field.spec}, which has no first axis to slide "
                f"along. Move it out of {name!r}, or omit within= for runs of rows."
            )
    return numbers


def _source_of(node: Node, request: Any) -> tuple[Node, Request]:
    """Follows a request, if there is one, down through the nodes that only choose rows."""
    while isinstance(node, Unary) and type(node).produce is Unary.produce:
        request = None if request is None else node.upstream(request)
        node = node.parent
    return node, request


def _measure(rows: Node, numbers: tuple[int, ...], reader: StepReader | None) -> Array:
    """Returns the number of steps in each row, on which all the numbered fields must agree."""
    steps, pace = np.full(rows.length, -1), _Pace()
    is_known = measuring.has_lengths(rows, numbers)

    def read(request: Request) -> list[Column]:
        request = request.replace(columns=numbers, report=Report())
        return list(measuring.lengths(rows, request, numbers) if is_known else rows.read(request))

    context = Context(cache_bytes=lambda: 4 * _WHOLE_BYTES)
    with contextlib.closing(context), progress("sliding: measuring", rows.length, "row") as advance:
        for request in rows.first_items(context, rows.length, _MOST_ROWS):
            if reader is not None:
                steps[request.index] = reader.counts(_source_of(rows, request)[1].index)
            unknown = request.select(steps[request.index] < 0)
            advance(len(request) - len(unknown))
            for part, found in pace.read(read, unknown):
                lengths = np.array(found if is_known else list(map(columns.lengths, found)))
                if (row := first((lengths != lengths[0]).any(axis=0))) is not None:
                    odd = int((lengths[:, row] != lengths[0, row]).argmax())
                    one, other = (rows.schema.fields[numbers[n]].path for n in (0, odd))
                    error = DataError(
                        f"sliding: row{one} has {lengths[0, row]} steps, but row{other} has "
                        f"{lengths[odd, row]}. Give all the fields under within= the same length."
                    )
                    rows.blame(error, unknown, part.start + row, "sliding")
                    raise error
                steps[unknown.index[part]] = lengths[0]
                advance(lengths.shape[1])
    return steps


class _Pace:
    """Learns how many rows can be read together within a budget."""

    def __init__(self) -> None:
        self._rows = 1

    def read(
        self, read: Callable[[Request], list[Column]], request: Request
    ) -> Iterator[tuple[slice, list[Column]]]:
        start = 0
        while start < len(request):
            part = slice(start, start := min(start + (most := self._rows), len(request)))
            found = read(request.select(part))
            nbytes = columns.nbytes([c for c in found if not isinstance(c, LazyRagged)])
            fitting = _WHOLE_BYTES * (part.stop - part.start) // max(nbytes, 1)
            self._rows = max(min(fitting, 4 * most, _MOST_ROWS), 1)
            yield part, found


def _distinct(request: Request) -> tuple[Array, Array]:
    """Returns where each distinct row is first requested, and which of those each request is."""
    epochs, keys = request.random_epoch, request.index
    if (epochs != epochs[0]).any():
        ranks = [np.unique(each, return_inverse=True)[1] for each in (epochs, keys)]
        keys = ranks[0] * len(keys) + ranks[1]
    _, chosen, which = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(chosen)  # as requested, so that the earliest failure is met first
    return chosen[order], np.argsort(order)[which]


def _taken(column: Column, rows: Array, allocate: Allocate) -> Column:
    if isinstance(column, LazyRagged):
        column = ragged.unchecked(column.gather_values(np.empty), column.offsets)
    return columns.take(column, rows, allocate)


def _padded(steps: Array, size: int, spec: Spec) -> Array:
    run = np.empty((size, *steps.shape[1:]), spec.storage)
    run[: len(steps)], run[len(steps) :] = steps, spec.zero
    return run
