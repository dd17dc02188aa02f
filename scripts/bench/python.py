"""A Python function on each row, which does nothing, so that only its wrapping is measured."""

import operator
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers
from bench.cells import PER_CPU_SECOND, Goal, Workload, throughput

_ROWS, _BATCH = 60_000, 256
_as_tuple = operator.itemgetter("image", "label")


class _Digits:
    def __init__(self) -> None:
        draw = np.random.default_rng(0).integers
        self.images, self.labels = draw(256, None, (_ROWS, 28, 28), "u1"), draw(10, None, _ROWS)

    def __len__(self) -> int:
        return _ROWS

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return {"image": self.images[index], "label": self.labels[index]}


def _unchanged(row: Any) -> Any:
    return row


def _jaxfeed(_: pathlib.Path) -> Iterator[Any]:
    rows = jf.from_arrays(_Digits()[:]).shuffle(0).repeat()
    return map(_as_tuple, rows.map(_unchanged).batch(_BATCH))


def _loop(_: pathlib.Path) -> Iterator[Any]:
    images, labels = _as_tuple(_Digits()[:])
    while True:
        for index in peers.epoch(_ROWS, _BATCH, 0):
            rows = [_unchanged({"image": images[i], "label": labels[i]}) for i in index.tolist()]
            yield np.stack([row["image"] for row in rows]), np.array([row["label"] for row in rows])


def _grain(_: pathlib.Path) -> Iterator[Any]:
    import grain

    rows = grain.MapDataset.source(_Digits()).shuffle(0).repeat().map(_unchanged)
    return map(_as_tuple, peers.grain_unthreaded(rows.batch(_BATCH)))


WORKLOADS = {
    "rows": Workload(
        "a function that returns its row, on shuffled dicts of a 28x28 image and a label",
        "rows/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", _jaxfeed),
            throughput("limit", "a bare loop with np.stack", "numpy", _loop),
            throughput("Grain", "no threads", "grain", _grain),
        ],
        [Goal(0.5, "limit", PER_CPU_SECOND)],
    )
}
