"""Learns action chunks from a dataset in LeRobot's v3 layout, with no LeRobot import.

Steps lie in Parquet files, and many episodes share one MP4 file for each camera. `sliding` gives
each step its history and its next actions, and only the frames of those steps are decoded. It needs
the `video` extra.
"""

import json
import pathlib
import tempfile
from typing import Any

import av
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import jaxfeed as jf

CAMERA, FPS, SIDE = "observation.images.top", 30, 32
HISTORY, CHUNK, BATCH = [-1, 0], range(4), 16


def write_dataset(root: pathlib.Path, lengths: tuple[int, ...] = (30, 41, 25, 37)) -> None:
    """The camera sees a bar at a random height, and the action is that height."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    frame = np.concatenate([np.arange(length) for length in lengths])
    heights = np.random.default_rng(0).integers(SIDE // 4, size=len(frame))
    steps = {
        "episode_index": episode,
        "frame_index": frame,
        "timestamp": (frame / FPS).astype(np.float32),
        "action": pa.FixedSizeListArray.from_arrays(heights.astype(np.float32), 1),
    }
    episodes = {
        "episode_index": np.arange(len(lengths)),
        f"videos/{CAMERA}/chunk_index": [0] * len(lengths),
        f"videos/{CAMERA}/file_index": [0] * len(lengths),
        f"videos/{CAMERA}/from_timestamp": np.cumsum([0, *lengths[:-1]]) / FPS,
    }
    for folder, table in {"data": steps, "meta/episodes": episodes}.items():
        (root / folder / "chunk-000").mkdir(parents=True)
        parquet.write_table(pa.table(table), root / folder / "chunk-000/file-000.parquet")
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (root / "meta/info.json").write_text(json.dumps({"fps": FPS, "video_path": video_path}))
    (path := root / "videos" / CAMERA / "chunk-000/file-000.mp4").parent.mkdir(parents=True)
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264", FPS, {"g": "2"}, width=SIDE, height=SIDE)
        for height in heights:
            pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
            pixels[4 * height : 4 * height + 4] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))


def make_batches(root: pathlib.Path) -> jf.Batches:
    video_path = json.loads((root / "meta/info.json").read_text())["video_path"]
    names = [f"videos/{CAMERA}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
    table = jf.read_parquet(root / "meta/episodes", ["episode_index", *names])
    episodes = {int(row["episode_index"]): [row[name] for name in names] for row in table}

    def with_frames(row: dict[str, Any]) -> dict[str, Any]:
        chunk, file, start = episodes[int(row["episode_index"])]
        path = video_path.format(video_key=CAMERA, chunk_index=int(chunk), file_index=int(file))
        frames = jf.video.decode(path, seconds=start + row["timestamp"], root=root)
        return {"frames": frames, "action": row["action"], "action_valid": row["action_valid"]}

    steps = jf.read_parquet(root / "data", ["episode_index", "timestamp", "action"])
    runs = steps.sliding({"timestamp": HISTORY, "action": CHUNK}, by="episode_index", pad="edge")
    return runs.shuffle(seed=0).repeat(6).map(with_frames).batch(BATCH, remainder="drop")


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the new weights, and the error of the chunk's first action, which the frame shows."""

    def objective(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        brightness = batch["frames"][:, -1].mean((2, 3)) / 255
        errors = (brightness @ weights - batch["action"][..., 0]) ** 2
        return errors.mean(where=batch["action_valid"]), errors[:, 0].mean()

    gradient, loss = jax.grad(objective, has_aux=True)(weights)
    return weights - gradient, loss


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(root := pathlib.Path(folder))
        weights = jnp.zeros((SIDE, len(CHUNK)))
        with jf.Infeed(make_batches(root)) as feed:
            print("frames", feed.specs[0]["frames"].shape)
            for batch in feed:
                weights, loss = train(weights, batch)
                if feed.step % 12 == 1:
                    print(f"step {feed.step:>2}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
