"""Plans whose items are rows: Datasets, which have random access, and Streams, which do not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, cast, get_args, overload

import numpy as np
import numpy.typing as npt

from jaxfeed import arguments
from jaxfeed.algorithms.options import (
    FieldName,
    Fill,
    Fit,
    PackOverlong,
    Padding,
    PadOverlong,
    PadTo,
    Remainder,
    Side,
)
from jaxfeed.api import batching
from jaxfeed.api.batches import Batches
from jaxfeed.api.plan import Plan
from jaxfeed.api.types import BatchSize, LengthsFrom, OnError, Version
from jaxfeed.errors import DataError, NoRowsError, SpecError
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.ops import shuffle
from jaxfeed.ops.filter import Filter, FilterColumns, batched_window
from jaxfeed.ops.flat_map import FlatMap
from jaxfeed.ops.label import with_labelled_tokens
from jaxfeed.ops.map import Map
from jaxfeed.ops.map_columns import MapColumns
from jaxfeed.ops.map_rows import MapRows
from jaxfeed.ops.pack import Pack
from jaxfeed.ops.sample import Sample
from jaxfeed.ops.select import Select
from jaxfeed.ops.sliding_offsets import sliding
from jaxfeed.ops.with_index import WithIndex
from jaxfeed.plan.adapters import IndexMapNode, SourceNode
from jaxfeed.plan.as_written import as_written
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import checked
from jaxfeed.plan.row_node import row_node
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.plan.streams.window_node import DEFAULT_WINDOW
from jaxfeed.rows import columns, user_columns
from jaxfeed.rows.spec import SpecTree
from jaxfeed.runtime import executors
from jaxfeed.runtime.executors import Executor, Threads
from jaxfeed.saving import cache_writer, save_writer
from jaxfeed.storage.folders import Folder
from jaxfeed.storage.paths import Path, StorageOptions


def _skipped(on_error: Any) -> tuple[type[Exception], ...]:
    given = on_error if isinstance(on_error, tuple) else (on_error,)
    if given and all(isinstance(kind, type) and issubclass(kind, Exception) for kind in given):
        return given
    return (DataError,) * arguments.skips_errors(on_error)


class Rows(Plan):
    """The operations of both Datasets and Streams.

    A row is a single leaf, or a tree of dicts, tuples and namedtuples.
    """

    def __iter__(self) -> Iterator:
        return Iterator(self._node, Threads(0))

    def map(
        self,
        fn: Callable[[Any], Any],
        batched: bool = False,
        *,
        spec: SpecTree | None = None,
        version: Version = None,
        lengths_from: LengthsFrom = None,
        on_error: OnError = "raise",
    ) -> Self:
        """Applies a pure function to each row. It may be called more than once, on any thread.

        Args:
            fn: Takes a row and returns a row.
            batched: Pass many rows at once, as columns. Each row of the result must depend on
                that row of the input alone.
            spec: A tree of `Spec`s for the result. Without it, dtype and rank come from the first
                row. Every row is checked.
            version: Change it when `fn` changes, to refuse state that was saved before.
            lengths_from: The name of an input field that gives the result's length: an integer, or
                an array of that length. A dict names one for each result field. Each host then runs
                `fn` only on its own rows of padded, bucketed or packed batches. Every row is
                checked.
            on_error: With `"skip"`, a row for which `fn` raises `jf.DataError` is left out and
                counted, and the result is a Stream. To skip other errors, pass their classes.
        """
        if isinstance(fn, RowsFunction):
            version = fn.version if version is None else version
            names = frozenset(fn.reads_as_written)
            rows = type(self)(as_written(self._node, names)) if names else self
            return rows._applied(
                MapRows, Function.of("map", fn, spec, version, lengths_from), on_error
            )
        kind = MapColumns if batched else Map
        return self._applied(kind, Function.of("map", fn, spec, version, lengths_from), on_error)

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        seed: int,
        *,
        spec: SpecTree | None = None,
        version: Version = None,
        lengths_from: LengthsFrom = None,
        on_error: OnError = "raise",
    ) -> Self:
        """Applies `fn(row, generator)`, with a generator of its own for each row and epoch.

        The generator is valid only during the call. See `map` for the options.
        """
        function = Function.of("random_map", fn, spec, version, lengths_from).seeded(seed)
        return self._applied(Map, function, on_error)

    def _applied(self, kind: type[Map], function: Function, on_error: OnError) -> Self:
        if errors := _skipped(on_error):
            return cast(Self, Stream(row_node(self._node, kind, function, skips=errors)))
        return self._mapped(kind, function)

    def filter(
        self,
        fn: Callable[[Any], Any],
        batched: bool = False,
        *,
        spec: SpecTree | None = None,
        version: Version = None,
        window: int | None = None,
    ) -> Stream:
        """Keeps the rows for which a pure function is true.

        With `batched`, `fn` gets many rows as read-only columns, and returns a boolean for each.
        `window` is how many rows are computed together. It does not change which rows are kept, but
        a later operation with the same window size works on the same windows. See `map` for the
        other options.
        """
        rows = self if spec is None else self.map(_unchanged, spec=spec)
        function = Function.of("filter", fn, None, version)
        kind = FilterColumns if batched else Filter
        if batched and window is None:
            with contextlib.suppress(NoRowsError):
                window = batched_window(rows._node)
        return Stream(BlockNode.of(rows._node, kind, function, _window(window)))

    def flat_map(
        self,
        fn: Callable[[Any], Iterable[Any]],
        *,
        spec: SpecTree | None = None,
        version: Version = None,
        window: int | None = None,
    ) -> Stream:
        """Replaces each row with those that a pure function returns or yields.

        The results of `window` rows are held together, so lower it if there are very many. See
        `map` for the other options.
        """
        function = Function.of("flat_map", fn, spec, version)
        return Stream(BlockNode.of(self._node, FlatMap, function, _window(window)))

    def pack(
        self,
        length: int | Mapping[Any, int],
        split: bool = False,
        *,
        fill: Fill = 0,
        overlong: PackOverlong = "error",
        window: int = DEFAULT_WINDOW,
        fit: Fit = "first",
        max_segments: int | None = None,
        segments: FieldName | None = None,
    ) -> Stream:
        """Joins examples into rows of one length, adding `<name>_segment_ids` and `_positions`.

        Args:
            length: The length of the packed rows, or a dict with one for each field.
            split: Join the examples and cut them wherever a row is full. Otherwise each stays
                whole, with all its fields in one row.
            fill: The value for unused slots, or a dict of them.
            overlong: `"error"`, `"truncate"` or `"drop"`, for an example that no row can hold;
                or `"split"`, to cut it into rows and a last piece that is placed like an example.
            window: How many examples are packed together. It changes the result.
            fit: `"first"` puts each example in the first row with room. `"best"` takes the longest
                first, and puts each where it leaves the least room, which fills rows better.
            max_segments: The most examples in a row.
            segments: The one field that gets `_segment_ids` and `_positions`. By default all do.
        """
        arguments.choice("overlong", overlong, get_args(PackOverlong))
        if arguments.choice("fit", fit, get_args(Fit)) == "best" and split:
            raise SpecError('split=True fills every row, so fit="best" has no use. Omit one.')
        window = arguments.integer("window", window, 1)
        if max_segments is not None:
            max_segments = arguments.integer("max_segments", max_segments, 1)
        later: dict[str, Any] = {"fit": fit, "max_segments": max_segments, "segments": segments}
        rows, length, later["labels"] = with_labelled_tokens(self._node, length, segments)
        node = BlockNode.of(rows, Pack, length, bool(split), fill, overlong, window, **later)
        return Stream(checked(node))

    def cache(self, path: Path, *, version: Version = None) -> Dataset:
        """Computes the rows now, stores them under the folder `path`, and returns them mapped.

        A later call with the same plan opens what is stored. It computes the rows again if an
        input has changed, or anything that a function uses, unless that has a `version=`.

        Args:
            version: Stands for all the objects and files that the plan's functions use.
        """
        return Dataset(
            SourceNode(cache_writer.cached(self._node, path, arguments.version(version)))
        )

    def save(
        self,
        path: Path,
        *,
        executor: Executor | None = None,
        part: tuple[int, int] | None = None,
        overwrite: bool = False,
        version: Version = None,
        storage_options: StorageOptions = None,
    ) -> int:
        """Computes the first epoch into a folder or a bucket, for `jf.load`.

        A save that was killed goes on from its finished shards. It returns the number of rows that
        this call has written.

        Args:
            path: A folder or a URL.
            executor: Computes the shards.
            part: `(index, count)`: do only this share of the work. Other processes or machines do
                the rest, with no talk between them.
            overwrite: Delete what has been saved there, even by this plan. It excludes `part`.
            version: Stands for the input files' times and for the objects that functions use,
                which are otherwise checked. Give it if the parts read their own copies.
            storage_options: What fsspec needs to reach a URL.
        """
        folder = Folder(path, storage_options)
        executor, tag = executors.checked(executor), arguments.version(version)
        return save_writer.save(self._node, folder, executor, part, bool(overwrite), tag)

    def batch(
        self, size: BatchSize, remainder: Remainder = "keep", *, lanes: int | None = None
    ) -> Batches:
        """Groups consecutive rows, which must all have the same shapes.

        Args:
            size: The rows in a batch, over all devices, or a schedule, `{start_step: size}`.
            remainder: What to do with a short last batch: `"keep"` it, `"drop"` it, or `"pad"` it
                with zero rows and add a boolean field `valid` to every batch.
            lanes: Make each batch of this many equal runs of rows, each computed from its own share
                of the data, so that a host computes only its own. It changes the order. Choose the
                most hosts that the run may have; it must divide `size`.
        """
        return Batches(batching.grouped(self._node, size, remainder, None, lanes))

    def padded_batch(
        self,
        size: BatchSize,
        pad_to: PadTo = None,
        fill: Fill = 0,
        lengths: bool = False,
        remainder: Remainder = "keep",
        *,
        overlong: PadOverlong = "error",
        pad_multiple: int = 1,
        widths: Iterable[int] | None = None,
        lanes: int | None = None,
        side: Side = "right",
    ) -> Batches:
        """Groups consecutive rows, padding each free axis at its end.

        Args:
            size: The rows in a batch, or a schedule, `{start_step: size}`.
            pad_to: A length or a shape, or a dict of them by field. `None`, also within a shape,
                means the longest in the batch, and so a new shape for JAX with most batches.
            fill: The value to pad with, or a dict of them.
            lengths: Add `<name>_length`, the true length, for each padded field.
            remainder: As for `batch`.
            overlong: For a row that does not fit: `"error"`, `"truncate"`, `"truncate_left"`, which
                keeps its tail, or `"drop"`. A dict gives any of the first three by field.
            pad_multiple: Round the longest length up to a multiple of this.
            widths: Pad the fields that have no `pad_to` to the smallest of these that fits.
            lanes: As for `batch`. Every free axis then needs a size in `pad_to`.
            side: `"left"` pads the first free axis before the values, as generation needs. A dict
                gives a side by field.
        """
        padding = Padding.of(pad_to, fill, lengths, overlong, pad_multiple, widths, side=side)
        return Batches(batching.grouped(self._node, size, remainder, padding, lanes))

    def bucket(
        self,
        widths: Iterable[int],
        batch_size: int | None = None,
        max_tokens: int | None = None,
        by: FieldName | Sequence[FieldName] | None = None,
        multiple_of: int = 1,
        seed: int = 0,
        *,
        pad_to: PadTo = None,
        fill: Fill = 0,
        lengths: bool = False,
        remainder: Remainder = "keep",
        overlong: PadOverlong = "error",
        pad_multiple: int = 1,
        window: int | None = None,
        lanes: int | None = None,
        side: Side = "right",
    ) -> Batches:
        """Batches rows of similar length together. See `padded_batch` for the other options.

        Args:
            widths: The padded lengths, rising. A row as long as a width fits it.
            batch_size: The rows in every batch.
            max_tokens: In place of `batch_size`, the most that rows times width may be.
            by: The field or fields that take the widths; by default, all that vary in length and
                have no `pad_to`.
            multiple_of: Every batch size is a multiple of this. Pass the largest number of devices
                that a run may have.
            seed: Decides the order of the batches within a window.
            window: How many rows are sorted together, over all lanes. It changes the result.
            lanes: As for `batch`. Each lane sorts its own rows, and they agree on each batch's
                width. Every batch size is a multiple of this.
        """
        padding = Padding.of(pad_to, fill, lengths, overlong, pad_multiple, widths, by, side)
        sizes = batch_size, max_tokens, multiple_of
        return Batches(
            batching.bucketed(self._node, padding, remainder, seed, window, lanes, *sizes)
        )


class Dataset(Rows):
    """Rows that can be read in any order."""

    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    @overload
    def __getitem__(self, index: SupportsIndex | npt.ArrayLike) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """Returns a row for an integer, a Dataset for a slice, and columns for an index array."""
        if isinstance(index, slice):
            return self._slice(index)
        if np.ndim(index) == 0:
            return self._item(index)
        index, schema = np.asarray(index), self._node.schema
        if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
            raise TypeError(
                f"The index is {index.dtype} of shape {index.shape}. Pass a vector of integers; "
                "for a mask, pass np.flatnonzero(mask), or use select(mask) for a Dataset."
            )
        if index.size == 0:
            return user_columns.columns_tree(schema, [columns.empty(f.spec) for f in schema.fields])
        self._check_range(int(index.min()), int(index.max()))
        return user_columns.columns_tree(schema, self._read(index))

    def shuffle(self, seed: int, block: int | None = None, *, window: int | None = None) -> Dataset:
        """Permutes all rows, anew in each epoch, with no buffer and no start-up cost.

        Args:
            seed: Decides the order.
            block: For storage that is slow to seek. Runs of this many rows are permuted, and rows
                are then shuffled among the runs of one window.
            window: The rows in a window: a multiple of `block`, by default 32 times it.
        """
        seed = arguments.integer("seed", seed)
        if block is None:
            if window is not None:
                raise SpecError(f"shuffle: window={window} needs block=. Omit it to shuffle all.")
            return Dataset(IndexMapNode.of(self._node, shuffle.Shuffle, seed))
        block = arguments.integer("block", block, 1)
        window = block * shuffle.BLOCKS_PER_WINDOW if window is None else window
        window = arguments.integer("window", window, block)
        if window % block:
            raise SpecError(f"shuffle: window={window} must be a multiple of block={block}.")
        return Dataset(IndexMapNode.of(self._node, shuffle.BlockShuffle, seed, block, window))

    def select(self, which: npt.ArrayLike) -> Dataset:
        """Keeps the rows at some indices, in that order, or the rows where a boolean mask is true.

        Indices may repeat. Like a slice, it keeps the same rows in every epoch: earlier shuffles
        are fixed at their first order, while random functions still vary by epoch.
        """
        return Dataset(IndexMapNode.of(self._node, Select.of, which))

    def sample(self, weights: npt.ArrayLike, seed: int) -> Dataset:
        """Draws as many rows as there are, with replacement, anew in each epoch.

        Earlier shuffles are fixed at their first order, which is the order of the weights.

        Args:
            weights: A number for each row, to which its chance is in proportion.
            seed: Decides the draws.
        """
        seed = arguments.integer("seed", seed)
        return Dataset(IndexMapNode.of(self._node, Sample.of, weights, seed))

    def sliding(
        self,
        length: int | Mapping[Any, npt.ArrayLike],
        stride: int = 1,
        *,
        within: FieldName | None = None,
        by: FieldName | None = None,
        pad: bool | Literal["edge"] = False,
    ) -> Dataset:
        """Makes a row of each run of `length` consecutive rows, or of steps within one row.

        A run has a first axis of `length`. Earlier shuffles are fixed at their first order.

        Args:
            length: The rows or steps in a run, or `{field: offsets}`. Each named field then gets
                the steps at its own offsets, which may be negative; the others are at offset 0.
            stride: How far apart the runs start.
            within: A field, or a dict of fields, whose first axis holds each row's steps. The other
                fields are carried along. All rows are scanned now, unless their lengths are known.
            by: A field whose runs of equal values are episodes, which no run crosses. It is read
                for all rows now.
            pad: Also make the runs that reach past an end. `True` fills them with zeros, and
                `"edge"` with the first or last step. It adds the boolean field `step_valid` or,
                with offsets, `<field>_valid`. Otherwise what is too short is left out, and counted.
        """
        stride = arguments.integer("sliding's stride", stride, 1)
        return Dataset(sliding(self._node, length, stride, within, by, pad))

    def with_index(self) -> Dataset:
        """Adds `index`, each row's position here, and `epoch`, the pass of any later `repeat`."""
        node = WithIndex(self._indexed())
        return Dataset(checked(node))


