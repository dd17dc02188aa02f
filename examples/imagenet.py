"""Trains and evaluates a classifier on a TFDS dataset of JPEGs, as is usual for ImageNet.

Training takes random resized crops, with rare classes drawn as often as common ones. Evaluation
takes the centre of each image, exactly once. The pictures are made up: a class is a colour.
"""

import functools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import made_up_tfds as tfds  # type: ignore[import-not-found]
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfeed as jf

COLOURS = np.array([(190, 70, 70), (70, 190, 70), (70, 70, 190), (170, 170, 50)])
TRAIN, VALIDATION = (120, 48, 16, 8), (13, 13, 12, 12)  # images in each class
SIZE, BATCH, EPOCHS = 32, 32, 5


def write_images(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)

    def example(label: int) -> dict[str, list[bytes] | list[int]]:
        pixels = rng.normal(COLOURS[label], 40, (*rng.integers(40, 80, 2), 3))
        return {"image": [tfds.encoded(pixels, "JPEG")], "label": [label], "file_name": [b"x.jpg"]}

    splits = {
        name: list(map(example, rng.permutation(np.repeat(range(len(sizes)), sizes)).tolist()))
        for name, sizes in {"train": TRAIN, "validation": VALIDATION}.items()
    }
    described = tfds.features(image=tfds.IMAGE, label=tfds.LABEL, file_name=tfds.TEXT)
    tfds.prepare(folder, described, splits)


def training_batches(folder: pathlib.Path) -> jf.Batches:
    only_labels = jf.read_tfds(folder, "train", columns=["label"])
    labels = np.concatenate([batch["label"] for batch in only_labels.batch(4096)])
    crop = functools.partial(
        jf.image.random_resized_crop, size=SIZE, flip=True, interpolation="bicubic"
    )
    rows = jf.read_tfds(folder, "train", columns=["image", "label"])
    rows = rows.sample(1 / np.bincount(labels)[labels], seed=0)  # or, unbalanced, shuffle(seed=0)
    return rows.repeat(EPOCHS).random_map(crop, seed=0).batch(BATCH, remainder="drop")


def evaluation_batches(folder: pathlib.Path) -> jf.Batches:
    crop = functools.partial(jf.image.center_crop, size=SIZE, interpolation="bicubic")
    rows = jf.read_tfds(folder, "validation", columns=["image", "label"])
    return rows.map(crop).batch(BATCH, remainder="pad")  # adds `valid`


def predict(weights: jax.Array, images: jax.Array) -> jax.Array:
    return ((images - 127.5) / 64).mean((1, 2)) @ weights  # uint8 is a quarter as much to send


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def objective(weights: jax.Array) -> jax.Array:
        wanted = jax.nn.one_hot(batch["label"], len(COLOURS))
        return -(wanted * jax.nn.log_softmax(predict(weights, batch["image"]))).sum(1).mean()

    loss, gradient = jax.value_and_grad(objective)(weights)
    return weights - gradient, loss


@jax.jit
def evaluate(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    right = predict(weights, batch["image"]).argmax(1) == batch["label"]
    return jnp.stack([(right & batch["valid"]).sum(), batch["valid"].sum()])


def run(folder: pathlib.Path) -> None:
    write_images(folder)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec("data"))

    weights = jnp.zeros((3, len(COLOURS)))
    with jf.Infeed(training_batches(folder), sharding) as feed:
        for batch in feed:
            weights, loss = train(weights, batch)
            if feed.step % 10 in (0, 1):
                print(f"step {feed.step:>2}  loss {loss:.3f}")

    with jf.Infeed(evaluation_batches(folder), sharding) as feed:
        right, seen = np.sum([np.asarray(evaluate(weights, batch)) for batch in feed], axis=0)
    print(f"{right} of {seen} images right")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(pathlib.Path(folder, "colours"))


if __name__ == "__main__":
    main()
