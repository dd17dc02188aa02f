"""How each peer shuffles and batches a random-access source, by default and at its best.

"NumPy order" means that hand-written NumPy shuffles and gathers, and the peer only drives the loop.
"""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np


class Source(Protocol):
    batch_size: int

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        """Returns one row for an integer, or a batch for an array of them."""


@functools.lru_cache(16)
def epoch(rows: int, size: int, seed: int) -> Any:
    """Returns the indices of each whole batch of one shuffled epoch."""
    return np.random.default_rng(seed).permutation(rows)[rows % size :].reshape(-1, size)


def index_batches(rows: int, size: int) -> Iterator[Any]:
    return itertools.chain.from_iterable(epoch(rows, size, seed) for seed in itertools.count())


def numpy_limit(source: Source) -> Iterator[Any]:
    return (source[index] for index in index_batches(len(source), source.batch_size))


def grain_default(source: Source) -> Any:
    import grain

    rows = grain.MapDataset.source(source).shuffle(0).repeat()
    return rows.to_iter_dataset().batch(source.batch_size)


def grain_unthreaded(dataset: Any) -> Any:
    import grain

    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def grain_own_shuffle(source: Source, threads: int = 0) -> Any:
    import grain

    order = grain.MapDataset.range(len(source)).shuffle(0).repeat()
    batches = order.batch(source.batch_size, batch_fn=np.array)
    return batches.map(source.__getitem__).to_iter_dataset(grain.ReadOptions(threads, 4 * threads))


def grain_numpy_order(source: Source) -> Any:
    import grain

    rows, size = len(source), source.batch_size

    def fetch(step: int) -> Any:
        seed, number = divmod(step, rows // size)
        return source[epoch(rows, size, seed)[number]]

    return grain_unthreaded(grain.MapDataset.range(10**9).map(fetch))


def torch_default(source: Source, workers: int = 0) -> Iterator[Any]:
    import torch

    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return _as_numpy(torch.utils.data.DataLoader(source, source.batch_size, True, **options))


def torch_numpy_order(source: Source) -> Iterator[Any]:
    import torch

    order = index_batches(len(source), source.batch_size)
    return _as_numpy(torch.utils.data.DataLoader(source, batch_size=None, sampler=order))


def _as_numpy(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from (tuple(map(np.asarray, batch)) for batch in loader)


def spdl_numpy_order(source: Source, threads: int = 1) -> Iterator[Any]:
    import spdl.pipeline

    if threads == 1 and hasattr(os, "sched_setaffinity"):  # hand-offs are cheapest on one core
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    order = index_batches(len(source), source.batch_size)
    stages = spdl.pipeline.PipelineBuilder().add_source(order)
    stages = stages.pipe(source.__getitem__, concurrency=threads)
    pipeline = stages.add_sink(8).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def tf_index_batches(rows: int, size: int) -> Any:
    import tensorflow as tf

    def one_epoch(_: Any) -> Any:
        return tf.reshape(tf.random.shuffle(tf.range(rows))[rows % size :], (-1, size))

    return tf.data.Dataset.counter().map(one_epoch).unbatch()


def tf_run(dataset: Any, parallel_map: Any = None) -> Any:
    import tensorflow as tf

    if parallel_map is not None:
        dataset = dataset.map(parallel_map, tf.data.AUTOTUNE)
    return dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()
