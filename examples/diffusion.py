"""Trains a denoiser on latents in aspect buckets. The latents are computed and saved once.

The images lie in a folder, with their captions in `metadata.jsonl`. Each batch has one shape, and
its own size, so the step is compiled once for each bucket. It needs the `image` extra.
"""

import functools
import json
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import jaxfeed as jf

# Each bucket's height and width, and its batch size.
BUCKETS = {"square": ((64, 64), 16), "tall": ((96, 48), 8), "wide": ((48, 96), 8)}
PATCH = 8


def write_images(root: pathlib.Path) -> None:
    rng, lines = np.random.default_rng(0), []
    for number in range(120):
        width, height = rng.integers(50, 150, 2).tolist()
        Image.new("RGB", (width, height), (200, 40, 120)).save(root / f"{number}.jpg")
        lines.append(json.dumps({"file_name": f"{number}.jpg", "text": "a pink wall"}))
    (root / "metadata.jsonl").write_text("\n".join(lines))


def nearest_bucket(row: dict[str, Any], root: pathlib.Path) -> str:
    size = jf.image.info(row, field="file_name", root=root)  # from the header alone
    aspects = {name: height / width for name, ((height, width), _) in BUCKETS.items()}
    return min(aspects, key=lambda n: abs(np.log(aspects[n] * size["width"] / size["height"])))


def encoded(row: dict[str, Any], size: tuple[int, int], root: pathlib.Path) -> dict[str, Any]:
    """The mean of each patch stands in for an autoencoder."""
    pixels = jf.image.center_crop(row["file_name"], size, fraction=1, root=root)
    patches = pixels.reshape(size[0] // PATCH, PATCH, size[1] // PATCH, PATCH, 3)
    return {"latents": patches.mean((1, 3), np.float32) / 127.5 - 1, "text": row["text"]}


def save_latents(root: pathlib.Path, saved: pathlib.Path) -> int:
    """Returns how many were computed, which is none if they have been saved before."""
    rows, written = jf.read_jsonl(root / "metadata.jsonl"), 0
    buckets = np.array(list(rows.map(functools.partial(nearest_bucket, root=root))))
    for name, (size, _) in BUCKETS.items():
        latents = rows.select(buckets == name).map(functools.partial(encoded, size=size, root=root))
        written += latents.save(saved / name)
    return written


def make_batches(saved: pathlib.Path) -> jf.Batches:
    """Weights count batches, so these give every image the same chance."""
    parts, weights = {}, {}
    for name, (_, batch_size) in BUCKETS.items():
        rows = jf.load(saved / name)
        parts[name] = rows.shuffle(seed=0).repeat().batch(batch_size)
        weights[name] = len(rows) / batch_size
    return jf.mix(parts, weights)


def noised(batch: dict[str, jax.Array], key: jax.Array) -> dict[str, jax.Array]:
    noise = jax.random.normal(key, batch["latents"].shape)
    return {"noisy": batch["latents"] + noise, "noise": noise}


@jax.jit
def train(mean: jax.Array, noisy: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    def objective(mean: jax.Array) -> jax.Array:
        return ((noisy - mean - noise) ** 2).mean()

    loss, gradient = jax.value_and_grad(objective)(mean)
    return mean - 0.5 * gradient, loss


def main() -> None:
    with tempfile.TemporaryDirectory() as images, tempfile.TemporaryDirectory() as latents:
        write_images(root := pathlib.Path(images))
        saved, mean = pathlib.Path(latents), jnp.zeros(3)
        print(f"saved {save_latents(root, saved)} latents, and then {save_latents(root, saved)}")
        with jf.Infeed(make_batches(saved).take(21), on_device=noised, seed=0) as feed:
            print("shapes", [spec["noisy"].shape for spec in feed.specs])
            for batch in feed:
                mean, loss = train(mean, batch["noisy"], batch["noise"])  # "text" is on the host
                if feed.step % 10 == 1:
                    print(f"step {feed.step:>2}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
