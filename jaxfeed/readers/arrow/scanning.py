"""Reads Parquet and Arrow files in order, one row group or record batch at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import streamed
from jaxfeed.readers.arrow import ipc, row_groups
from jaxfeed.readers.arrow.parquet import Parquet, read_footer
from jaxfeed.readers.arrow.partitions import NO_PARTITIONS, Partitions
from jaxfeed.readers.arrow.row_groups import Group, UnreadableError
from jaxfeed.readers.damage import is_damage
from jaxfeed.readers.nested import Leaf
from jaxfeed.readers.streamed import AT_END, Run, Scanner
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema
from jaxfeed.runtime.context import Context
from jaxfeed.storage import plain_bytes
from jaxfeed.storage.files import File, RangeReader
from jaxfeed.storage.plain_bytes import PlainFile
from jaxfeed.storage.read_ahead import ScannedFile

_BLOCK_BYTES, _VIEW_BYTES = 1 << 20, 1 << 23  # a block that only views its group may be larger


class _Group(NamedTuple):
    """A row group or a record batch. `load` returns it as Arrow, or raises `UnreadableError`."""

    rows: int
    load: Callable[[], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class GroupScanner(Scanner):
    """A scan resumes at `[group, row]`. A subclass finds the groups of one file.

    Attributes:
        chosen: The `columns=` argument.
        sampled: Some of the files, with the Arrow schemas that `schema` was made from.
        objects: The columns that are given as Python lists and dicts.
        partitions: The columns that the files' folders name.
    """

    reader: ClassVar[str]
    chosen: Any
    nulls: Any
    sampled: tuple[tuple[File, Any], ...]
    objects: tuple[str, ...] = ()
    partitions: Partitions = NO_PARTITIONS

    @classmethod
    def of(
        cls,
        files: Sequence[File],
        chosen: Any,
        nulls: Any,
        objects: tuple[str, ...] = (),
        partitions: Partitions = NO_PARTITIONS,
    ) -> Self:
        def look(file: File) -> tuple[File, Any]:
            return file, cls(chosen, nulls, (), (), partitions).groups(file, 0, Context())[0]

        sampled = tuple(streamed.sample_files(cls.reader, files, look, bool))
        scanner = cls(chosen, nulls, sampled, objects, partitions)
        _ = scanner.schema  # refuses now the columns that are not there
        return scanner

    def groups(self, file: File, first: int, context: Context) -> tuple[Any, Iterator[_Group]]:
        """Returns a file's Arrow schema, and its groups from number `first` on."""
        raise NotImplementedError

    @lazy
    def _common(self) -> tuple[Schema, tuple[Leaf, ...]]:
        return self._described(self.sampled)

    @property
    def schema(self) -> Schema:
        return self._common[0]

    def options(self) -> Any:
        return [repr(leaf.fill) for leaf in self._common[1]]

    def _described(self, schemas: Sequence[tuple[File, Any]]) -> tuple[Schema, tuple[Leaf, ...]]:
        files, types = zip(*schemas, strict=True)
        return row_groups.describe(self.reader, files, types, self.chosen, self.nulls, self.objects)

    def with_objects(self, names: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, objects=tuple({*self.objects, *names}))

    def _leaves_of(self, file: File, arrow_schema: Any) -> tuple[Leaf, ...]:
        """Returns how to read a file's columns as `schema`, or raises if they do not fit it."""
        if any(arrow_schema.equals(known) for _, known in self.sampled):
            return self._common[1]
        schema, leaves = self._described([*self.sampled, (file, arrow_schema)])
        if schema != self.schema:
            raise DataError(
                f"{self.reader}: {file.path!r} needs the spec {schema.spec_tree()}, but the files "
                f"that were sampled have {self.schema.spec_tree()}. Leave that column out of "
                "columns=, or list this file first from the run's start."
            )
        return leaves

    def runs(self, file: File, start: Any, context: Context) -> Iterator[Run]:
        from jaxfeed.readers.arrow import arrow_values

        number, first_row = start or (0, 0)
        arrow_schema, groups = self.groups(file, number, context)
        leaves = self._leaves_of(file, arrow_schema)
        try:
            for count, load in groups:
                where = functools.partial("row {2} of group {0} of {1!r}".format, number, file.path)
                try:
                    table = load() if first_row < count else None
                except UnreadableError as error:
                    yield Run.damaged(where, str(error), [number + 1, 0], range(first_row, count))
                    table = None
                if table is not None:
                    held, nbytes = arrow_values.held(table, leaves), table.get_total_buffer_size()
                    nbytes += sum(map(arrow_values.expanded_bytes, table.columns))
                    room = _VIEW_BYTES if all(map(arrow_values.is_column, held)) else _BLOCK_BYTES
                    step = max(room * count // max(nbytes, 1), 1)
                    decode = functools.partial(_decode, leaves, held)
                    for row in range(first_row, count, step):
                        rows = range(row, min(row + step, count))
                        after = [number, rows.stop] if rows.stop < count else [number + 1, 0]
                        yield Run(rows, decode, where, after)
                number, first_row = number + 1, 0
        except UnreadableError as error:
            yield Run.damaged(lambda row: f"group {number} of {file.path!r}", str(error), AT_END)


def _decode(leaves: Sequence[Leaf], held: Sequence[Any], request: ReadRequest) -> list[Column]:
    """Numbers stay views of the group, since they are copied when they are taken from the shard."""
    from jaxfeed.readers.arrow import arrow_values

    start, stop = request.index.item(0), request.index.item(-1) + 1
    is_view = [stop - start == len(request) and arrow_values.is_column(each) for each in held]
    others = tuple(number for number, each in enumerate(is_view) if not each)
    copies = iter(arrow_values.read(held, leaves, request.replace(columns=others)))
    return [
        columns.cut(c, start, stop) if v else next(copies)
        for c, v in zip(held, is_view, strict=True)
    ]


class ParquetScanner(GroupScanner):
    """Fetches the footer, and then only the columns that are read. Resuming seeks to a group."""

    reader = "read_parquet"

    def sample(self, file: File, context: Context) -> tuple[int, int]:
        return read_footer(file)[0].num_rows, file.size

    def groups(self, file: File, first: int, context: Context) -> tuple[Any, Iterator[_Group]]:
        footer, arrow_schema = read_footer(file := ScannedFile.of(file, context, in_order=False))
        arrow_schema = self.partitions.added_to(arrow_schema)

        def groups() -> Iterator[_Group]:
            source = Parquet(
                (file,),
                (),
                self.schema,
                self._leaves_of(file, arrow_schema),
                (footer,),
                self.partitions,
            )
            for number in range(first, footer.num_row_groups):
                group = Group(0, number, footer.row_group(number).num_rows)
                yield _Group(group.rows, lambda group=group: source.load(group, context)[0])  # type: ignore[misc]

        return arrow_schema, groups()


class ArrowScanner(GroupScanner):
    """Resuming seeks to a batch of an Arrow file, and reads an Arrow stream from its start."""

    reader = "read_arrow"

    def groups(self, file: File, first: int, context: Context) -> tuple[Any, Iterator[_Group]]:
        import pyarrow as pa

        is_file = (file := ScannedFile.of(file, context)).read(0, len(ipc.MAGIC)) == ipc.MAGIC
        data = plain_bytes.unpacked(file)
        # A compressed Arrow file is read as the stream that lies between its two wrappers.
        is_wrapped = not is_file and data.read(0, len(ipc.MAGIC)) == ipc.MAGIC
        source = RangeReader(file) if is_file else PlainFile(data, 8 * is_wrapped)

        def goes_on() -> bool:
            rest = data.read(source.tell(), source.tell() + _BLOCK_BYTES)
            if data.cut:
                raise UnreadableError(data.cut)
            return not is_wrapped and bool(rest.strip(b"\0"))

        def groups(batches: Iterator[Any]) -> Iterator[_Group]:
            try:
                for number, batch in enumerate(batches):
                    data.release(0 if is_file else source.tell())
                    if is_file or number >= first:
                        batch.validate(full=True)  # later copies do not check its offsets
                        yield _Group(batch.num_rows, lambda batch=batch: batch)  # type: ignore[misc]
            except (pa.ArrowException, OSError) as error:
                if not is_damage(error):
                    raise
                raise UnreadableError(f"the file is cut short or damaged here ({error})") from None

        try:
            arrow_schema, batches = ipc.open_batches(source, is_file, goes_on, first * is_file)
        except (pa.ArrowException, OSError) as error:
            if not is_damage(error):
                raise
            raise ipc.not_arrow(file, error) from None
        return arrow_schema, groups(batches)
