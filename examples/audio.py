"""Learns the pitch of WAV clips of many lengths, in buckets, and evaluates on each clip once.

A manifest gives each clip's length, so that buckets are planned without opening the files.
"""

import csv
import pathlib
import tempfile
import wave
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfeed as jf

RATE, FRAME, PITCHES = 8000, 100, (400, 800, 1600)
WIDTHS, BATCH, TRAIN, TEST = (1000, 2000, 4000), 16, 128, 75


def write_clips(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    manifest: list[tuple[Any, ...]] = [("path", "samples", "label")]
    for i in range(TRAIN + TEST):
        samples, label = rng.integers(200, WIDTHS[-1]), i % len(PITCHES)
        tone = np.sin(2 * np.pi * PITCHES[label] / RATE * np.arange(samples))
        with wave.open(path := str(folder / f"{i}.wav"), "wb") as clip:
            clip.setparams((1, 2, RATE, 0, "NONE", ""))
            clip.writeframes((3000 * (tone + rng.normal(size=samples))).astype("<i2").tobytes())
        manifest.append((path, samples, label))
    with (folder / "clips.csv").open("w", newline="") as file:
        csv.writer(file).writerows(manifest)


def load(row: dict[str, Any]) -> dict[str, Any]:
    with wave.open(row["path"]) as clip:
        audio = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
    return {"audio": audio, "label": row["label"]}  # int16 is half as much to send as float32


def predict(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    frames = batch["audio"].reshape(len(batch["audio"]), -1, FRAME) / 32768
    real_frames = jnp.maximum(batch["audio_length"], 1) / FRAME  # a padding row has length 0
    return jnp.abs(jnp.fft.rfft(frames)).sum(1) / real_frames[:, None] @ weights


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def objective(weights: jax.Array) -> jax.Array:
        wanted = jax.nn.one_hot(batch["label"], len(PITCHES))
        return -(wanted * jax.nn.log_softmax(predict(weights, batch))).sum(1).mean()

    loss, gradient = jax.value_and_grad(objective)(weights)
    return weights - 0.05 * gradient, loss


@jax.jit
def evaluate(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    right = predict(weights, batch).argmax(1) == batch["label"]
    return jnp.stack([(right & batch["valid"]).sum(), batch["valid"].sum()])


def run(folder: pathlib.Path) -> None:
    write_clips(folder)
    clips = jf.read_csv(folder / "clips.csv").map(load, lengths_from="samples")

    weights = jnp.zeros((FRAME // 2 + 1, len(PITCHES)))
    rows = clips[:TRAIN].shuffle(seed=0).repeat(4)
    with jf.Infeed(rows.bucket(WIDTHS, batch_size=BATCH, lengths=True)) as feed:
        for batch in feed:
            weights, loss = train(weights, batch)  # compiled once for each width
            if feed.step % 10 == 1:
                print(f"step {feed.step:>2}  loss {loss:.3f}")

    # remainder="pad" fills the one short batch, and `valid` tells the clips from the filling.
    batches = clips[TRAIN:].bucket(WIDTHS, batch_size=BATCH, lengths=True, remainder="pad")
    with jf.Infeed(batches) as feed:
        right, seen = np.sum([evaluate(weights, batch) for batch in feed], axis=0)
    print(f"{right} of {seen} clips right")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(pathlib.Path(folder))


if __name__ == "__main__":
    main()
