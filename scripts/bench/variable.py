"""Workloads whose rows differ in length: 200,000 token sequences, log-normal up to 1,024."""

import functools
import itertools
import pathlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers
from bench.cells import Cell, Goal, Workload, throughput, write_once

COUNT, WIDTHS, BATCH = 200_000, (64, 128, 256, 512, 1024), 64
ROW, PACKED_BATCH = 2048, 32
PRODUCERS, CAPACITY = 4, 1024


class Sequences:
    def __init__(self, folder: pathlib.Path) -> None:
        self.lengths, self.flat = np.load(folder / "lengths.npy"), np.load(folder / "flat.npy")
        self.offsets = np.concatenate([[0], self.lengths.cumsum()])

    def __len__(self) -> int:
        return COUNT

    def __getitem__(self, index: int) -> Any:
        return self.flat[self.offsets[index] : self.offsets[index + 1]]

    def column(self) -> jf.Ragged:
        return jf.Ragged(self.flat[: self.offsets[-1]], self.offsets)

    def buckets(self) -> list[tuple[int, Any]]:
        """Returns each width with the rows that take it."""
        kinds = np.searchsorted(WIDTHS, self.lengths)
        return [(width, np.flatnonzero(kinds == kind)) for kind, width in enumerate(WIDTHS)]

    def pad(self, width: int, rows: Any) -> tuple[Any, ...]:
        """Gathers a whole width from the start of each row, and then blanks what is not its own."""
        shape, step = (len(self.flat) - width, width), self.flat.itemsize
        out = np.ndarray(shape, self.flat.dtype, self.flat, strides=(step, step))[
            self.offsets[rows]
        ]
        out *= np.arange(width, dtype=np.int32) < self.lengths[rows, None]
        return (out,)


def write(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4.9, 0.8, COUNT).clip(1, WIDTHS[-1]).astype(np.int32)
    size = int(lengths.sum()) + WIDTHS[-1]  # `pad` reads past the last row
    write_once(folder / "lengths.npy", lambda p: np.save(p, lengths))
    write_once(folder / "flat.npy", lambda p: np.save(p, rng.integers(1, 32_000, size, np.int32)))


def _padded_jaxfeed(folder: pathlib.Path) -> jf.Batches:
    return jf.from_arrays((Sequences(folder).column(),)).shuffle(0).repeat().bucket(WIDTHS, BATCH)


def _padded_limit(folder: pathlib.Path) -> Iterator[Any]:
    data = Sequences(folder)
    buckets = data.buckets()
    for seed in itertools.count():
        plan = [(w, rows[i]) for w, rows in buckets for i in peers.epoch(len(rows), BATCH, seed)]
        yield from (data.pad(*plan[i]) for i in np.random.default_rng(seed).permutation(len(plan)))


def _tf_ragged(data: Sequences) -> Any:
    import tensorflow as tf

    return tf.RaggedTensor.from_row_splits(data.column().values, data.offsets)


