"""The soak's data and plans. As a script, `plans.py FOLDER ADDRESS` serves the packed one."""

import gzip
import json
import pathlib
import random
import sys
from typing import Any

import numpy as np

import jaxfeed as jf


class PassingError(OSError):
    """A read that would work if it were tried again."""


def write(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    for shard in range(3):
        rng.integers(32_000, size=2_000_000, dtype=np.uint16).tofile(folder / f"{shard}.bin")
        texts = (rng.integers(1, 999, rng.integers(1, 120)).tolist() for _ in range(3000))
        lines = "".join(json.dumps({"x": text}) + "\n" for text in texts)
        (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def unreliable(rows: Any, chance: float) -> Any:
    def read(row: Any) -> Any:
        if random.random() < chance:
            raise PassingError("The disk did not answer.")
        return row

    return rows.map(read)


def _texts(folder: pathlib.Path, shard: int) -> jf.Dataset:
    return jf.read_jsonl(folder / f"{shard}.jsonl.gz", types={"x": "int32"}).shuffle(shard).repeat()


def tokens(folder: pathlib.Path, chance: float) -> jf.Batches:
    rows = jf.read_tokens(folder / "*.bin", dtype="uint16", length=1025, astype="int32")
    named: jf.Dataset = jf.zip({"x": rows})
    return named.shuffle(0).repeat().batch(64)


def packed(folder: pathlib.Path, chance: float) -> jf.Batches:
    rows = unreliable(jf.mix([_texts(folder, shard) for shard in range(3)], [5, 3, 2]), chance)
    found: jf.Batches = rows.filter(lambda row: row["x"][0] % 9).pack(256, window=256).batch(8)
    return found


def bucketed(folder: pathlib.Path, chance: float) -> jf.Batches:
    rows = _texts(folder, 0)
    noisy = unreliable(rows, chance).random_map(lambda r, rng: {"x": rng.permutation(r["x"])}, 0)
    found: jf.Batches = noisy.bucket([32, 64, 128], 16, window=256, lengths=True)
    return found


def cached(folder: pathlib.Path, chance: float) -> jf.Batches:
    rows = jf.read_jsonl(folder / "*.gz", types={"x": "int32"}).cache(folder / "cache")
    found: jf.Batches = unreliable(rows.shuffle(0).repeat(), chance).padded_batch(32, pad_to=128)
    return found


ALL = {make.__name__: make for make in (tokens, packed, bucketed, cached)}

if __name__ == "__main__":
    worker = jf.Worker(packed(pathlib.Path(sys.argv[1]), 0), sys.argv[2])
    print(worker.address, flush=True)
    worker.wait()
