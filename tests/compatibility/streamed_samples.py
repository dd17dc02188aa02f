"""The plans behind the stored states of the streaming readers, with and without lanes.

`python -m tests.compatibility.streamed_samples FOLDER` writes a set. One that has been released is
never changed. The shards are stored too, because state identifies them by their sizes.
"""

import gzip
import io
import json
import pathlib
import shutil
import sys
import tempfile

import pyarrow as pa
from pyarrow import parquet

import jaxfeed as jf
from jaxfeed.storage.compression import zstd
from tests.formats import writing
from tests.support import take
from tests.tfds import preparing

SHARDS, ROWS = 3, 90
FILLER = " " * 50_000  # so that a shard is read in several blocks
ID = {"id": jf.Spec((), "int64")}
READERS = {
    "txt.gz": lambda paths: jf.read_text(paths, stream=True).map(lambda line: {"id": int(line)}),
    "jsonl.zst": lambda paths: jf.read_jsonl(paths, ["id"], stream=True),
    "csv.gz": lambda paths: jf.read_csv(paths, ["id"], stream=True),
    "parquet": lambda paths: jf.read_parquet(paths, ["id"], stream=True),
    "arrow": lambda paths: jf.read_arrow(paths, ["id"], stream=True),
    "tfrecord": lambda paths: jf.read_tfrecord(paths, ID, stream=True),
    "array_record": lambda paths: jf.read_array_record(paths, ID, stream=True),
    "tar": lambda paths: jf.read_webdataset(paths, ["id"], stream=True).map(
        lambda row: {"id": int(row["id"])}
    ),
}
TFDS = ["tfds-tfrecord", "tfds-array_record", "tfds-parquet"]
NAMES = [*READERS, *TFDS]
LANES = [None, 2, 4]
STEPS = [11, 21, 40]


def plan(folder, name, lanes):
    if name in TFDS:
        rows = jf.read_tfds(folder / name, "train[5:]", ["id"], stream=True)
    else:
        rows = READERS[name](f"{folder}/*.{name}")
    rows = rows.shuffle(0, window=16, shards=2).repeat()
    # A named mix has a window for each batch, so that its position lies within the shards.
    return (rows if lanes else jf.mix({"all": rows}, {"all": 1})).batch(8, lanes=lanes)


def following(batches):
    return [batch["id"] for batch in take(batches, 6)]


def _write_shard(stem, ids):
    def write(suffix, data):
        stem.with_suffix(f".{suffix}").write_bytes(data)

    def lines(template, header=""):
        return (header + "".join(template.format(n, FILLER) + "\n" for n in ids)).encode()

    write("txt.gz", gzip.compress(lines("{}{}")))
    write("jsonl.zst", zstd.compress(lines('{{"id": {}, "filler": "{}"}}')))
    write("csv.gz", gzip.compress(lines("{},x{}x", "id,filler\n")))
    table = pa.table({"id": list(ids)})
    parquet.write_table(table, stem.with_suffix(".parquet"), row_group_size=25)
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 25)
    write("arrow", out.getvalue())
    write("tfrecord", writing.framed(records := list(map(_record, ids))))
    writing.array_record(stem.with_suffix(".array_record"), records, "group_size:1,uncompressed")
    members = ((f"{n}.id", b"%d%s" % (n, FILLER.encode())) for n in ids)
    write("tar", writing.tar(members))


def _record(n):
    return writing.example({"id": [n], "filler": [FILLER.encode()]})


def _states(folder, name, lanes):
    found = []
    for step in STEPS:
        with iter(plan(folder, name, lanes)) as batches:
            take(batches, step)
            found.append({"state": batches.get_state(), "following": following(batches)})
    return found


if __name__ == "__main__":
    stored = pathlib.Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        files = pathlib.Path(scratch)
        for shard in range(SHARDS):
            _write_shard(files / str(shard), range(shard * ROWS, (shard + 1) * ROWS))
        features = preparing.features(id=preparing.tensor("int64"))
        for name in TFDS:
            splits = {"train": list(map(_record, range(SHARDS * ROWS)))}
            preparing.prepared(files / name, features, splits, name.removeprefix("tfds-"), SHARDS)
        shutil.make_archive(stored / "shards", "xztar", files)
        states = {f"{n} {lanes}": _states(files, n, lanes) for n in NAMES for lanes in LANES}
    (stored / "streamed_states.json").write_text(json.dumps(states) + "\n")
