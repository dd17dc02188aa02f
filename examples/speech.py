"""Streams utterances in buckets and lanes, cut from long recordings by a manifest.

The manifest is in NeMo's layout, in shards. Its durations plan the buckets, so a host reads only
its own lanes' shards, and decodes only the seconds that it needs. It needs the `audio` extra.
"""

import json
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import soundfile

import jaxfeed as jf

RATE, PITCHES = 8000, {"low": 200, "high": 1000}  # a word is a tone, in Hz
WIDTHS = [RATE // 2, RATE, 2 * RATE]
SAMPLES_IN_BATCH, LANES = 16 * RATE, 4


def write_corpus(root: pathlib.Path) -> None:
    rng, rate = np.random.default_rng(0), 16_000
    for shard in range(4):
        words, durations = rng.choice(list(PITCHES), 40), rng.uniform(0.2, 2, 40).round(2)
        pitch = np.repeat([PITCHES[word] for word in words], (durations * rate).round().astype(int))
        soundfile.write(root / f"{shard}.flac", np.sin(2 * np.pi * pitch.cumsum() / rate) / 2, rate)
        with open(root / f"manifest-{shard}.jsonl", "w") as manifest:
            for text, duration, end in zip(words, durations, durations.cumsum(), strict=True):
                times = {"offset": round(end - duration, 2), "duration": duration}
                line = {"audio_filepath": f"{shard}.flac", "text": text, **times}
                print(json.dumps(line), file=manifest)


def make_batches(root: pathlib.Path) -> jf.Batches:
    def measure(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"samples": round(row["duration"] * RATE)}

    def load(row: dict[str, Any]) -> dict[str, Any]:
        seconds = row["offset"], row["offset"] + row["samples"] / RATE
        audio = jf.audio.decode(row["audio_filepath"], RATE, seconds=seconds, root=root)
        return {"audio": audio, "is_high": row["text"] == "high"}

    rows = jf.read_jsonl(root / "manifest-*.jsonl", stream=True).shuffle(seed=0)
    rows = rows.map(measure).filter(lambda own: own["samples"] <= WIDTHS[-1], batched=True)
    return rows.map(load, lengths_from="samples").bucket(
        WIDTHS,
        max_tokens=SAMPLES_IN_BATCH,
        multiple_of=jax.device_count(),
        lengths=True,
        remainder="pad",
        lanes=LANES,
    )


@jax.jit
def recognised(batch: dict[str, jax.Array]) -> jax.Array:
    """Tells the tones apart by how often they cross zero. Returns how many are right, of all."""
    crossings = (batch["audio"][:, 1:] * batch["audio"][:, :-1] < 0).sum(1)
    is_high = crossings * RATE > 2 * 500 * batch["audio_length"]
    return jnp.stack([((is_high == batch["is_high"]) & batch["valid"]).sum(), batch["valid"].sum()])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(root := pathlib.Path(folder))
        with jf.Infeed(make_batches(root)) as feed:
            print("shapes", [spec["audio"].shape for spec in feed.specs])
            right, seen = np.sum([recognised(batch) for batch in feed], axis=0)
    print(f"{right} of {seen} utterances right")


if __name__ == "__main__":
    main()
