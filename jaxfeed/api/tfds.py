"""`read_tfds`."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, Unpack, overload

import numpy as np

from jaxfeed.api.dataset import Dataset, Stream
from jaxfeed.api.readers import ColumnOptions
from jaxfeed.api.reading import Extras
from jaxfeed.api.types import Exclude, Names, Nulls, OnBadRecord
from jaxfeed.ops import split as splitting
from jaxfeed.ops.skip_bad_records import SkipBadRecords
from jaxfeed.plan.adapters import IndexMapNode
from jaxfeed.plan.node import Node
from jaxfeed.readers import nested
from jaxfeed.readers.files import bad_rows
from jaxfeed.readers.tfds import tfds_features
from jaxfeed.readers.tfds.scanning import StreamedTfds
from jaxfeed.readers.tfds.tfds_examples import TfdsParser
from jaxfeed.readers.tfds.tfds_folders import Prepared, Shard
from jaxfeed.readers.tfds.tfds_rows import TfdsRows
from jaxfeed.storage.paths import Finder, Path, StorageOptions


@overload
def read_tfds(
    path: Path,
    split: str = "train",
    columns: Names = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[ColumnOptions],
) -> Dataset: ...
@overload
def read_tfds(
    path: Path,
    split: str = "train",
    columns: Names = None,
    *,
    stream: Literal[True],
    **options: Unpack[ColumnOptions],
) -> Stream: ...
def read_tfds(
    path: Path,
    split: str = "train",
    columns: Names = None,
    *,
    nulls: Nulls = "error",
    on_error: OnBadRecord = "raise",
    stream: bool = False,
    exclude: Exclude = None,
    storage_options: StorageOptions = None,
) -> Dataset | Stream:
    """Returns the rows of a dataset that TensorFlow Datasets has prepared, in shard order.

    It needs neither TensorFlow nor TFDS. Nested features are nested dicts, sequences and RLDS
    `steps` are a first axis, and images, audio files and the frames of videos stay encoded.

    Args:
        path: The folder or URL of one version. Given that of a dataset or a config, it takes the
            default config and the highest version, as TFDS does.
        split: As TFDS writes them: `"train"`, `"train[:90%]"`, `"train[5:17]"`, `"train+test"`.
        columns: The features to read, if not all. `"steps/action"` names a nested one.
        nulls: What stands for a missing feature, and pads uneven sequences within a sequence:
            `"error"`, `"zero"` or `{column: value}`.
        on_error: `"raise"` at a bad record, or `"skip"` to leave those out.
        stream: Read each shard from front to back when it is due, with no index.
        exclude: With `stream=True`, the shards that are to give no rows: names or patterns.
        storage_options: What fsspec needs to reach a URL.
    """
    if not isinstance(columns, Iterable | None):
        raise TypeError(f'read_tfds: columns is {columns!r}. Pass names, such as ["image"].')
    names = [columns] if isinstance(columns, str) else None if columns is None else list(columns)
    names, extras = Extras.of(names, on_error, exclude)
    prepared = Prepared.find(Finder("read_tfds", storage_options, is_streaming=stream), path)
    described, where = prepared.features()
    features = tfds_features.features(described, names, where)
    parser = TfdsParser(nested.with_fills(features, nulls))
    form, shards = prepared.shards(split)
    if stream:
        source = dataclasses.replace(StreamedTfds.of(form, shards, parser), skips=extras.skips)
        return extras.streamed(source)
    return Dataset(_indexed(form, shards, parser, extras))


def _indexed(form: str, shards: list[Shard], parser: TfdsParser, extras: Extras) -> Node:
    """Splits first and skips afterwards, so that a bad record moves no row to another split."""
    declared = {shard.file.path: (shard.file, shard.records) for shard in shards}
    source = TfdsRows.of(form, list(declared.values()), parser)
    starts = dict(zip(declared, source.starts.tolist(), strict=False))
    ranges = np.array([np.add((s.rows.start, s.rows.stop), starts[s.file.path]) for s in shards])
    node = extras.indexed(source)
    if len(shards) > len(declared) or any(len(shard.rows) < shard.records for shard in shards):
        node = IndexMapNode.of(node, splitting.Split, ranges)
    if extras.skips and len(bad := splitting.places_in(ranges, bad_rows(source))):
        node = IndexMapNode.of(node, SkipBadRecords, bad)
    return node
