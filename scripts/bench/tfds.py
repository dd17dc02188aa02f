"""Datasets as TensorFlow Datasets prepares them: ImageNet-style images, and RLDS episodes.

The peers read the shards with `tf.data` alone, which is no slower than through TFDS.
"""

import dataclasses
import functools
import itertools
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import images, peers
from bench.cells import Goal, Workload, throughput, write_once

SHARDS, SIZE, IMAGE_BATCH = 8, 224, 64
EPISODES, FRAME, STATE, ACTION, RUN, RUN_BATCH = 400, 64, 16, 7, 8, 64
_SCALE, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_DECODE = functools.partial(jf.image.decode, field="steps/image")
_SHUFFLE_BUFFER = 10_000  # runs: a quarter of them, where jaxfeed shuffles all


def _tensor(dtype: str, *shape: int) -> Any:
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": shape}}}


def _features(**members: Any) -> Any:
    return {"featuresDict": {"features": members}}


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, contents: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(contents)) + contents


def _record(example: Any) -> bytes:
    """Frames a dict of arrays as a `tf.train.Example`."""
    from jaxfeed.readers.scan_kernels import masked_crc

    def feature(values: Any) -> bytes:
        if values.dtype.kind == "O":
            return _field(1, b"".join(_field(1, string) for string in values))
        if values.dtype.kind == "f":
            return _field(2, _field(1, values.astype("<f4").tobytes()))
        return _field(3, _field(1, b"".join(map(_varint, values.tolist()))))

    entries = (_field(1, name.encode()) + _field(2, feature(v)) for name, v in example.items())
    record = _field(1, b"".join(_field(1, entry) for entry in entries))
    parts = len(record).to_bytes(8, "little"), record
    return b"".join(p + masked_crc(np.frombuffer(p, "u1")).to_bytes(4, "little") for p in parts)


