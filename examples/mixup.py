"""Classifies JPEGs from TFRecord files, with mixup on the devices and without TensorFlow."""

import functools
import io
import pathlib
import struct
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import jaxfeed as jf

CLASSES, SIZE, BATCH, TRAIN, TEST = 3, 16, 32, 128, 50
FEATURES = {"image": jf.Spec((), bytes), "label": jf.Spec((), "int32")}


def field(number: int, value: bytes) -> bytes:
    """A protobuf field of less than 16 KiB."""
    return bytes([number << 3 | 2, len(value) & 127 | 128, len(value) >> 7]) + value


def with_crc(data: bytes) -> bytes:
    """The data, then TFRecord's masked CRC-32C of it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_examples(path: pathlib.Path, count: int) -> None:
    """Writes tf.train.Examples of noise that is tinted red, green or blue."""
    rng = np.random.default_rng(count)
    with path.open("wb") as file:
        for label in rng.integers(CLASSES, size=count):
            pixels = rng.integers(200, size=(24, 32, 3)) + 55 * np.eye(3)[label]
            Image.fromarray(pixels.astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
            lists = [(b"image", 1, jpeg.getvalue()), (b"label", 3, bytes([label]))]
            entries = [field(1, k) + field(2, field(kind, field(1, v))) for k, kind, v in lists]
            example = field(1, b"".join(field(1, entry) for entry in entries))
            file.write(with_crc(struct.pack("<Q", len(example))) + with_crc(example))


def normalise(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return batch | {"image": batch["image"] / 127.5 - 1}


def mixup(batch: dict[str, jax.Array], key: jax.Array) -> Any:
    """Blends each row with its neighbour. The key follows the step, so a resumed run agrees."""
    share = jax.random.beta(key, 0.4, 0.4)
    rows = normalise(batch) | {"label": jax.nn.one_hot(batch["label"], CLASSES)}
    return jax.tree.map(lambda x: share * x + (1 - share) * jnp.roll(x, 1, axis=0), rows)


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def objective(weights: jax.Array) -> jax.Array:
        logits = batch["image"].mean((1, 2)) @ weights
        return -(batch["label"] * jax.nn.log_softmax(logits)).sum(1).mean()

    loss, gradient = jax.value_and_grad(objective)(weights)
    return weights - 5 * gradient, loss


def run(folder: pathlib.Path) -> None:
    write_examples(folder / "train.tfrecord", TRAIN)
    write_examples(folder / "test.tfrecord", TEST)

    crop = functools.partial(jf.image.random_resized_crop, size=SIZE, flip=True)
    rows = jf.read_tfrecord(folder / "train.tfrecord", FEATURES).shuffle(seed=0).repeat(8)
    weights = jnp.zeros((3, CLASSES))
    with jf.Infeed(rows.random_map(crop, seed=1).batch(BATCH), on_device=mixup, seed=2) as feed:
        for batch in feed:
            weights, loss = train(weights, batch)
            if feed.step % 10 == 1:
                print(f"step {feed.step:>2}  loss {loss:.3f}")

    rows = jf.read_tfrecord(folder / "test.tfrecord", FEATURES)
    rows = rows.map(functools.partial(jf.image.center_crop, size=SIZE))
    right = seen = 0
    with jf.Infeed(rows.batch(BATCH, remainder="pad"), on_device=normalise) as feed:
        for batch in feed:
            guesses = (batch["image"].mean((1, 2)) @ weights).argmax(1)
            right += int(((guesses == batch["label"]) & batch["valid"]).sum())
            seen += int(batch["valid"].sum())
    print(f"{right} of {seen} images right")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(pathlib.Path(folder))


if __name__ == "__main__":
    main()
