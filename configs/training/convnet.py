"""A small convolutional classifier, in plain JAX."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax


def init(key: jax.Array, width: int, layers: int, classes: int) -> list[jax.Array]:
    sizes = [3, *[width] * layers]
    shapes = [*((3, 3, a, b) for a, b in itertools.pairwise(sizes)), (width, classes)]
    return [
        jax.random.normal(own, shape) * math.sqrt(2 / math.prod(shape[:-1]))
        for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def loss(params: list[jax.Array], batch: dict[str, Any]) -> tuple[jax.Array, int]:
    """Returns the mean cross-entropy, and the number of images. An unknown label gives NaN."""
    *kernels, head = params
    x = batch["image"]
    for kernel in kernels:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout))
    logits = x.mean(axis=(1, 2)) @ head
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return jnp.mean(losses), len(x)
