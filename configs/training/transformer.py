"""A small decoder-only transformer, in plain JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax


def init(
    key: jax.Array, width: int, layers: int, heads: int, vocabulary: int = 256
) -> dict[str, Any]:
    keys = iter(jax.random.split(key, 2 + 4 * layers))

    def weights(fan_in: int, *shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape) / math.sqrt(fan_in)

    def block() -> dict[str, jax.Array]:
        return {
            "qkv": weights(width, width, 3, heads, width // heads),
            "merge": weights(4 * width, heads, width // heads, width),
            "up": weights(width, width, 4 * width),
            "down": weights(16 * width, 4 * width, width),
        }

    return {
        "embed": weights(1, vocabulary, width),
        "blocks": [block() for _ in range(layers)],
        "unembed": weights(64 * width, width, vocabulary),
    }


def loss(params: dict[str, Any], batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the mean cross-entropy of each next token, and the number of tokens predicted.

    Attention and prediction stay within one example, and padding counts for nothing.
    """
    tokens, segments = batch["tokens"].astype(jnp.int32), _segments(batch)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    counted = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
    together = segments[:, None, :-1, None] == segments[:, None, None, :-1]
    x = params["embed"][inputs]
    for block in params["blocks"]:
        x = x + _attention(block, _normalise(x), together)
        x = x + jax.nn.relu(_normalise(x) @ block["up"]) @ block["down"]
    logits = _normalise(x) @ params["unembed"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return (losses * counted).sum() / jnp.maximum(counted.sum(), 1), counted.sum()


def _segments(batch: dict[str, jax.Array]) -> jax.Array:
    """Numbers each example in a row from 1, with 0 for padding."""
    rows, width = batch["tokens"].shape
    if "tokens_length" in batch:
        return (jnp.arange(width) < batch["tokens_length"][:, None]).astype(jnp.int32)
    return batch.get("tokens_segment_ids", jnp.ones((rows, width), jnp.int32))


def _normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _attention(block: dict[str, jax.Array], x: jax.Array, together: jax.Array) -> jax.Array:
    """Causal attention that tells positions apart by a linear penalty on distance (ALiBi)."""
    query, key, value = jnp.einsum("btd,dnhk->nbhtk", x, block["qkv"])
    _, heads, length, size = query.shape
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    slopes = 2.0 ** (-8.0 * jnp.arange(heads) / heads)
    scores = query @ key.mT * size**-0.5 - slopes[:, None, None] * distance
    mixed = jax.nn.softmax(jnp.where(together & (distance >= 0), scores, -1e9)) @ value
    return jnp.einsum("bhtk,hkd->btd", mixed, block["merge"])
