"""Writes a dataset as `tfds build` does, so that the examples need no download and no TFDS."""

import io
import json
import pathlib
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

IMAGE: Any = {"image": {}}
LABEL: Any = {"classLabel": {}}
TEXT: Any = {"text": {}}


def features(**members: Any) -> Any:
    return {"featuresDict": {"features": members}}


def sequence(feature: Any) -> Any:
    return {"sequence": {"feature": feature, "length": -1}}


def floats(*shape: int) -> Any:
    return {"tensor": {"dtype": "float32", "shape": {"dimensions": shape}}}


def encoded(pixels: Any, kind: str) -> bytes:
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def prepare(folder: pathlib.Path, described: Any, splits: dict[str, list[Any]]) -> None:
    """Each example is a dict of flat lists: of bytes, of floats, or of natural numbers."""
    (version := folder / "1.0.0").mkdir(parents=True)
    for split, examples in splits.items():
        table = pa.table({"data": list(map(_serialized, examples))})
        parquet.write_table(table, version / f"{folder.name}-{split}.parquet-00000-of-00001")
    lengths = [{"name": split, "shardLengths": [len(rows)]} for split, rows in splits.items()]
    info = {"name": folder.name, "fileFormat": "parquet", "splits": lengths}
    (version / "dataset_info.json").write_text(json.dumps(info))
    (version / "features.json").write_text(json.dumps(described))


def _serialized(example: dict[str, Any]) -> bytes:
    """Returns a `tf.train.Example`."""

    def varint(number: int) -> bytes:
        return (
            bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
        )

    def field(number: int, contents: bytes) -> bytes:
        return varint(number << 3 | 2) + varint(len(contents)) + contents

    def feature(values: Any) -> bytes:
        if isinstance(values[0], bytes):
            return field(1, b"".join(field(1, string) for string in values))
        if isinstance(values[0], int):
            return field(3, field(1, b"".join(map(varint, values))))
        return field(2, field(1, np.asarray(values, "<f4").tobytes()))

    entries = (field(1, name.encode()) + field(2, feature(v)) for name, v in example.items())
    return field(1, b"".join(field(1, entry) for entry in entries))
