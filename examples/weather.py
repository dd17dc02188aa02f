"""Learns to forecast the next hour from the last two, from a Zarr array that stays on disk.

Each example is a run of consecutive hours. The last days are held out before the runs are made, so
that no run crosses from the training data into them.
"""

import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import zarr

import jaxfeed as jf

HOURS, HELD_OUT, GRID, CHUNK_HOURS = 960, 96, (16, 32), 24
HISTORY, BATCH = 2, 32


def write_archive(path: pathlib.Path) -> None:
    """The wind moves temperatures one cell east in an hour, and they fade into new noise."""
    rng = np.random.default_rng(0)
    fields = rng.normal(size=(HOURS, *GRID)).astype(np.float32)
    for hour in range(1, HOURS):
        fields[hour] = 0.95 * np.roll(fields[hour - 1], 1, axis=1) + 0.3 * fields[hour]
    zarr.create_array(path, data=fields, chunks=(CHUNK_HOURS, *GRID))


def squared_errors(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """Forecasts each cell from itself and its neighbours to the west and the east."""
    past, future = batch["temperature"][:, :HISTORY], batch["temperature"][:, HISTORY]
    around = jnp.stack([jnp.roll(past, shift, axis=-1) for shift in (1, 0, -1)])
    return ((jnp.einsum("st,sbtyx->byx", weights, around) - future) ** 2).mean((1, 2))


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: squared_errors(w, batch).mean())(weights)
    return weights - 0.3 * gradient, loss


@jax.jit
def evaluate(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    errors = jnp.where(batch["valid"], squared_errors(weights, batch), 0)
    return jnp.stack([errors.sum(), batch["valid"].sum()])


def run(archive: Any) -> None:
    hours = jf.from_arrays({"temperature": archive}, lazy=True)

    # block= keeps the shuffle to a few chunks at a time, so that they are not fetched for each run.
    runs = hours[:-HELD_OUT].sliding(HISTORY + 1).shuffle(seed=0, block=CHUNK_HOURS)
    weights = jnp.zeros((3, HISTORY))
    with jf.Infeed(runs.repeat(3).batch(BATCH, remainder="drop")) as feed:
        for batch in feed:
            weights, loss = train(weights, batch)
            if feed.step % 20 == 1:
                print(f"step {feed.step:>2}  loss {loss:.3f}")

    held_out = hours[-HELD_OUT:].sliding(HISTORY + 1)
    with jf.Infeed(held_out.batch(BATCH, remainder="pad")) as feed:
        error, seen = np.sum([evaluate(weights, batch) for batch in feed], axis=0)
    print(f"mean squared error {error / seen:.3f} on {seen:.0f} forecasts")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_archive(path := pathlib.Path(folder, "temperature.zarr"))
        run(zarr.open_array(path, mode="r"))


if __name__ == "__main__":
    main()
