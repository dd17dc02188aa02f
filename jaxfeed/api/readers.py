"""The functions that read files. Each gives a Dataset or, with `stream=True`, a Stream.

They share these arguments:

    paths: A path, a folder, a pattern or a URL, or a list of them.
    columns: The names of the columns to read, if not all. `"__file__"` and `"__record__"` give
        each row's path and its number in that file.
    nulls: `"error"`; `"zero"`, for 0, False or the empty string; or `{column: value}`.
    objects: Columns that are to reach functions as the Python values that were written: lists of
        dicts, mixed types and nulls. They cannot be batched until a `map` makes arrays of them.
    on_error: `"raise"` at a bad record, or `"skip"`: check all records now, and leave those out.
    stream: Read each file from its front to its back when it is due, with no index and no local
        copy. The result is a Stream, and `"skip"` leaves bad records out as they are met.
    exclude: With `stream=True`, the files that are to give no rows: paths, names or patterns.
        The others keep their order, so a run can drop a shard at a checkpoint.
    storage_options: What fsspec needs to reach a URL.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy.typing as npt

from jaxfeed import arguments
from jaxfeed.api.dataset import Dataset, Stream
from jaxfeed.api.reading import Extras
from jaxfeed.api.types import Exclude, Features, Names, Nulls, OnBadRecord, Types
from jaxfeed.errors import SpecError
from jaxfeed.ops.skip_bad_records import SkipBadRecords
from jaxfeed.plan.adapters import IndexMapNode, SourceNode
from jaxfeed.readers import image_folders
from jaxfeed.readers.arrays import array_files
from jaxfeed.readers.arrays.megatron import Megatron
from jaxfeed.readers.arrow import delta, ipc, parquet
from jaxfeed.readers.arrow.partitions import Partitions
from jaxfeed.readers.arrow.scanning import ArrowScanner, ParquetScanner
from jaxfeed.readers.examples.array_record import ArrayRecords, ArrayRecordScanner
from jaxfeed.readers.examples.examples import Parser
from jaxfeed.readers.examples.tfrecord import tfrecord_format
from jaxfeed.readers.files import FileSource, bad_rows
from jaxfeed.readers.framing import RecordFormat
from jaxfeed.readers.indexed import IndexedRecords
from jaxfeed.readers.scanned import RecordScanner
from jaxfeed.readers.streamed import Scanner, StreamedFiles
from jaxfeed.readers.tar import webdataset
from jaxfeed.readers.tar.scanning import TarScanner
from jaxfeed.readers.text import csv_rows, jsonl, lines
from jaxfeed.readers.text.csv_layout import Layout
from jaxfeed.readers.tfds import split_files
from jaxfeed.storage.files import File
from jaxfeed.storage.names import COMPRESSED_SUFFIXES
from jaxfeed.storage.paths import Finder, Paths, StorageOptions, entries


class _FileOptions(TypedDict, total=False):
    """This and its subclasses spare each reader's overloads a copy of its keywords."""

    on_error: OnBadRecord
    exclude: Exclude
    storage_options: StorageOptions


class ColumnOptions(_FileOptions, total=False):
    """The keywords of a reader whose rows have named columns."""

    nulls: Nulls


class _NestedOptions(ColumnOptions, total=False):
    objects: Names


class _TextOptions(_FileOptions, total=False):
    columns: Names
    skip_blank: bool
    encoding: str


class _TypeOptions(ColumnOptions, total=False):
    types: Types
    encoding: str


class _JsonOptions(_TypeOptions, _NestedOptions): ...


class _CsvOptions(_TypeOptions, total=False):
    delimiter: str | None
    decimal: Literal[".", ","] | None
    header: bool | None
    names: Names
    skip_lines: int
    quoted: bool | None


class _ExampleOptions(_FileOptions, total=False):
    sequences: Features
    defaults: Mapping[str, Any] | None
    split: str | None


