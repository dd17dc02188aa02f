"""Writes small datasets as TensorFlow Datasets lays them out."""

import itertools
import json
import zlib

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tests.formats import writing

FORMATS = ("tfrecord", "array_record", "parquet")


def feature(name, kind, content):
    return {"pythonClassName": f"tensorflow_datasets.core.features.some.{name}", kind: content}


def features(**members):
    return feature("FeaturesDict", "featuresDict", {"features": members})


def dimensions(shape):
    return {"dimensions": [str(-1 if size is None else size) for size in shape]}


def tensor(dtype, *shape, **options):
    return feature("Tensor", "tensor", {"dtype": dtype, "shape": dimensions(shape), **options})


def sequence(inner, length=-1):
    return feature("Sequence", "sequence", {"feature": inner, "length": str(length)})


TEXT, IMAGE = feature("Text", "text", {}), feature("Image", "image", {})


def prepared(folder, described, splits, form="tfrecord", shards=1, packed=True):
    """`splits` has each one's examples: records, or dicts of flat lists by the Example's names."""
    folder.mkdir(parents=True, exist_ok=True)
    info = {"name": "set", "fileFormat": form, "splits": []}
    for split, examples in splits.items():
        records = [e if type(e) is bytes else writing.example(e, packed=packed) for e in examples]
        edges = [round(len(records) * n / shards) for n in range(shards + 1)]
        info["splits"].append({"name": split, "shardLengths": list(map(str, np.diff(edges)))})
        for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
            path = folder / f"set-{split}.{form}-{shard:05}-of-{shards:05}"
            if form == "tfrecord":
                path.write_bytes(writing.framed(records[start:stop]))
            elif form == "array_record":
                writing.array_record(path, records[start:stop])
            else:
                table = pa.table({"data": pa.array(records[start:stop], pa.binary())})
                parquet.write_table(table, path, row_group_size=3)
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(described))
    return folder


def numbered(folder, count=20, form="tfrecord", shards=3):
    splits = {"train": range(count), "test": range(100, 106)}
    splits = {name: [{"id": [n]} for n in numbers] for name, numbers in splits.items()}
    return prepared(folder, features(id=tensor("int64")), splits, form, shards)


EPISODE = features(
    id=tensor("int64"),
    task=TEXT,
    tags=sequence(tensor("int32")),
    steps=sequence(
        features(
            action=tensor("float32", 2),
            count=tensor("int64"),
            seen=features(
                image=IMAGE,
                depth=tensor("uint16", None, None, encoding="zlib"),
                words=sequence(TEXT),
            ),
        )
    ),
)


def episode(number, steps, image_bytes=3):
    """Returns the Example of an episode."""
    times, width = range(steps), 1 + number % 2
    depths = (np.full((width, 2), number + t, "u2").tobytes() for t in times)
    return {
        "id": [number],
        "task": [b"task %d" % number],
        "tags": list(range(1 + number % 3)),
        "steps/action": [value for t in times for value in (float(number), t / 2)],
        "steps/count": [(-200) ** (t % 5) for t in times],
        "steps/seen/image": [bytes([number, t % 256]) + bytes(image_bytes + t % 3) for t in times],
        "steps/seen/depth/value": list(map(zlib.compress, depths)),
        "steps/seen/depth/shape": [width, 2] * steps,
        "steps/seen/words/ragged_flat_values": [b"%d" % t for t in times for _ in range(width)],
        "steps/seen/words/ragged_row_lengths_0": [width] * steps,
    }


def episodes(folder, lengths, form="tfrecord", shards=2, image_bytes=3, packed=True):
    examples = [episode(number, steps, image_bytes) for number, steps in enumerate(lengths)]
    return prepared(folder, EPISODE, {"train": examples}, form, shards, packed)
