"""The functions that plans start from."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, overload

from jaxfeed import arguments
from jaxfeed.api.dataset import Dataset, Stream
from jaxfeed.api.reading import Extras
from jaxfeed.api.types import Exclude, Names, Nulls, Version
from jaxfeed.plan.adapters import SourceNode
from jaxfeed.plan.contracts.source import Source
from jaxfeed.plan.functions import Function
from jaxfeed.plan.streams.shard_node import ShardNode
from jaxfeed.rows.spec import Schema, SpecTree
from jaxfeed.saving.load import Saved
from jaxfeed.sources import hugging_face, live, memory, stored_arrays
from jaxfeed.sources.custom import Custom
from jaxfeed.sources.generated import GeneratedShards
from jaxfeed.sources.hugging_face_stream import HuggingFaceShards, is_iterable_dataset
from jaxfeed.sources.indexable import Indexable
from jaxfeed.sources.lazy_arrays import LazyArrays
from jaxfeed.storage.folders import Folder
from jaxfeed.storage.paths import Path, StorageOptions


class _IterableDataset(Protocol):
    """What tells a Hugging Face `IterableDataset` from other sources."""

    @property
    def n_shards(self) -> int: ...


def from_arrays(
    tree: Any, *, lazy: bool = False, raw: bool = False, version: Version = None
) -> Dataset:
    """Returns the rows along axis 0 of a tree of columns.

    A column is an array, a list or a `Ragged`. Arrays are not copied, so leave them unchanged.

    Args:
        tree: A column, or dicts and tuples of them. An h5py or Zarr group counts as a dict.
        lazy: Reads h5py, Zarr, TensorStore and xarray arrays by chunk, as rows are needed. Without
            it they are copied into memory, after a warning if they hold over 1 GiB.
        raw: Reads the stored numbers of an array that has a `scale_factor` or an `add_offset`, as
            in NetCDF. Without it such an array is refused.
        version: For lazy arrays on a store: change it with their values, for `cache` and `save`.
    """
    tree = stored_arrays.with_groups_as_dicts(tree)
    if not raw:
        stored_arrays.refuse_packed(tree)
    tag = arguments.version(version)
    return Dataset(SourceNode(LazyArrays.of(tree, tag) if lazy else memory.Arrays.of(tree)))


def from_table(table: Any, columns: Names = None, *, nulls: Nulls = "error") -> Dataset:
    """Returns a dict for each row of a pandas or Polars DataFrame or an Arrow table.

    Types and nulls follow the rules of `read_arrow`. In pandas, NaN is a null, and an index that
    has a name is a column. Numbers are not always copied, so leave the table unchanged.
    """
    from jaxfeed.sources.table import ArrowTable

    return Dataset(SourceNode(ArrowTable.of(table, columns, nulls)))


def arange(n: int) -> Dataset:
    """Returns the int64 rows 0 to `n - 1`, in constant memory."""
    return Dataset(SourceNode(memory.Range(arguments.integer("arange's n", n, 0))))


@overload
def from_source(
    obj: _IterableDataset,
    spec: SpecTree | None = None,
    *,
    version: Version = None,
    by_shard: bool = False,
) -> Stream: ...
@overload
def from_source(obj: Any, spec: SpecTree | None = None, *, version: Version = None) -> Dataset: ...
def from_source(
    obj: Any, spec: SpecTree | None = None, *, version: Version = None, by_shard: bool = False
) -> Dataset | Stream:
    """Returns the rows of a `jf.Source`, or of anything with `__len__` and `__getitem__`.

    A Hugging Face `IterableDataset` gives a Stream over its shards, like that of `from_shards`.

    Args:
        obj: It is read from several threads at once, unless the executor is `Threads(0)` or
            `Threads(1)`. `__getitem__` gets a Python int. If there is a PyTorch-style
            `__getitems__`, that is given a list of them.
        spec: A tree of `Spec`s. Without it, dtype and rank come from the first row.
        version: Identifies the data in saved state, in place of a sample of its first row.
        by_shard: For a Hugging Face `IterableDataset`: its batched steps may start afresh in each
            shard. Otherwise it is read as one shard, since such a step may join rows.
    """
    declared, tag = None if spec is None else Schema.of(spec), arguments.version(version)
    if isinstance(obj, Source):
        return Dataset(SourceNode(Custom(obj, len(obj), declared, tag)))
    if is_iterable_dataset(obj):
        return Stream(ShardNode(op=HuggingFaceShards.of_dataset(obj, declared, tag, by_shard)))
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise TypeError(
            f"from_source needs __len__ and __getitem__, which {type(obj).__name__} lacks. For "
            "rows that come in order, use from_generator; to read many at once, subclass jf.Source."
        )
    if spec is None and hugging_face.is_plain(obj):
        return Dataset(SourceNode(hugging_face.HuggingFace.of(obj, tag)))
    return Dataset(SourceNode(Indexable(obj, len(obj), declared, tag)))


def from_generator(
    fn: Callable[[], Iterable[Any]], spec: SpecTree | None = None, *, version: Version = None
) -> Stream:
    """Returns the rows of `fn()`, called anew for each pass. The Stream is live: it has no state.

    Args:
        fn: Returns an iterable of rows. Each is copied as it comes, so buffers may be reused.
        spec: A tree of `Spec`s. Without it, dtype and rank come from the first row.
        version: Tells `cache` that the rows have changed.
    """
    if not callable(fn):
        raise TypeError(
            f"from_generator needs a function that returns the rows, not {fn!r}. Pass the "
            "generator function without calling it, or write lambda: rows."
        )
    declared = None if spec is None else Schema.of(spec)
    return Stream(live.Generator(fn, declared, arguments.version(version)))


def from_shards(
    shards: Iterable[Any],
    fn: Callable[[Any], Iterable[Any]],
    spec: SpecTree | None = None,
    version: Version = None,
    *,
    sizes: Iterable[int] | None = None,
    exclude: Exclude = None,
) -> Stream:
    """Returns the rows that `fn(shard)` yields, shard after shard. The Stream resumes exactly.

    It shuffles and takes lanes as a reader with `stream=True` does.

    Args:
        shards: A list of strings or numbers.
        fn: A pure function. It runs for several shards at once, on threads, unless the executor is
            `Threads(0)` or `Threads(1)`. Resuming calls it again for each shard that was open.
        spec: A tree of `Spec`s. Without it, dtype and rank come from the first row.
        version: Change it when `fn` changes, to refuse state that was saved before.
        sizes: A number for each shard, in proportion to its rows, by which lanes get equal shares.
            By default the shards count as equal.
        exclude: The shards that are to give no rows. The others keep their order.
    """
    function = Function.of("from_shards", fn, spec, version)
    return Extras(exclude).streamed(GeneratedShards.of(shards, function, sizes))


def load(path: Path, *, storage_options: StorageOptions = None) -> Dataset:
    """Returns the rows that `save` has stored in a folder or a bucket, with their lengths known.

    Raises:
        DataError: If the save is unfinished.
    """
    return Dataset(SourceNode(Saved.open(Folder(path, storage_options))))
