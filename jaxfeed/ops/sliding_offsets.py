"""`sliding` with offsets for each field, with episodes in a flat table, or padded by the edge."""

import collections
import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops import sliding_steps
from jaxfeed.ops.sliding import distinct_rows
from jaxfeed.plan import measuring
from jaxfeed.plan.contracts.column_source import SCATTERED
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import Node, Unary, blame, checked
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns, named, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import ENDLESS, locate
from jaxfeed.rows.spec import Array, Field, Schema, Spec
from jaxfeed.runtime.context import Context
from jaxfeed.storage import limits

_SCANNED_ROWS = 1 << 16  # at a time, to find the episodes


class Offsets(NamedTuple):
    """The steps that some fields get. `mask` has the keys of the field that tells the real ones."""

    numbers: range
    steps: tuple[int, ...]
    mask: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class SlidingOffsets(Unary):
    """Makes a row for each *anchor*: a row of the parent, from which the offsets count.

    Attributes:
        edges: The parent's row at which each episode starts, and then its length.
        one_step: The parent's fields that have a first axis of one step, which is taken off.
    """

    name = "sliding"

    offsets: tuple[Offsets, ...]
    stride: int
    pad: bool | str
    edges: Array
    one_step: tuple[int, ...] = ()

    @lazy
    def _steps_of(self) -> dict[int, tuple[int, ...]]:
        return {number: each.steps for each in self.offsets for number in each.numbers}

    @lazy
    def _margins(self) -> tuple[int, int]:
        """How many steps at each end of an episode cannot be anchors."""
        reach = [0, *(step for each in self.offsets for step in each.steps if not self.pad)]
        return -min(reach), max(reach)

    @lazy
    def _first_runs(self) -> Array:
        anchors = np.maximum(np.diff(self.edges) - sum(self._margins), 0)
        return ragged.offsets_of(-(-anchors // self.stride))

    @lazy
    def length(self) -> int:
        return int(self._first_runs[-1])

    @lazy
    def schema(self) -> Schema:
        """Each field's tag is its number in the parent or, for a mask, its `Offsets`."""
        fields = []
        for number, field in enumerate(self.parent.schema.fields):
            if (steps := self._steps_of.get(number)) and field.spec.dtype is object:
                raise SpecError(field.complaint)
            if field.spec.shape is not None and (steps or number in self.one_step):
                shape = (
                    *[len(steps or ())] * bool(steps),
                    *field.spec.shape[number in self.one_step :],
                )
                field = Field(field.path, Spec(shape, field.spec.dtype), field.is_inferred)
            fields.append(dataclasses.replace(field, tag=number))
        row = self.parent.schema.structure.build(fields)
        for each in self.offsets if self.pad else ():
            *outer, name = each.mask
            beside = named.get(row, tuple(outer)) if outer else row
            if not isinstance(beside, dict) or name in beside:
                raise SpecError(
                    f"sliding(pad=) adds {name!r}, so it needs dict rows without such a field, "
                    f"but the rows are {self.parent.schema.structure}. Change them in a map."
                )
            beside[name] = Field("", Spec((len(each.steps),), bool), tag=each)
        return Schema.of(row)

    def knows_lengths(self, column: int) -> bool:
        return measuring.length_in(self.schema, column) is not None

    def left_out(self) -> collections.Counter[str]:
        unused = np.diff(self.edges)[np.diff(self._first_runs) == 0].sum()
        return super().left_out() + collections.Counter(unused_steps=int(unused))

    def fingerprint(self, rows_read: int) -> Fingerprint:
        edges = hashlib.blake2b(self.edges.astype("<i8").tobytes()).hexdigest()
        steps = [[self.parent.schema.fields[n].path, own] for n, own in self._steps_of.items()]
        return Fingerprint(structure=[sorted(steps), self.pad], lengths=[self.stride, edges])

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return [ENDLESS]

    def upstream(self, request: Request) -> Request:
        """Returns the request for the anchors."""
        episodes, runs = locate(self._first_runs, request.index)
        return request.replace(
            index=self.edges[episodes] + self._margins[0] + runs * self.stride,
            order_epoch=np.zeros_like(request.order_epoch),
            rows_read_bound=None,
            locality=request.locality and SCATTERED,
        )

    def produce(self, request: Request) -> list[Column]:
        if request.lengths:
            return [columns.lengths(own) for own in self.produce(request.replace(lengths=False))]
        anchors, episodes = self.upstream(request), locate(self._first_runs, request.index)[0]
        first, last = self.edges[episodes, None], self.edges[episodes + 1, None] - 1
        tags = [self.schema.fields[n].tag for n in request.wanted(len(self.schema.fields))]

        def rows_at(steps: Any) -> tuple[Array, Array]:
            """Returns the nearest row of the episode to each step, and whether it is that step."""
            rows = anchors.index[:, None] + np.array(steps)
            return (nearest := rows.clip(first, last)), nearest == rows

        found: dict[Any, Column] = {t: rows_at(t.steps)[1] for t in tags if isinstance(t, Offsets)}
        for numbers, steps in self._reads([tag for tag in tags if isinstance(tag, int)]):
            rows, is_real = rows_at(steps)
            asked = anchors.select(np.arange(len(rows)).repeat(len(steps)), index=rows.ravel())
            chosen, which = distinct_rows(asked)
            read = self.parent.read(asked.select(chosen).as_input().replace(columns=numbers))
            for number, column in zip(numbers, read, strict=True):
                own = list(map(steps.index, self._steps_of.get(number, (0,))))
                places = which.reshape(rows.shape)[:, own]
                found[number] = self._runs(number, column, places, is_real[:, own], request)
        return [found[tag] for tag in tags]

    def _reads(self, numbers: list[int]) -> list[tuple[tuple[int, ...], list[int]]]:
        """Groups the fields by their steps, unless a user's code makes whole rows anyway."""
        groups = collections.defaultdict(list)
        for number in dict.fromkeys(numbers):
            is_whole = self.parent.traits.runs_users_code
            groups[None if is_whole else self._steps_of.get(number, (0,))].append(number)
        return [
            (tuple(own), sorted({step for n in own for step in self._steps_of.get(n, (0,))}))
            for own in groups.values()
        ]

    def _runs(
        self, number: int, column: Column, places: Array, is_real: Array, request: Request
    ) -> Column:
        """`places` has, for each run, the rows of `column` that make it."""
        field = self.parent.schema.fields[number]
        if number in self.one_step:
            column = columns.from_rows([row[0, ...] for row in columns.arrays(column)])
        if number not in self._steps_of:
            return columns.take(column, places[:, 0].copy(), request.allocate)
        runs: Any
        if columns.is_uniform(column):
            rows = columns.as_dense(column, columns.row_shape(column, 0))
            runs = columns.take(rows, places.ravel(), request.allocate)
            runs = runs.reshape(*places.shape, *rows.shape[1:])
        else:
            runs, arrays = [], columns.arrays(column)
            for run, own in enumerate(places.tolist()):
                if len(shapes := sorted({arrays[row].shape for row in own})) > 1:
                    error = SpecError(
                        f"sliding: row{field.path} has the shapes {shapes[0]} and {shapes[-1]} in "
                        "one run, so they cannot be stacked. Pad it in a map first."
                    )
                    blame(self, error, request, run, self.name)
                    raise error
                runs.append(np.stack([arrays[row] for row in own]))
        for run in np.flatnonzero(~is_real.all(axis=1)).tolist() if self.pad is True else ():
            runs[run][~is_real[run]] = field.spec.zero
        return cast(Column, runs)


def sliding(parent: Node, length: Any, stride: int, within: Any, by: Any, pad: Any) -> Node:
    """Builds the node for any arguments of `Dataset.sliding`."""
    pad = arguments.choice("sliding's pad", pad, ("edge",)) if isinstance(pad, str) else bool(pad)
    if not isinstance(length, Mapping):
        length = arguments.integer("sliding's length", length, 1)
        if by is None and pad != "edge":
            return sliding_steps.sliding(parent, length, stride, within, pad)
    if parent.length == ENDLESS:
        raise SpecError("sliding needs to know where episodes end. Slide first, and then repeat.")
    if by is not None and within is not None:
        raise SpecError(f"sliding has both by={by!r} and within={within!r}. Give one of them.")
    stepped: tuple[int, ...] = ()
    edges = np.array([0, parent.length]) if by is None else _episodes(parent, by)
    if within is not None:
        steps: Any = sliding_steps.sliding(parent, 1, 1, within, False)
        parent, stepped, edges = steps, steps.numbers, ragged.offsets_of(steps.steps)
    offsets = _offsets(parent.schema, length, within)
    return checked(SlidingOffsets(parent, offsets, stride, pad, edges, stepped))


def _offsets(schema: Schema, length: int | Mapping[Any, Any], within: Any) -> tuple[Offsets, ...]:
    stepped = range(len(schema.fields)) if within is None else schema.under(within, "within")
    if isinstance(length, int):
        return (Offsets(stepped, _steps("length", range(length)), ("step_valid",)),)
    found, left = [], set(stepped)
    for name, steps in length.items():
        numbers = schema.under(name, "A field of sliding")
        if not left >= set(numbers):
            raise SpecError(
                f"sliding names {name!r} twice, or outside within=. Name each field of a step once."
            )
        left -= set(numbers)
        *outer, key = schema.structure.keys_of(name) or ("step",)
        found.append(Offsets(numbers, _steps(name, steps), (*outer, f"{key}_valid")))
    return tuple(found)


def _steps(name: Any, given: Any) -> tuple[int, ...]:
    most = limits.FRAMES
    steps = np.asarray(given[: most + 1] if isinstance(given, range) else given)
    if steps.ndim != 1 or steps.dtype.kind not in "iu" or not 0 < len(steps) <= most:
        raise SpecError(
            f"sliding: {name!r} has the offsets {given!r}. Give 1 to {most} whole numbers of "
            "steps, such as [-1, 0] or range(16). For seconds, multiply by the rate and round."
        )
    return tuple(steps.tolist())


def _episodes(parent: Node, by: Any) -> Array:
    """Reads one column of all rows, and returns where its runs of equal values start and end."""
    number = parent.schema.find(by, "sliding's by")
    starts, values, seen = [], list[Any](), dict[Any, int]()
    with contextlib.closing(Context()) as context:
        for request in parent.first_items(context, parent.length, _SCANNED_ROWS):
            (column,) = parent.read(request.replace(columns=(number,)))
            if (
                not columns.is_uniform(column)
                or math.prod(shape := columns.row_shape(column, 0)) != 1
            ):
                raise SpecError(f"sliding: by={by!r} has several values in a row. Name an id.")
            ids = columns.as_dense(column, shape).ravel()
            firsts = np.flatnonzero(
                np.append(not values or ids[0] != values[-1], ids[1:] != ids[:-1])
            )
            starts += request.index[firsts].tolist()
            values += ids[firsts].tolist()
    for start, value in zip(starts, values, strict=True):
        if value != value or seen.setdefault(value, start) != start:
            raise DataError(
                f"sliding: by={by!r} is {value!r} at row {start}, as in an episode that began at "
                f"row {seen.get(value, start)} and has ended. Slide before any shuffle, sort the "
                "rows by episode, and give each episode an id of its own."
            )
    return np.array([*starts, parent.length])
