"""Learns to tell vowels apart from clips of many lengths, in buckets, and evaluates each clip once.

The clips are FLAC files at several sample rates, in a WebDataset tar. Their headers give their
lengths, so buckets are planned without decoding them. It needs the `audio` extra.
"""

import functools
import io
import pathlib
import tarfile
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import soundfile

import jaxfeed as jf

FORMANTS = ((300, 2300), (750, 1200), (320, 850))  # of "ee", "ah" and "oo", in Hz
RATE, FRAME = 8000, 100
WIDTHS, BATCH, TRAIN, TEST = (1000, 2000, 4000), 16, 128, 75


def vowel(label: int, rng: np.random.Generator) -> bytes:
    """Returns a FLAC file of a voice's harmonics, which are loudest near the vowel's formants."""
    rate = int(rng.choice([16_000, 22_050, 44_100]))
    time = np.arange(int(rate * rng.uniform(0.05, 0.99 * WIDTHS[-1] / RATE))) / rate
    harmonics = rng.uniform(90, 160) * np.arange(1, 28)[:, None]
    loudness = sum(np.exp(-(((harmonics - peak) / 150) ** 2)) for peak in FORMANTS[label])
    voice = (loudness * np.sin(2 * np.pi * harmonics * time)).sum(0)
    samples = 0.08 * voice + rng.normal(0, 0.02, len(time))
    soundfile.write(file := io.BytesIO(), samples, rate, format="FLAC")
    return file.getvalue()


def write_clips(path: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    with tarfile.open(path, "w") as tar:
        for number in range(TRAIN + TEST):
            label = number % len(FORMANTS)
            for suffix, data in (("flac", vowel(label, rng)), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{number:04}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def load(row: dict[str, Any]) -> dict[str, Any]:
    return {"audio": jf.audio.decode(row["flac"], RATE), "label": np.int32(int(row["cls"]))}


def predict(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    frames = batch["audio"].reshape(len(batch["audio"]), -1, FRAME)
    real_frames = jnp.maximum(batch["audio_length"], 1) / FRAME  # a padding row has length 0
    return jnp.abs(jnp.fft.rfft(frames)).sum(1) / real_frames[:, None] @ weights


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def objective(weights: jax.Array) -> jax.Array:
        wanted = jax.nn.one_hot(batch["label"], len(FORMANTS))
        return -(wanted * jax.nn.log_softmax(predict(weights, batch))).sum(1).mean()

    loss, gradient = jax.value_and_grad(objective)(weights)
    return weights - 0.05 * gradient, loss


@jax.jit
def evaluate(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    right = predict(weights, batch).argmax(1) == batch["label"]
    return jnp.stack([(right & batch["valid"]).sum(), batch["valid"].sum()])


def run(folder: pathlib.Path) -> None:
    write_clips(path := folder / "vowels.tar")
    measure = functools.partial(jf.audio.length, rate=RATE, field="flac")  # adds "samples"
    clips = jf.read_webdataset(path).map(measure).map(load, lengths_from="samples")

    weights = jnp.zeros((FRAME // 2 + 1, len(FORMANTS)))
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
