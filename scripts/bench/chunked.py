"""Rows of a compressed Zarr array, against TensorStore reading the same chunks."""

import collections
import functools
import itertools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench.cells import Goal, Workload, throughput, write_once

_SHAPE, _CHUNK_ROWS, _BATCH, _READS_AHEAD = (4096, 4, 64, 128), 8, 32, 4


def _write(folder: pathlib.Path) -> None:
    def write(path: pathlib.Path) -> None:
        import zarr

        array = zarr.create_array(path, shape=_SHAPE, dtype="f4", chunks=(_CHUNK_ROWS, *_SHAPE[1:]))
        rng = np.random.default_rng(0)
        for start in range(0, _SHAPE[0], 256):  # smooth fields, rounded as measurements are
            steps = rng.integers(-8, 9, (256, *_SHAPE[1:]), np.int8)
            array[start : start + 256] = steps.cumsum(-1, np.float32) / 16

    write_once(folder / "fields.zarr", write)


def _with_zarr(folder: pathlib.Path) -> Any:
    import zarr

    return zarr.open_array(folder / "fields.zarr", mode="r")


def _with_tensorstore(folder: pathlib.Path) -> Any:
    import tensorstore as ts

    store = {"driver": "file", "path": str(folder / "fields.zarr")}
    return ts.open({"driver": "zarr3", "kvstore": store}, read=True).result()


def _jaxfeed(opened: Callable[[pathlib.Path], Any], shuffles: bool, folder: pathlib.Path) -> Any:
    rows = jf.from_arrays((opened(folder),), lazy=True)
    return (rows.shuffle(0, block=_CHUNK_ROWS) if shuffles else rows).repeat().batch(_BATCH)


def _chunks_alone(folder: pathlib.Path) -> Iterator[Any]:
    """Reads whole chunks in order, with several reads in flight, and shuffles nothing."""
    array, reads = _with_tensorstore(folder), collections.deque[Any]()
    for start in itertools.cycle(range(0, _SHAPE[0], _BATCH)):
        reads.append(array[start : start + _BATCH].read())
        if len(reads) > _READS_AHEAD:
            yield (reads.popleft().result(),)


def _workload(summary: str, shuffles: bool) -> Workload:
    cells = [
        throughput("jaxfeed", name, name, functools.partial(_jaxfeed, opened, shuffles))
        for name, opened in (("zarr", _with_zarr), ("tensorstore", _with_tensorstore))
    ]
    limit = throughput("limit", "TensorStore reads the chunks", "tensorstore", _chunks_alone)
    return Workload(summary, "rows/s", [*cells, limit], [Goal(0.8, "limit")], _write)


WORKLOADS = {
    "zarr": _workload("a Zarr array in chunks of 1 MiB, under shuffle(block=)", True),
    "zarr-in-order": _workload("a Zarr array in chunks of 1 MiB, in order", False),
}