def read_tokens(
    paths: Paths,
    *,
    dtype: npt.DTypeLike,
    length: int,
    astype: npt.DTypeLike | None = None,
    stride: int | None = None,
    header: Literal["llm.c", "none"] | None = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Returns rows of `length` consecutive tokens from raw binary or `.npy` files.

    No row spans two files. The tokens after a file's last whole row are left out, and counted in
    `stats()["unused_tokens"]`.

    Args:
        dtype: The type of a token in the files.
        length: The tokens in a row.
        astype: A wider type for the rows, cast while they are gathered.
        stride: A row starts every so many tokens; by default, every `length`. For inputs and
            targets that are one token apart, pass `length=2049, stride=2048`.
        header: `"llm.c"` skips the header of llm.c's shards. `"none"` reads all of a file that
            would otherwise be refused, since it starts or is named like another kind.
    """
    length = arguments.integer("length", length, 1)
    finder = Finder("read_tokens", storage_options)
    stride = length if stride is None else arguments.integer("stride", stride, 1)
    if header is not None:
        arguments.choice("header", header, ("llm.c", "none"))
    source = array_files.tokens(finder, paths, dtype, length, astype, stride, header)
    return Dataset(SourceNode(source))


def read_megatron(
    prefixes: Paths, *, astype: npt.DTypeLike | None = None, storage_options: StorageOptions = None
) -> Dataset:
    """Returns `{"tokens": ...}` for each sequence of Megatron-LM's `.bin` and `.idx` files.

    The lengths are known from the index, so each host reads only its own rows of packed batches.

    Args:
        prefixes: Paths without their suffix, as Megatron-LM takes them; or patterns or folders.
        astype: A wider type for the tokens.
    """
    finder = Finder("read_megatron", storage_options)
    return Dataset(SourceNode(Megatron.of(finder, prefixes, astype)))


def read_npy(paths: Paths, *, storage_options: StorageOptions = None) -> Dataset:
    """Returns the rows along axis 0 of `.npy` files."""
    return Dataset(SourceNode(array_files.npy(Finder("read_npy", storage_options), paths)))


@overload
def read_text(
    paths: Paths, *, stream: Literal[False] = False, **options: Unpack[_TextOptions]
) -> Dataset: ...
@overload
def read_text(
    paths: Paths, *, stream: Literal[True], **options: Unpack[_TextOptions]
) -> Stream: ...
def read_text(
    paths: Paths,
    *,
    columns: Names = None,
    skip_blank: bool = False,
    encoding: str = "utf-8",
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns a `str` for each line, without its line end.

    Args:
        columns: For dict rows: `"text"`, with `"__file__"` or `"__record__"`.
        skip_blank: Leave out the lines that hold only spaces and tabs.
        encoding: The text encoding. A byte-order mark overrides it.
    """
    wanted, extras = Extras.of(_listed(columns), on_error, exclude)
    finder = Finder("read_text", storage_options, _with_compression(".txt"), stream)
    files = finder.files(paths)
    if wanted is not None and (wanted != ("text",) or not extras.places):
        raise SpecError(
            f'read_text: columns is {columns!r}. Name "text" and "__file__" or "__record__".'
        )
    return _read_records(files, lines.text_format(encoding, skip_blank), finder, extras)


@overload
def read_jsonl(
    paths: Paths,
    columns: Names = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_JsonOptions],
) -> Dataset: ...
@overload
def read_jsonl(
    paths: Paths, columns: Names = None, *, stream: Literal[True], **options: Unpack[_JsonOptions]
) -> Stream: ...
def read_jsonl(
    paths: Paths,
    columns: Names = None,
    *,
    types: Types = None,
    nulls: Nulls = "error",
    objects: Names = None,
    encoding: str = "utf-8",
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns a dict for each line of JSON, or each object of a JSON array. A missing key is null.

    Args:
        types: A dtype or a `Spec` by column. The others' come from the first 1,000 lines.
        encoding: The text encoding. A byte-order mark overrides it.
    """
    wanted, extras = Extras.of(_listed(columns), on_error, exclude)
    finder = Finder("read_jsonl", storage_options, _with_compression(".jsonl", ".ndjson"), stream)
    files = finder.files(paths)
    form = jsonl.jsonl_format(files, encoding, wanted, types, nulls, _listed(objects) or ())
    return _read_records(files, form, finder, extras)


@overload
def read_csv(
    paths: Paths,
    columns: Names = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_CsvOptions],
) -> Dataset: ...
@overload
def read_csv(
    paths: Paths, columns: Names = None, *, stream: Literal[True], **options: Unpack[_CsvOptions]
) -> Stream: ...
def read_csv(
    paths: Paths,
    columns: Names = None,
    *,
    types: Types = None,
    nulls: Nulls = "error",
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    names: Names = None,
    skip_lines: int = 0,
    quoted: bool | None = None,
    encoding: str = "utf-8",
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns a dict for each record. Whatever is not given is worked out, or refused if unclear.

    Args:
        types: A dtype by column. The others' come from the first 1,000 records.
        delimiter: The character between cells.
        decimal: `"."` or `","`.
        header: Whether the first line names the columns. It does, unless `names` is given.
        names: The names of all the columns, in order.
        skip_lines: How many lines, such as a title, come before the header.
        quoted: Whether `"` encloses cells. If not, it is text like any other. By default it does,
            but a file is refused if a quote seems to swallow whole records.
        encoding: The text encoding. A byte-order mark overrides it.
    """
    if delimiter is not None and (len(str(delimiter).encode()) != 1 or delimiter in '"\r\n'):
        raise SpecError(f'delimiter is {delimiter!r}. Give one ASCII character, such as ";".')
    if header not in (None, True, False) or type(header) is int:
        raise SpecError(
            f"header is {header!r}. Pass True or False; for its line, pass skip_lines=."
        )
    arguments.ordered("names", names)
    if (given := _listed(names)) is not None and len(set(given)) < max(len(given), 1):
        raise SpecError(f"names is {given}. Give each column a name of its own.")
    if decimal:
        arguments.choice("decimal", decimal, (".", ","))
    skip_lines = arguments.integer("skip_lines", skip_lines, 0)
    layout = Layout(
        lines.checked_encoding(encoding),
        delimiter,
        header,
        given,
        skip_lines,
        quoted is None or bool(quoted),
    )
    wanted, extras = Extras.of(_listed(columns), on_error, exclude)
    finder = Finder("read_csv", storage_options, _with_compression(".csv", ".tsv"), stream)
    files = finder.files(paths)
    form = csv_rows.csv_format(layout, decimal, wanted, types, nulls)
    return _read_records(files, form._replace(minds_doubts=quoted is None), finder, extras)


@overload
def read_parquet(
    paths: Paths,
    columns: Names = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_NestedOptions],
) -> Dataset: ...
@overload
def read_parquet(
    paths: Paths, columns: Names = None, *, stream: Literal[True], **options: Unpack[_NestedOptions]
) -> Stream: ...
def read_parquet(
    paths: Paths,
    columns: Names = None,
    *,
    nulls: Nulls = "error",
    objects: Names = None,
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns a dict for each row. Shuffle large data with `block=` the rows in a row group."""
    wanted, extras = Extras.of(_listed(columns), on_error, exclude)
    finder = Finder("read_parquet", storage_options, (".parquet", ".parq", ".pq"), stream)
    given = entries(paths, finder.reader)
    files = delta.live_files(finder, given)
    options = wanted, nulls, _listed(objects) or (), Partitions.of(files, given, wanted)
    return _read(parquet.Parquet.of, ParquetScanner.of, files, options, finder, extras)


@overload
def read_arrow(
    paths: Paths,
    columns: Names = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_NestedOptions],
) -> Dataset: ...
@overload
def read_arrow(
    paths: Paths, columns: Names = None, *, stream: Literal[True], **options: Unpack[_NestedOptions]
) -> Stream: ...
def read_arrow(
    paths: Paths,
    columns: Names = None,
    *,
    nulls: Nulls = "error",
    objects: Names = None,
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns a dict for each row of Arrow IPC files or streams, such as Feather files."""
    wanted, extras = Extras.of(_listed(columns), on_error, exclude)
    finder = Finder(
        "read_arrow", storage_options, _with_compression(".arrow", ".arrows", ".feather"), stream
    )
    files = finder.files(paths)
    options = wanted, nulls, _listed(objects) or ()
    return _read(ipc.Arrow.of, ArrowScanner.of, files, options, finder, extras)


@overload
def read_tfrecord(
    paths: Paths,
    features: Features = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_ExampleOptions],
) -> Dataset: ...
@overload
def read_tfrecord(
    paths: Paths,
    features: Features = None,
    *,
    stream: Literal[True],
    **options: Unpack[_ExampleOptions],
) -> Stream: ...
def read_tfrecord(
    paths: Paths,
    features: Features = None,
    *,
    sequences: Features = None,
    defaults: Mapping[str, Any] | None = None,
    split: str | None = None,
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns each record as `bytes`, or parsed as a `tf.train.Example`. CRCs are checked.

    Args:
        features: A `Spec` for each feature to read; of a `SequenceExample`, its context. It may
            also name `"__file__"` and `"__record__"`.
        sequences: A `Spec` for each feature list of a `SequenceExample`. Axis 0 is the steps.
        defaults: Values for features that a record lacks, and for padding uneven steps.
        split: Which to read, if `paths` is a directory that TFDS has prepared.
    """
    features, extras = Extras.of(features, on_error, exclude)
    finder = Finder(
        "read_tfrecord",
        storage_options,
        _with_compression(".tfrecord", ".tfrecords", ".tfrec"),
        stream,
    )
    parser = _parser(features, sequences, defaults)
    files = split_files.files(finder, paths, split)
    return _read_records(files, tfrecord_format(parser), finder, extras)


@overload
def read_array_record(
    paths: Paths,
    features: Features = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_ExampleOptions],
) -> Dataset: ...
@overload
def read_array_record(
    paths: Paths,
    features: Features = None,
    *,
    stream: Literal[True],
    **options: Unpack[_ExampleOptions],
) -> Stream: ...
def read_array_record(
    paths: Paths,
    features: Features = None,
    *,
    sequences: Features = None,
    defaults: Mapping[str, Any] | None = None,
    split: str | None = None,
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns the records of ArrayRecord files. The options are those of `read_tfrecord`."""
    features, extras = Extras.of(features, on_error, exclude)
    finder = Finder("read_array_record", storage_options, (".array_record", ".arrayrecord"), stream)
    parser = _parser(features, sequences, defaults)
    files = split_files.files(finder, paths, split)
    return _read(ArrayRecords.of, ArrayRecordScanner.of, files, (parser,), finder, extras)


@overload
def read_webdataset(
    paths: Paths,
    columns: Names = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[ColumnOptions],
) -> Dataset: ...
@overload
def read_webdataset(
    paths: Paths, columns: Names = None, *, stream: Literal[True], **options: Unpack[ColumnOptions]
) -> Stream: ...
def read_webdataset(
    paths: Paths,
    columns: Names = None,
    *,
    nulls: Nulls = "error",
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns a dict for each sample: `__key__`, and each member's `bytes` by its extension."""
    wanted, extras = Extras.of(_listed(columns), on_error, exclude)
    finder = Finder("read_webdataset", storage_options, _with_compression(".tar", ".tgz"), stream)
    files = finder.files(paths)
    return _read(webdataset.WebDataset.of, TarScanner.of, files, (wanted, nulls), finder, extras)


def read_images(
    paths: Paths,
    columns: Names = None,
    *,
    classes: Names = None,
    on_error: OnBadRecord = "raise",
    storage_options: StorageOptions = None,
) -> Dataset:
    """Returns each file's `image`, still encoded, and its `label`. Decode it with `jf.image`.

    Args:
        paths: A folder with a folder for each class, or files, each in its class's folder.
        columns: Any of `image`, `label`, `class_name` and `path`.
        classes: The folders' names, in the order of their labels. By default they are sorted.
    """
    wanted, extras = Extras.of(_listed(columns), on_error)
    finder = Finder("read_images", storage_options, image_folders.SUFFIXES)
    source = image_folders.ImageFolders.of(finder, paths, _listed(classes), wanted)
    return _dataset(source, finder, extras)


def _listed(names: Names) -> tuple[str, ...] | None:
    if isinstance(names, set | frozenset):  # its own order differs between processes
        return tuple(sorted(names))
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


def _with_compression(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + ending for suffix in suffixes for ending in COMPRESSED_SUFFIXES)


def _parser(features: Features, sequences: Features, defaults: Any) -> Parser | None:
    is_raw = features is None and sequences is None and defaults is None
    return None if is_raw else Parser(features, sequences, defaults)


def _read_records(
    files: list[File], form: RecordFormat, finder: Finder, extras: Extras
) -> Dataset | Stream:
    return _read(IndexedRecords.of, RecordScanner.of, files, (form,), finder, extras)


def _read(
    indexed: Callable[..., FileSource],
    scanner: Callable[..., Scanner],
    files: list[File],
    options: tuple[Any, ...],
    finder: Finder,
    extras: Extras,
) -> Dataset | Stream:
    """Reads files in one of the two ways that each format has. Both take the same `options`."""
    if not finder.is_streaming:
        return _dataset(indexed(files, *options), finder, extras)
    source = StreamedFiles(finder.reader, files, scanner(files, *options), skips=extras.skips)
    return extras.streamed(dataclasses.replace(source, skipped_files=finder.mention_passed_over()))


def _dataset(source: FileSource, finder: Finder, extras: Extras) -> Dataset:
    node = extras.indexed(
        source := dataclasses.replace(source, skipped_files=finder.mention_passed_over())
    )
    if extras.skips and len(bad := bad_rows(source)):
        return Dataset(IndexMapNode.of(node, SkipBadRecords, bad))
    return Dataset(node)
