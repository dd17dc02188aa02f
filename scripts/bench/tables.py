"""Reads CSV, JSON Lines and Parquet in order, against pyarrow giving the same NumPy columns."""

import functools
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import corpora
from bench.cells import PER_CPU_SECOND, Goal, Workload, throughput, write_once

_BATCH, _CSV_ROWS, _DOCUMENTS, _GROUP_ROWS = 256, 200_000, 40_000, 2000
_FILES = {"csv": "table.csv", "json": "documents.jsonl", "parquet": "documents.parquet"}
_READERS: dict[str, Any] = {"csv": jf.read_csv, "json": jf.read_jsonl, "parquet": jf.read_parquet}


def _write_csv(path: pathlib.Path) -> None:
    """A label, ten floats, eight integers and two columns of words."""
    import pyarrow as pa
    from pyarrow import csv

    rng, words = np.random.default_rng(0), np.array(corpora.documents(0, 50)[0].split())
    table: dict[str, Any] = {"label": rng.integers(2, size=_CSV_ROWS)}
    table |= {f"x{n}": rng.normal(size=_CSV_ROWS).round(6) for n in range(10)}
    table |= {f"n{n}": rng.integers(10 ** (n + 1), size=_CSV_ROWS) for n in range(8)}
    table |= {f"word{n}": rng.choice(words, _CSV_ROWS) for n in range(2)}
    csv.write_csv(pa.table(table), path, csv.WriteOptions(quoting_style="none"))


def _documents() -> list[str]:
    """As on the web, every document has line breaks, and some have quotes or other letters."""
    texts = [text.replace(" is ", ".\n") for text in corpora.documents(0, _DOCUMENTS)]
    texts[::3] = [text.replace(" the ", ' "the" ', 2) for text in texts[::3]]
    texts[::4] = [text.replace(" a ", " \u00e0 \u2014 ", 1) for text in texts[::4]]
    return texts


def _write_json(path: pathlib.Path) -> None:
    import json

    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in _documents())
    path.write_text("".join(lines), "utf-8")


def _write_parquet(path: pathlib.Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table({"text": _documents()}), path, row_group_size=_GROUP_ROWS)


def _jaxfeed(kind: str, stream: bool, folder: pathlib.Path) -> Iterator[Any]:
    batches = _READERS[kind](folder / _FILES[kind], stream=stream).repeat().batch(_BATCH)
    return (tuple(batch.values()) for batch in batches)


def _pyarrow(kind: str, folder: pathlib.Path) -> Iterator[Any]:
    """On one thread, which costs the least CPU time."""
    from pyarrow import csv, json, parquet

    def record_batches(path: pathlib.Path) -> Any:
        if kind == "csv":
            return csv.open_csv(path, csv.ReadOptions(use_threads=False))
        if kind == "json":
            return json.open_json(path, json.ReadOptions(use_threads=False))
        return parquet.ParquetFile(path).iter_batches(_GROUP_ROWS, use_threads=False)

    while True:
        for batch in record_batches(folder / _FILES[kind]):
            found = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
            for start in range(0, len(batch), _BATCH):
                yield tuple(column[start : start + _BATCH] for column in found)


def _hugging_face(kind: str, folder: pathlib.Path) -> Iterator[Any]:
    import datasets

    datasets.config.HF_HUB_OFFLINE = True
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        read = getattr(datasets.IterableDataset, f"from_{kind}")
        rows = read(str(folder / _FILES[kind]), cache_dir=cache).with_format("arrow")
    while True:
        for table in rows.iter(_BATCH):
            yield tuple(column.to_numpy() for column in table.columns)


def _workload(kind: str, summary: str, write: Callable[[pathlib.Path], None]) -> Workload:
    def cell(library: str, setting: str, module: str, read: Any, *options: Any) -> Any:
        return throughput(library, setting, module, functools.partial(read, *options))

    return Workload(
        f"{summary}, in order",
        "rows/s",
        [
            cell("jaxfeed", "defaults", "jaxfeed", _jaxfeed, kind, False),
            cell("jaxfeed", "stream=True", "jaxfeed", _jaxfeed, kind, True),
            cell("limit", "pyarrow's reader", "pyarrow", _pyarrow, kind),
            cell("datasets", "streaming, as Arrow", "datasets", _hugging_face, kind),
        ],
        [Goal(0.7, "limit", PER_CPU_SECOND), Goal(1, "datasets")],
        lambda folder: write_once(folder / _FILES[kind], write),
    )


WORKLOADS = {
    "csv": _workload("csv", "a CSV file of 21 columns", _write_csv),
    "jsonl-text": _workload("json", "documents of about 2 KB in JSON Lines", _write_json),
    "parquet-text": _workload("parquet", "documents of about 2 KB in Parquet", _write_parquet),
}
