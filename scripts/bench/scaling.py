"""Plans with many parts, files or columns, whose cost for each row should stay about the same."""

import functools
import gc
import json
import os
import pathlib
import tempfile
import time
from typing import Any

import numpy as np

import jaxfeed as jf
from bench.cells import (
    PER_CPU_SECOND,
    Cell,
    Figures,
    Goal,
    Workload,
    private_megabytes,
    throughput,
    write_once,
)

_FILES, _CELLS = 10_000, 2_000_000


def _mixed(parts: int, folder: pathlib.Path, as_streams: bool = False) -> Any:
    sources = [jf.from_arrays((np.arange(2000 + n),)).shuffle(n).repeat() for n in range(parts)]
    rows = [source.filter(bool) for source in sources] if as_streams else sources
    return jf.mix(rows, [1] * parts).batch(64)


def _continued(parts: int, folder: pathlib.Path) -> Any:
    sources = [jf.from_arrays((np.arange(20_000 + n),)) for n in range(parts)]
    return jf.mix(sources, range(parts, 2 * parts), on_exhausted="continue").repeat().batch(256)


def _write_files(folder: pathlib.Path) -> None:
    def write(path: pathlib.Path) -> None:
        path.mkdir()
        for number in range(_FILES):
            (path / f"{number}.txt").write_text(f"a line of file {number}\n" * 500)

    write_once(folder / "many", write)


def _files(count: int, folder: pathlib.Path) -> Any:
    lines = jf.read_text([folder / f"many/{number}.txt" for number in range(count)])
    return jf.zip([lines]).shuffle(0).repeat().batch(256)


def _indexing(folder: pathlib.Path, seconds: float) -> Figures:
    with tempfile.TemporaryDirectory(dir=folder) as os.environ["JAXFEED_CACHE"]:
        began = time.perf_counter()
        jf.read_text(folder / "many")
        return {"rate": _FILES / (time.perf_counter() - began)}


def _write_tables(folder: pathlib.Path) -> None:
    def write(width: int, is_json: bool, path: pathlib.Path) -> None:
        names = [f"c{number}" for number in range(width)]
        rows = np.random.default_rng(0).normal(size=(_CELLS // width, width)).round(4).tolist()
        with path.open("w") as file:
            file.write("" if is_json else ",".join(names) + "\n")
            for row in rows:
                cells = dict(zip(names, row, strict=True))
                print(json.dumps(cells) if is_json else ",".join(map(str, row)), file=file)

    for width, suffix in ((20, "csv"), (5000, "csv"), (20, "jsonl")):
        write_once(folder / f"{width}.{suffix}", functools.partial(write, width, suffix != "csv"))


def _cells(name: str, folder: pathlib.Path, seconds: float) -> Figures:
    read = jf.read_csv if name.endswith("csv") else jf.read_jsonl
    with read(folder / name).repeat().batch(64).iterate() as batches:
        width, count, began = len(next(batches)), 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            count += len(next(batches)["c0"]) * width
    return {"rate": count / elapsed}


def _reconnects(folder: pathlib.Path, seconds: float) -> Figures:
    from jaxfeed.remote import service

    with jf.Worker(jf.arange(10**9).batch(2048), cache_bytes=0) as worker:
        service.BY_ADDRESS.clear()  # so that the client goes through gRPC
        batches, sizes = jf.connect(worker.address).iterate(jf.Threads(4)), []
        for _ in range(2):
            began = time.perf_counter()
            for _ in range(200):
                batches.set_state(batches.get_state())
                for _ in range(5):
                    next(batches)
            gc.collect()
            sizes.append(private_megabytes())
        batches.close()
    return {
        "rate": 200 / (time.perf_counter() - began),
        "KB kept by each": 5 * (sizes[1] - sizes[0]),
    }


def _rows(setting: str, make: Any, count: int) -> Cell:
    return throughput("jaxfeed", setting, "jaxfeed", functools.partial(make, count))


WORKLOADS = {
    "parts": Workload(
        "a mix of shuffled Datasets, in batches of 64",
        "rows/s",
        [
            *(_rows(f"{parts} parts", _mixed, parts) for parts in (1000, 100, 10)),
            _rows('1000 parts, on_exhausted="continue"', _continued, 1000),
        ],
        [Goal(0.5, "jaxfeed: 10 parts", PER_CPU_SECOND)],
    ),
    "stream-parts": Workload(
        "the same parts, each filtered and so a Stream",
        "rows/s",
        [
            _rows(f"{parts} parts", functools.partial(_mixed, as_streams=True), parts)
            for parts in (1000, 10)
        ],
        [Goal(0.5, "jaxfeed: 10 parts", PER_CPU_SECOND)],
    ),
    "files": Workload(
        "shuffled lines of many text files",
        "rows/s",
        [_rows(f"{count} files", _files, count) for count in (_FILES, 4000)],
        [Goal(0.5, "jaxfeed: 4000 files")],
        _write_files,
    ),
    "indexing": Workload(
        f"the first read_text of {_FILES:,} small files",
        "files/s",
        [Cell("jaxfeed", "defaults", "jaxfeed", _indexing)],
        [],
        _write_files,
    ),
    "cells": Workload(
        "tables of floats, in order",
        "cells/s",
        [
            Cell("jaxfeed", setting, "jaxfeed", functools.partial(_cells, name))
            for setting, name in {
                "CSV, 5,000 columns": "5000.csv",
                "CSV, 20 columns": "20.csv",
                "JSON Lines, 20 keys": "20.jsonl",
            }.items()
        ],
        [],
        _write_tables,
    ),
    "reconnect": Workload(
        "set_state and five batches, on a remote iterator",
        "restores/s",
        [Cell("jaxfeed", "Threads(4)", "jaxfeed", _reconnects)],
        [],
    ),
}
