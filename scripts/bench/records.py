"""Workloads that parse files: TFRecord and Parquet, each also at ten times the data."""

import functools
import itertools
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers, variable
from bench.cells import Cell, Goal, Workload, throughput, write_once

SHARDS, BATCH = 8, 256
TABLES, TABLE_ROWS, TABLE_WIDTH, GROUP = 4, 50_000, 512, 1000


def _shards(folder: pathlib.Path, copies: int = 1) -> list[str]:
    return [str(folder / f"{number}.tfrecord") for number in range(SHARDS * copies)]


def _tables(folder: pathlib.Path, copies: int = 1) -> list[str]:
    return [str(folder / f"{number}.parquet") for number in range(TABLES * copies)]


def _write_shard(folder: pathlib.Path, shard: int, path: pathlib.Path) -> None:
    import tensorflow as tf

    data = variable.Sequences(folder)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in range(shard, len(data), SHARDS):
            example = tf.train.Example()
            example.features.feature["tokens"].int64_list.value.extend(data[row].tolist())
            example.features.feature["label"].int64_list.value.append(row)
            writer.write(example.SerializeToString(deterministic=True))


def _write_table(path: pathlib.Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    values = np.random.default_rng(0).integers(32_000, size=TABLE_ROWS * TABLE_WIDTH, dtype="i4")
    tokens = pa.ListArray.from_arrays(np.arange(TABLE_ROWS + 1) * TABLE_WIDTH, values)
    table = pa.table({"tokens": tokens, "label": np.arange(TABLE_ROWS)})
    pq.write_table(table, path, row_group_size=GROUP)


def _write_records(folder: pathlib.Path, copies: int = 1) -> None:
    """Builds the indexes too, which is done once and is not what is measured."""
    variable.write(folder)
    paths = list(map(pathlib.Path, _shards(folder, copies)))
    for shard, path in enumerate(paths[:SHARDS]):
        write_once(path, functools.partial(_write_shard, folder, shard))
    for original, path in zip(itertools.cycle(paths[:SHARDS]), paths[SHARDS:]):
        write_once(path, functools.partial(shutil.copy, original))
    jf.read_tfrecord(paths)


def _write_tables(folder: pathlib.Path, copies: int = 1) -> None:
    first, *others = map(pathlib.Path, _tables(folder, copies))
    write_once(first, _write_table)
    for path in others:
        write_once(path, functools.partial(shutil.copy, first))


def _write_tenfold(folder: pathlib.Path) -> None:
    _write_records(folder, 10)
    _write_tables(folder, 10)


def _pair(batch: Any) -> tuple[Any, Any]:
    return batch["tokens"], batch["label"]


def _records_jaxfeed(
    folder: pathlib.Path, copies: int = 1, shuffled: bool = False
) -> Iterator[Any]:
    features = {"tokens": jf.Spec((None,), "int64"), "label": jf.Spec((), "int64")}
    rows = jf.read_tfrecord(_shards(folder, copies), features)
    return map(_pair, (rows.shuffle(0) if shuffled else rows).repeat().padded_batch(BATCH))


def _records_tf(folder: pathlib.Path, batched: bool, readers: int | None = -1) -> Any:
    import tensorflow as tf

    features = {
        "tokens": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    records = tf.data.TFRecordDataset(_shards(folder), num_parallel_reads=readers).repeat()
    if batched:
        return peers.tf_run(records.batch(BATCH), lambda b: _pair(tf.io.parse_example(b, features)))
    rows = records.map(lambda r: _pair(tf.io.parse_single_example(r, features)), tf.data.AUTOTUNE)
    return peers.tf_run(rows.padded_batch(BATCH))


def _table_jaxfeed(folder: pathlib.Path, copies: int = 1) -> Iterator[Any]:
    rows = jf.read_parquet(_tables(folder, copies)).shuffle(0, block=GROUP)
    return map(_pair, rows.repeat().batch(BATCH))


def _table_pyarrow(folder: pathlib.Path, whole: bool) -> Iterator[Any]:
    import pyarrow.parquet as pq

    for path in itertools.cycle(_tables(folder)):
        found = (
            pq.read_table(path).to_batches(BATCH)
            if whole
            else pq.ParquetFile(path).iter_batches(BATCH)
        )
        yield from ((batch["label"].to_numpy(), batch["tokens"]) for batch in found)


def _cell(library: str, setting: str, module: str, pipeline: Any, **options: Any) -> Cell:
    return throughput(library, setting, module, functools.partial(pipeline, **options))


_TF = functools.partial(_cell, "tf.data", module="tensorflow", pipeline=_records_tf)
_RECORDS = functools.partial(_cell, "jaxfeed", module="jaxfeed", pipeline=_records_jaxfeed)
_TABLE = functools.partial(_cell, "jaxfeed", module="pyarrow", pipeline=_table_jaxfeed)

WORKLOADS = {
    "tfrecord": Workload(
        "the sequences as Examples in 8 files, CRCs checked, parsed and padded in batches of 256",
        "rows/s",
        [
            _RECORDS("defaults"),
            _RECORDS("defaults, fully shuffled", shuffled=True),
            _TF("parse each record", batched=False),
            _TF("parse batches", batched=True),
            _TF("parse batches, one reader", batched=True, readers=None),
        ],
        [Goal(2.5, "tf.data")],
        _write_records,
    ),
    "parquet": Workload(
        "200,000 rows of 512 tokens in 4 files and row groups of 1,000, in batches of 256",
        "rows/s",
        [
            _TABLE("defaults, block-shuffled"),
            _cell("pyarrow", "iter_batches", "pyarrow", _table_pyarrow, whole=False),
            _cell("pyarrow", "read_table, on all cores", "pyarrow", _table_pyarrow, whole=True),
        ],
        [Goal(1 / 1.5, "pyarrow: iter_batches"), Goal(1 / 1.5, "pyarrow: read_table")],
        _write_tables,
    ),
    "tenfold": Workload(
        "the shuffled TFRecord and Parquet workloads at one and at ten times the data",
        "rows/s",
        [
            *(_RECORDS(f"TFRecord, {n}x", copies=n, shuffled=True) for n in (10, 1)),
            *(_TABLE(f"Parquet, {n}x", copies=n) for n in (10, 1)),
        ],
        [],
        _write_tenfold,
    ),
}
