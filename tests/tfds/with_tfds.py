"""Prepares a dataset with TensorFlow Datasets itself, in each format, and saves what that reads.

It is run as a program, with no network: `python with_tfds.py FOLDER`.
"""

import io
import pathlib
import pickle
import sys

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

FORMATS = ("tfrecord", "array_record", "parquet")
SPLITS = (
    *("train", "all", "test+train", "train[:33%]", "train[12.5%:87.5%]", "train[-10%:]"),
    *("train[3:-2]", "train[1shard]", "train[-1shard]", "train[1shard:]", "train[:2shard]"),
    *("train[10:50%]", "train[:4] + train[2:6]", "train[1_0:]"),
    *("train[:0]", "train[5]", "train[:]", "train[:99]", "train[:101%]", "all[:1]", "dev"),
)
F = tfds.features


def features():
    step = {
        "image": F.Image(shape=(4, 6, 3)),
        "depth": F.Tensor(shape=(None, None), dtype=np.uint16, encoding="zlib"),
        "action": F.Tensor(shape=(3,), dtype=np.float32),
        "count": np.int64,
        "order": F.Text(),
        "pair": F.Sequence(F.Tensor(shape=(2,), dtype=np.int32)),
        "views": F.Sequence(F.Image(shape=(2, 2, 3))),
    }
    return F.FeaturesDict(
        {
            "id": np.int64,
            "image/filename": F.Text(),
            "raw": F.Tensor(shape=(), dtype=np.str_),
            "label": F.ClassLabel(names=["a", "b", "c"]),
            "small": {"half": np.float16, "double": np.float64, "byte": np.uint8, "u": np.uint32},
            "hash": F.Tensor(shape=(None,), dtype=np.uint64),
            "wide": F.Tensor(shape=(2, None), dtype=np.int16),
            "maybe": F.Scalar(dtype=np.int32, optional=True),
            "packed": F.Tensor(shape=(None, 2), dtype=np.float64, encoding="bytes"),
            "zipped": F.Tensor(shape=(2, None), dtype=np.bool_, encoding="zlib"),
            "volume": F.Tensor(shape=(None, None, 2), dtype=np.int8, encoding="bytes"),
            "mask": F.LabeledImage(labels=3),
            "heights": F.Image(shape=(None, None, 1), dtype=np.float32),
            "video": F.Video(shape=(None, 4, 4, 3)),
            "samples": F.Audio(sample_rate=8000),
            "clip": F.Audio(file_format="wav", lazy_decode=True),
            "objects": F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(num_classes=9)}),
            "three": F.Sequence(np.int32, length=3),
            "words": F.Sequence(F.Sequence(F.Text())),
            "cube": F.Sequence(F.Sequence(F.Sequence(np.float32))),
            "pair": F.Translation(["en", "de"]),
            "many": F.TranslationVariableLanguages(["en", "de"]),
            "steps": F.Dataset(step),
        }
    )


def example(n):
    rng = np.random.default_rng(n)

    def ints(dtype, *shape):
        return rng.integers(0, 100, shape).astype(dtype)

    steps = [
        {
            "image": ints("u1", 4, 6, 3),
            "depth": ints("u2", 1 + n % 2, 3),
            "action": rng.normal(size=3).astype("f4"),
            "count": (-300) ** (t % 4),
            "order": "é" * t,
            "pair": ints("i4", 2, 2),
            "views": list(ints("u1", 1 + n % 3, 2, 2, 3)),
        }
        for t in range(1 + n % 7)
    ]
    return {
        "id": n,
        "image/filename": f"n°{n}.png",
        "raw": bytes([255, n]),
        "label": n % 3,
        "small": {"half": n / 4, "double": n / 8, "byte": 200, "u": 2**32 - 1},
        "hash": np.array([2**64 - 1 - n] * (n % 3), np.uint64),
        "wide": ints("i2", 2, 1 + n % 3),
        "maybe": n if n % 2 else None,
        "packed": rng.normal(size=(n % 4, 2)),
        "zipped": ints("i1", 2, 1 + n % 3) > 50,
        "volume": ints("i1", 1 + n % 2, 1 + n % 3, 2),
        "mask": ints("u1", 3, 2, 1) % 3,
        "heights": rng.normal(size=(2, 2, 1)).astype("f4"),
        "video": list(ints("u1", 1 + n % 3, 4, 4, 3)),
        "samples": ints("i8", 5 + n),
        "clip": io.BytesIO(b"RIFF" + bytes([n])),
        "objects": [{"box": F.BBox(0.0, 0.25, 0.5, 1.0), "kind": k} for k in range(n % 3)],
        "three": ints("i4", 3),
        "words": [[f"w{i}{j}" for j in range(1 + (i + n) % 3)] for i in range(1 + n % 4)],
        "cube": [[[n + 0.5] * (1 + j) for j in range(1 + i)] for i in range(1 + n % 3)],
        "pair": {"en": f"one {n}", "de": f"eins {n}"},
        "many": {"en": ["a", "b"], "de": "c"},
        "steps": steps,
    }


class Everything(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in ("usual", "other")]  # noqa: RUF012

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=features())

    def _split_generators(self, manager):
        return {
            "train": self._generate_examples(range(20)),
            "test": self._generate_examples(range(50, 55)),
        }

    def _generate_examples(self, numbers):
        return ((n, example(n)) for n in numbers)


def plain(value):
    if isinstance(value, tf.data.Dataset):
        return tf.nest.map_structure(lambda *each: np.array(each), *map(plain, value))
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, tf.RaggedTensor):
        return value.to_tensor().numpy()
    return np.array(value.numpy(), object if value.dtype == tf.string else None)


def main(folder):
    builders = [Everything(data_dir=folder / form, file_format=form) for form in FORMATS]
    for builder in builders:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
        )
    skip = tfds.decode.SkipDecoding()
    encoded = dict.fromkeys(("mask", "heights", "video", "clip"), skip)
    encoded["steps"] = {"image": skip, "views": skip}
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    rows = builders[0].as_dataset("train", decoders=encoded, read_config=in_order)
    only_id, ids = tfds.decode.PartialDecoding({"id": True}), {}
    for split in SPLITS:
        try:
            chosen = builders[0].as_dataset(split, decoders=only_id, read_config=in_order)
            chosen = tf.nest.flatten(chosen)[0]
            ids[split] = [int(row["id"]) for row in chosen]
        except (ValueError, NotImplementedError):
            ids[split] = None
    (folder / "read.pickle").write_bytes(pickle.dumps((list(map(plain, rows)), ids)))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
