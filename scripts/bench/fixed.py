"""Workloads whose rows all have one size."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers, summary
from bench.cells import Cell, Goal, Workload, throughput, write_once

IMAGES, TOKENS, ROW = 50_000, 100_000_000, 2048


class Arrays:
    batch_size = 256

    def __init__(self, folder: pathlib.Path) -> None:
        self.images, self.labels = np.load(folder / "images.npy"), np.load(folder / "labels.npy")

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return self.images.take(index, 0), self.labels.take(index)


class Tokens:
    batch_size = 64

    def __init__(self, folder: pathlib.Path) -> None:
        self.rows = np.asarray(np.memmap(folder / "tokens.bin", "u2", "r", shape=(len(self), ROW)))

    def __len__(self) -> int:
        return TOKENS // ROW

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return (self.rows.take(index, 0).astype(np.int32),)


def _write_arrays(folder: pathlib.Path) -> None:
    draw = np.random.default_rng(0).integers
    write_once(
        folder / "images.npy", lambda p: np.save(p, draw(256, None, (IMAGES, 32, 32, 3), "u1"))
    )
    write_once(folder / "labels.npy", lambda p: np.save(p, draw(10, None, IMAGES, "i4")))


def _write_tokens(folder: pathlib.Path) -> None:
    draw = np.random.default_rng(0).integers
    write_once(folder / "tokens.bin", lambda p: draw(32_000, None, TOKENS, "u2").tofile(p))


def _arrays_jaxfeed(folder: pathlib.Path) -> jf.Batches:
    data = Arrays(folder)
    return jf.from_arrays((data.images, data.labels)).shuffle(0).repeat().batch(data.batch_size)


def _tokens_jaxfeed(folder: pathlib.Path) -> jf.Batches:
    rows = jf.read_tokens(folder / "tokens.bin", dtype="uint16", length=ROW, astype="int32")
    tuples: jf.Dataset = jf.zip((rows,))
    return tuples.shuffle(0).repeat().batch(Tokens.batch_size)


def _tokens_jaxfeed_map(folder: pathlib.Path) -> jf.Batches:
    rows = jf.read_tokens(folder / "tokens.bin", dtype="uint16", length=ROW).shuffle(0).repeat()
    return rows.map(lambda x: (x.astype(np.int32),), batched=True).batch(Tokens.batch_size)


def _arrays_tf_default(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    data = Arrays(folder)
    rows = tf.data.Dataset.from_tensor_slices((data.images, data.labels))
    return peers.tf_run(rows.shuffle(IMAGES).repeat().batch(data.batch_size))


def _arrays_tf_gather(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    data = Arrays(folder)
    images, labels = tf.constant(data.images), tf.constant(data.labels)
    order = peers.tf_index_batches(IMAGES, data.batch_size)
    return peers.tf_run(order, lambda index: (tf.gather(images, index), tf.gather(labels, index)))


def _tokens_tf_gather(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    mapped = tf.raw_ops.ImmutableConst(
        dtype=tf.uint16, shape=[TOKENS], memory_region_name=str(folder / "tokens.bin")
    )
    rows = tf.reshape(mapped[: TOKENS // ROW * ROW], (-1, ROW))
    order = peers.tf_index_batches(len(rows), Tokens.batch_size)
    return peers.tf_run(order, lambda index: (tf.cast(tf.gather(rows, index), tf.int32),))


def _source_cells(source: Callable[[pathlib.Path], peers.Source]) -> list[Cell]:
    def cell(library: str, setting: str, module: str, run: Callable[[peers.Source], Any]) -> Cell:
        return throughput(library, setting, module, lambda folder: run(source(folder)))

    return [
        cell("limit", "NumPy, one thread", "numpy", peers.numpy_limit),
        cell("Grain", "defaults", "grain", peers.grain_default),
        cell("Grain", "own shuffle, batched gather, no threads", "grain", peers.grain_own_shuffle),
        cell("Grain", "NumPy order, no threads", "grain", peers.grain_numpy_order),
        cell("PyTorch", "defaults", "torch", peers.torch_default),
        cell("PyTorch", "NumPy order", "torch", peers.torch_numpy_order),
        cell("SPDL", "NumPy order, one pinned thread", "spdl", peers.spdl_numpy_order),
    ]


def _shuffled_range(rows: int) -> Callable[[pathlib.Path], jf.Batches]:
    return lambda _: jf.zip((jf.arange(rows),)).shuffle(0).repeat().batch(1024)


_CHEAP: dict[str, Callable[[jf.Dataset], Any]] = {
    "shuffle": lambda rows: rows.shuffle(0),
    "map": lambda rows: rows.map(lambda row: (row[0] + 1,)),
    "filter": lambda rows: rows.filter(lambda row: row[0] % 3),
}


def _cheap(name: str, threads: int | None, _: pathlib.Path) -> Any:
    return _CHEAP[name](jf.zip((jf.arange(10**6),))).repeat().batch(32).iterate(jf.Threads(threads))


_GOALS = [Goal(1.3, "limit"), *(Goal(1, peer) for peer in summary.PEERS)]
_TF_GATHER = "permutation per epoch, batched gather"

WORKLOADS = {
    "arrays": Workload(
        "50,000 images of 32x32x3 uint8 and their labels, in RAM, shuffled, in batches of 256",
        "rows/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", _arrays_jaxfeed),
            *_source_cells(Arrays),
            throughput("tf.data", "defaults", "tensorflow", _arrays_tf_default),
            throughput("tf.data", _TF_GATHER, "tensorflow", _arrays_tf_gather),
        ],
        _GOALS,
        _write_arrays,
    ),
    "tokens": Workload(
        "10^8 uint16 tokens in a mapped file, as shuffled int32 rows of 2,048, in batches of 64",
        "rows/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", _tokens_jaxfeed),
            *_source_cells(Tokens),
            throughput("tf.data", _TF_GATHER, "tensorflow", _tokens_tf_gather),
        ],
        _GOALS,
        _write_tokens,
    ),
    "cast": Workload(
        "the same tokens, cast in a batched map",
        "rows/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", _tokens_jaxfeed_map),
            _source_cells(Tokens)[0],
        ],
        [Goal(1.2, "limit")],
        _write_tokens,
    ),
    **{
        f"cheap-{name}": Workload(
            f"{name} on numbers, in batches of 32: too little work for threads to help",
            "rows/s",
            [
                throughput("jaxfeed", setting, "jaxfeed", functools.partial(_cheap, name, threads))
                for setting, threads in (("defaults", None), ("Threads(0)", 0))
            ],
            [Goal(0.97, "jaxfeed: Threads(0)")],
        )
        for name in _CHEAP
    },
    "shuffle": Workload(
        "a shuffled range in batches of 1,024; first batch and memory must not grow with its size",
        "rows/s",
        [
            throughput("jaxfeed", "10^12 rows", "jaxfeed", _shuffled_range(10**12)),
            throughput("jaxfeed", "10^6 rows", "jaxfeed", _shuffled_range(10**6)),
        ],
        [],
    ),
}
