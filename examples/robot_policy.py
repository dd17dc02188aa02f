"""Learns from RLDS episodes to steer towards a spot that a camera sees, and predicts action chunks.

Each training row is a run of consecutive steps. The runs of all episodes are shuffled together, and
only the steps of a run are decoded. Runs that reach past an episode's end are padded and masked.
"""

import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import made_up_tfds as tfds  # type: ignore[import-not-found]
import numpy as np

import jaxfeed as jf

SIDE, CHUNK, BATCH, STEPS, EPISODES = 12, 4, 64, 200, 100


def write_episodes(folder: pathlib.Path) -> None:
    """The demonstrations go a quarter of the remaining way at each step."""
    rng, axis = np.random.default_rng(0), np.linspace(-1, 1, SIDE)
    episodes = []
    for _ in range(EPISODES):
        goal, start = rng.uniform(-0.6, 0.6, 2), rng.uniform(-1, 1, 2)
        states = goal + (start - goal) * 0.75 ** np.arange(rng.integers(3, 10))[:, None]
        spot = 255 * np.outer(*np.exp(-8 * (axis - goal[:, None]) ** 2))
        images = [tfds.encoded(spot + rng.normal(0, 3, spot.shape), "PNG") for _ in states]
        episodes.append(
            {
                "task": [b"reach the light"],
                "steps/observation/image": images,
                "steps/observation/state": states.ravel(),
                "steps/action": (goal - states).ravel() / 4,
            }
        )
    observation = tfds.features(image=tfds.IMAGE, state=tfds.floats(2))
    steps = tfds.sequence(tfds.features(observation=observation, action=tfds.floats(2)))
    tfds.prepare(folder, tfds.features(task=tfds.TEXT, steps=steps), {"train": episodes})


def chunks(folder: pathlib.Path, split: str) -> jf.Dataset:
    def first_observation(run: dict[str, Any]) -> dict[str, Any]:
        seen = run["steps"]["observation"]
        return {
            "image": jf.image.decode(seen["image"][0], mode="L"),
            "state": seen["state"][0],
            "actions": run["steps"]["action"],
            "step_valid": run["step_valid"],
        }

    episodes = jf.read_tfds(folder, split, columns=["steps/observation", "steps/action"])
    return episodes.sliding(CHUNK, within="steps", pad=True).map(first_observation)


def squared_error(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the sum over the real steps, and their number. A padding row has none."""
    pixels = batch["image"].reshape(len(batch["image"]), -1) / 255
    predicted = jnp.concatenate([pixels, batch["state"]], 1) @ weights
    errors = ((predicted.reshape(-1, CHUNK, 2) - batch["actions"]) ** 2).sum(2)
    return (errors * batch["step_valid"]).sum(), batch["step_valid"].sum()


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.divide(*squared_error(w, batch)))(weights)
    return weights - 0.6 * gradient, loss


def run(folder: pathlib.Path) -> None:
    write_episodes(folder)
    weights = jnp.zeros((SIDE * SIDE + 2, 2 * CHUNK))
    batches = chunks(folder, "train[:90%]").shuffle(seed=0).repeat().batch(BATCH)
    with jf.Infeed(batches.take(STEPS)) as feed:
        for batch in feed:
            weights, loss = train(weights, batch)
            if feed.step % 50 == 1 or feed.step == STEPS:
                print(f"step {feed.step:>3}  loss {loss:.5f}")

    # The split is by episode, so no held-out step has been trained on.
    held_out, evaluate = chunks(folder, "train[90%:]"), jax.jit(squared_error)
    with jf.Infeed(held_out.batch(BATCH, remainder="pad")) as feed:
        error, actions = np.sum([evaluate(weights, batch) for batch in feed], axis=0)
    print(f"held out: {len(held_out)} runs, {actions:.0f} actions, loss {error / actions:.5f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(pathlib.Path(folder, "reach"))


if __name__ == "__main__":
    main()