class Stream(Rows):
    """Rows that can only be read in order. They resume exactly, unless their source is live."""

    def shuffle(
        self, seed: int, *, window: int = DEFAULT_WINDOW, shards: int | None = None
    ) -> Stream:
        """Permutes each `window` of rows. To mix all rows, shuffle the Dataset instead.

        After `stream=True` or `from_shards`, with only `map`, `filter`, `flat_map` or `repeat`
        between, it also permutes the shards, anew in each epoch.

        Args:
            seed: Decides the order.
            window: How many rows are permuted together.
            shards: How many shards take turns at giving a row, in each lane. The default is 8,
                divided among the lanes.
        """
        seed, window = arguments.integer("seed", seed), arguments.integer("window", window, 1)
        shards = None if shards is None else arguments.integer("shards", shards, 1)
        rows = shuffle.with_shuffled_shards(self._node, seed, shards)
        if rows is None and shards is not None:
            raise SpecError(
                f"shuffle: shards={shards} needs a reader with stream=True or from_shards, "
                f"followed only by map, filter, flat_map or repeat, but this is {self!r}. "
                "Shuffle earlier."
            )
        return Stream(BlockNode.of(rows or self._node, shuffle.WindowShuffle, seed, window))

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name):
            if name.startswith("_") or name not in vars(Dataset):
                return object.__getattribute__(self, name)
            raise AttributeError(
                f"{name} needs a Dataset, but {self!r} can only be read in order. Call it before "
                "the stage that makes a Stream, such as filter (select keeps a Dataset); omit "
                "stream=True; or cache(path) the rows first."
            )


def _window(rows: Any) -> int | None:
    return None if rows is None else arguments.integer("window", rows, 1)


def _unchanged(row: Any) -> Any:
    return row