def _prepare(folder: pathlib.Path, features: Any, examples: Iterator[Any], count: int) -> None:
    folder.mkdir(exist_ok=True)
    for shard in range(SHARDS):
        records = map(_record, itertools.islice(examples, count // SHARDS))
        (folder / f"set-train.tfrecord-{shard:05}-of-{SHARDS:05}").write_bytes(b"".join(records))
    info = {
        "name": "set",
        "splits": [{"name": "train", "shardLengths": [count // SHARDS] * SHARDS}],
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(features))


def _photos(folder: pathlib.Path) -> list[pathlib.Path]:
    images.WORKLOADS["jpeg"].prepare(folder)
    return sorted((folder / "photos").iterdir())


def _write_images(folder: pathlib.Path) -> None:
    paths, features = _photos(folder), _features(image={"image": {}}, label={"classLabel": {}})
    examples = (
        {"image": np.array([path.read_bytes()], object), "label": np.array([number % 1000])}
        for number, path in enumerate(paths)
    )
    write_once(folder / "tfds-images", lambda to: _prepare(to, features, examples, len(paths)))
    jf.read_tfds(folder / "tfds-images")  # the index is built once, and is not what is measured


def _write_episodes(folder: pathlib.Path) -> None:
    import simplejpeg

    paths, rng = _photos(folder), np.random.default_rng(0)

    def episodes() -> Iterator[Any]:
        """The camera pans across a photograph."""
        for path, steps in zip(paths, rng.integers(50, 150, EPISODES).tolist(), strict=False):
            photo = simplejpeg.decode_jpeg(path.read_bytes())[::2, ::2]
            frames = (photo[t // 2 :, t:][:FRAME, :FRAME].copy() for t in range(steps))
            yield {
                "steps/image": np.array([simplejpeg.encode_jpeg(f, 90) for f in frames], object),
                "steps/state": rng.normal(size=(steps, STATE)),
                "steps/action": rng.normal(size=(steps, ACTION)),
            }

    step = _features(
        image={"image": {}}, state=_tensor("float32", STATE), action=_tensor("float32", ACTION)
    )
    features = _features(steps={"sequence": {"feature": step, "length": -1}})
    write_once(folder / "tfds-episodes", lambda to: _prepare(to, features, episodes(), EPISODES))
    jf.read_tfds(folder / "tfds-episodes").sliding(RUN, within="steps")


def _jaxfeed_images(folder: pathlib.Path) -> jf.Batches:
    def augment(row: Any, rng: np.random.Generator) -> tuple[Any, ...]:
        image = jf.image.random_resized_crop(
            row["image"], rng, SIZE, scale=_SCALE, ratio=_RATIO, flip=True, interpolation="bicubic"
        )
        return image, row["label"]

    rows = jf.read_tfds(folder / "tfds-images").shuffle(0).repeat()
    return rows.random_map(augment, seed=0).batch(IMAGE_BATCH)


def _tf_records(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    shards = tf.data.Dataset.list_files(str(folder / "*.tfrecord-*"), seed=0).repeat()
    return shards.interleave(tf.data.TFRecordDataset, SHARDS, num_parallel_calls=tf.data.AUTOTUNE)


def _tf_images(folder: pathlib.Path, antialias: bool, fast: bool) -> Any:
    import tensorflow as tf

    kinds = {"image": tf.string, "label": tf.int64}
    lists = {name: tf.io.FixedLenFeature((), kind) for name, kind in kinds.items()}
    options = {"fancy_upscaling": False, "dct_method": "INTEGER_FAST"} if fast else {}

    def load(record: Any) -> Any:
        row = tf.io.parse_single_example(record, lists)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(row["image"]),
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=_RATIO,
            area_range=_SCALE,
            use_image_if_no_bounding_boxes=True,
        )
        box = tf.concat([corner[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(row["image"], box, 3, **options)
        image = tf.image.resize(image, (SIZE, SIZE), "bicubic", antialias=antialias)
        image = tf.saturate_cast(image, tf.uint8)
        return tf.image.random_flip_left_right(image), row["label"]

    rows = _tf_records(folder / "tfds-images").shuffle(images.FILES)
    return peers.tf_run(rows.map(load, tf.data.AUTOTUNE).batch(IMAGE_BATCH))


def _decoded_once(folder: pathlib.Path) -> jf.Dataset:
    episodes = jf.read_tfds(folder / "tfds-episodes")
    return episodes.map(_DECODE, version=1).cache(folder / "tfds-decoded")


def _write_decoded(folder: pathlib.Path) -> None:
    _write_episodes(folder)
    _decoded_once(folder)


def _jaxfeed_runs(folder: pathlib.Path, decodes: bool, caches: bool = False) -> Any:
    episodes = _decoded_once(folder) if caches else jf.read_tfds(folder / "tfds-episodes")
    runs = episodes.sliding(RUN, within="steps").shuffle(0).repeat()
    if decodes and not caches:
        runs = runs.map(_DECODE)
    steps = (batch["steps"] for batch in runs.batch(RUN_BATCH))
    return ((step["action"], step["state"], step["image"]) for step in steps)


def _tf_runs(folder: pathlib.Path, decodes: bool, how: str) -> Any:
    import tensorflow as tf

    shapes = {"action": (ACTION,), "state": (STATE,), "image": ()}
    lists = {
        f"steps/{name}": tf.io.FixedLenSequenceFeature(
            shape, tf.float32 if shape else tf.string, allow_missing=True
        )
        for name, shape in shapes.items()
    }

    def decoded(action: Any, state: Any, files: Any) -> Any:
        decode = functools.partial(tf.io.decode_jpeg, channels=3)
        return action, state, tf.map_fn(decode, files, fn_output_signature=tf.uint8)

    def parsed(record: Any) -> Any:
        steps = tuple(map(tf.io.parse_single_example(record, lists).get, lists))
        return decoded(*steps) if how == "decode first" else steps

    def gathered(record: Any) -> Any:
        steps = parsed(record)
        places = tf.range(tf.shape(steps[0])[0] - RUN + 1)[:, None] + tf.range(RUN)
        return tuple(tf.gather(each, places) for each in steps)

    def windowed(record: Any) -> Any:
        windows = tf.data.Dataset.from_tensor_slices(parsed(record)).window(RUN, 1, 1, True)
        return windows.flat_map(lambda *run: tf.data.Dataset.zip(run).batch(RUN))

    records = _tf_records(folder / "tfds-episodes")
    if how == "window":
        runs = records.flat_map(windowed)
    else:
        runs = records.map(gathered, tf.data.AUTOTUNE).unbatch()
    runs = runs.shuffle(_SHUFFLE_BUFFER)
    if decodes and how != "decode first":
        runs = runs.map(decoded, tf.data.AUTOTUNE)
    return peers.tf_run(runs.batch(RUN_BATCH))


def _tf(setting: str, pipeline: Any, **options: Any) -> Any:
    cell = throughput("tf.data", setting, "tensorflow", functools.partial(pipeline, **options))
    return dataclasses.replace(cell, listens=True)  # so that TensorFlow has no network


def _runs(summary: str, decodes: bool, *peers_ways: str) -> Workload:
    ours = functools.partial(_jaxfeed_runs, decodes=decodes)
    cached = functools.partial(ours, caches=True)
    return Workload(
        f"Shuffled runs of {RUN} steps of RLDS episodes, with {FRAME}x{FRAME} JPEGs {summary}, in "
        f"batches of {RUN_BATCH}",
        "runs/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", ours),
            *[throughput("jaxfeed", "decoded beforehand, by cache", "jaxfeed", cached)] * decodes,
            *(_tf(how, _tf_runs, decodes=decodes, how=how) for how in peers_ways),
        ],
        [Goal(2, "tf.data")],
        _write_decoded if decodes else _write_episodes,
    )


WORKLOADS = {
    "tfds_images": Workload(
        "TFDS JPEGs of 500x375, randomly cropped, resized bicubically to 224 and flipped, in "
        "batches of 64",
        "images/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", _jaxfeed_images),
            _tf("fused crop, antialiased", _tf_images, antialias=True, fast=False),
            _tf("fused crop, fast DCT, no antialiasing", _tf_images, antialias=False, fast=True),
        ],
        [Goal(1.3, "tf.data")],
        _write_images,
    ),
    "rlds": _runs("left encoded", False, "window", "gather"),
    "rlds_decoded": _runs("decoded", True, "gather", "decode first"),
}
