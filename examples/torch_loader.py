"""Feeds JAX from an existing PyTorch DataLoader, and fits a line to its rows.

`Infeed` shards the loader's tensors and keeps batches ready on the devices. It cannot save the
loader's position: for that, give the dataset to `jf.from_source`.
"""

import jax
import jax.numpy as jnp
import torch
from torch.utils.data import DataLoader, TensorDataset

import jaxfeed as jf

ROWS, BATCH, EPOCHS = 200, 32, 3


def make_loader() -> DataLoader:
    torch.manual_seed(0)
    x = torch.randn(ROWS, 3)
    return DataLoader(
        TensorDataset(x, x @ torch.tensor([1.0, -2.0, 3.0])),
        batch_size=BATCH,
        shuffle=True,
        drop_last=True,  # a short batch might not divide among the devices
        num_workers=2,
        multiprocessing_context="spawn",  # forking a process that runs JAX can deadlock
        persistent_workers=True,
    )


@jax.jit
def train(weights: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
    return weights - 0.2 * gradient, loss


def main() -> None:
    loader, weights = make_loader(), jnp.zeros(3)
    for epoch in range(EPOCHS):
        with jf.Infeed(loader) as feed:  # one pass over the loader
            for x, y in feed:
                weights, loss = train(weights, x, y)
            print(f"epoch {epoch}  steps {feed.step}  loss {loss:.6f}")
    print("weights", *(f"{weight:.2f}" for weight in weights))


if __name__ == "__main__":
    main()