def _padded_tf_default(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices(_tf_ragged(Sequences(folder)))
    rows = rows.shuffle(COUNT).repeat().map(lambda row: (row,))
    bounds, sizes = [width + 1 for width in WIDTHS], [BATCH] * (len(WIDTHS) + 1)
    return peers.tf_run(
        rows.bucket_by_sequence_length(tf.size, bounds, sizes, pad_to_bucket_boundary=True)
    )


def _padded_tf_gather(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    data = Sequences(folder)
    ragged, buckets = _tf_ragged(data), data.buckets()

    def order(width: int, rows: Any) -> Any:
        return peers.tf_index_batches(len(rows), BATCH).map(lambda i: (tf.gather(rows, i), width))

    def pad(rows: Any, width: Any) -> Any:
        return (tf.gather(ragged, rows).to_tensor(shape=tf.stack([BATCH, width])),)

    shares = [len(rows) / COUNT for _, rows in buckets]
    return peers.tf_run(
        tf.data.Dataset.sample_from_datasets([order(*b) for b in buckets], shares), pad
    )


def _padded_grain(folder: pathlib.Path) -> Any:
    import grain

    data = Sequences(folder)
    buckets = data.buckets()

    def batches(width: int, rows: Any) -> Any:
        order = (
            grain.MapDataset.range(len(rows)).shuffle(0).repeat().batch(BATCH, batch_fn=np.array)
        )
        return order.map(lambda index: data.pad(width, rows[index]))

    sizes = [len(rows) for _, rows in buckets]
    return peers.grain_unthreaded(grain.MapDataset.mix([batches(*b) for b in buckets], sizes))


def _packed_fields(batch: Any) -> tuple[Any, ...]:
    return batch["x"], batch["x_segment_ids"], batch["x_positions"]


def _packed_jaxfeed(folder: pathlib.Path) -> Iterator[Any]:
    rows = jf.from_arrays({"x": Sequences(folder).column()}).shuffle(0).repeat()
    return map(_packed_fields, rows.pack(ROW).batch(PACKED_BATCH))


def _packed_grain(folder: pathlib.Path, tuned: bool, processes: int = 0) -> Any:
    import grain

    rows = grain.MapDataset.source(Sequences(folder)).shuffle(0).repeat().map(lambda x: {"x": x})
    packed = grain.experimental.FirstFitPackIterDataset(
        peers.grain_unthreaded(rows) if tuned else rows.to_iter_dataset(),
        length_struct={"x": ROW},
        num_packing_bins=32,
    )
    batches = packed.batch(PACKED_BATCH).map(_packed_fields)
    return batches.mp_prefetch(grain.MultiprocessingOptions(processes, 4))


def _through_queue(
    folder: pathlib.Path, enqueue: Callable[[Any], object], dequeue: Callable[[], Any]
) -> Iterator[Any]:
    """Producer threads enqueue a row at a time, until the process ends."""
    data = Sequences(folder)

    def produce(first: int) -> None:
        for index in itertools.cycle(range(first, COUNT, PRODUCERS)):
            enqueue(data[index])

    for first in range(PRODUCERS):
        threading.Thread(target=produce, args=(first,), daemon=True).start()
    while True:
        yield (np.asarray(dequeue()),)


def _queue_jaxfeed(folder: pathlib.Path) -> Iterator[Any]:
    queue = jf.PaddingQueue(CAPACITY, jf.Spec((None,), np.int32))
    return _through_queue(folder, queue.enqueue, lambda: queue.dequeue_many(BATCH))


def _queue_tf(folder: pathlib.Path) -> Iterator[Any]:
    import tensorflow as tf

    queue = tf.queue.PaddingFIFOQueue(CAPACITY, [tf.int32], [[None]])
    return _through_queue(
        folder, lambda row: queue.enqueue([row]), lambda: queue.dequeue_many(BATCH)
    )


def _cell(
    library: str, setting: str, module: str, pipeline: Callable[..., Any], **options: Any
) -> Cell:
    return throughput(library, setting, module, functools.partial(pipeline, **options), padded=True)


WORKLOADS = {
    "padded": Workload(
        "shuffled sequences in five buckets, in batches of 64",
        "rows/s",
        [
            _cell("jaxfeed", "defaults", "jaxfeed", _padded_jaxfeed),
            _cell("limit", "NumPy, one thread", "numpy", _padded_limit),
            _cell("tf.data", "bucket_by_sequence_length", "tensorflow", _padded_tf_default),
            _cell(
                "tf.data", "permutation per bucket, batched gather", "tensorflow", _padded_tf_gather
            ),
            _cell(
                "Grain", "a dataset per bucket, NumPy padding, no threads", "grain", _padded_grain
            ),
        ],
        [Goal(1.5, "limit")],
        write,
    ),
    "packed": Workload(
        "the same sequences packed whole into rows of 2,048, with segment ids and positions",
        "rows/s",
        [
            _cell("jaxfeed", "defaults", "jaxfeed", _packed_jaxfeed),
            _cell("Grain", "first fit, defaults", "grain", _packed_grain, tuned=False),
            _cell("Grain", "first fit, no threads", "grain", _packed_grain, tuned=True),
            _cell(
                "Grain", "first fit, 2 processes", "grain", _packed_grain, tuned=True, processes=2
            ),
        ],
        [Goal(50, "Grain")],
        write,
    ),
    "queue": Workload(
        "four Python threads enqueue the sequences singly, and one takes padded batches of 64",
        "rows/s",
        [
            throughput("jaxfeed", "PaddingQueue", "jaxfeed", _queue_jaxfeed),
            throughput("TensorFlow", "PaddingFIFOQueue", "tensorflow", _queue_tf),
        ],
        [Goal(5, "TensorFlow")],
        write,
    ),
}
