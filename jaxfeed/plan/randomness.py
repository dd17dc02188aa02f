"""Stateless, keyed randomness. Every constant here decides the order of users' data: change none."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np

from jaxfeed.rows.spec import Array

_U64 = np.uint64
_GOLDEN = _U64(0x9E3779B97F4A7C15)
_FIRST = _U64(0xBF58476D1CE4E5B9)
_SECOND = _U64(0x94D049BB133111EB)
_HALF = _U64(32)

# A Feistel network over a handful of values is visibly uneven, so small ranges are sorted.
_LARGEST_SORTED = 256
_DOUBLE_ROUNDS = 4


def key(*parts: int | str) -> Array:
    """Returns a key for a purpose and its seeds, as a uint64 array with one entry."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.array([int.from_bytes(digest, "little")], _U64)


def fold(keys: Array, numbers: Array) -> Array:
    """Returns an independent key for each number: SplitMix64's output at that position."""
    mixed: Array = keys + (numbers.astype(_U64) + _U64(1)) * _GOLDEN
    mixed = (mixed ^ (mixed >> _U64(30))) * _FIRST
    mixed = (mixed ^ (mixed >> _U64(27))) * _SECOND
    mixed ^= mixed >> _U64(31)
    return mixed


def fold_epochs(base: Array, epochs: Array) -> Array:
    """Returns a key per row, or a single key if all rows are in one epoch."""
    return fold(base, epochs[:1] if (epochs == epochs[0]).all() else epochs)


def permute(index: Array, size: int, keys: Array) -> Array:
    """Returns where the permutation of `range(size)` named by each key sends each index.

    `keys` has an entry per index, or one for all. Memory does not depend on `size`.
    """
    if size <= _LARGEST_SORTED:
        distinct, which = np.unique(keys, return_inverse=True)
        orders = np.argsort(fold(distinct[:, None], np.arange(size)), axis=1, kind="stable")
        return orders[which, index]
    values = _feistel(index.astype(_U64), size, keys)
    while (outside := np.flatnonzero(values >= size)).size:  # cycle-walking
        values[outside] = _feistel(values[outside], size, keys[outside] if len(keys) > 1 else keys)
    return values.view(np.int64)


def _feistel(values: Array, size: int, keys: Array) -> Array:
    """Permutes a range that exceeds `size` by about its square root, so few values need a walk.

    The low half is a run of bits, mixed by xor. The high half has any size, and is mixed by
    modular addition.
    """
    bits = (size - 1).bit_length() // 2
    height = _U64(-(-size >> bits))
    shift, drop = _U64(bits), _U64(64 - bits)
    high, low = values >> shift, values & _U64((1 << bits) - 1)
    round_keys = fold(keys, np.arange(2 * _DOUBLE_ROUNDS)[:, None])
    noise, spare = np.empty_like(values), np.empty_like(values)

    def scramble(half: Array, round_key: Array) -> None:
        np.bitwise_xor(half, round_key, out=noise)
        np.multiply(noise, _FIRST, out=noise)
        np.bitwise_xor(noise, np.right_shift(noise, _HALF, out=spare), out=noise)
        np.multiply(noise, _SECOND, out=noise)

    for low_key, high_key in zip(round_keys[::2], round_keys[1::2], strict=True):
        scramble(high, low_key)
        low ^= np.right_shift(noise, drop, out=noise)
        scramble(low, high_key)
        noise >>= _HALF
        noise *= height
        high += np.right_shift(noise, _HALF, out=noise)
        np.minimum(high, np.subtract(high, height, out=spare), out=high)  # wraps unless too high
    high <<= shift
    high |= low
    return high


def generators(base: Array, epochs: Array, index: Array) -> Callable[[int], np.random.Generator]:
    """Returns a function from a row's number to its generator, valid until the next call.

    The row is in the Philox key and the counter starts at zero, so no two rows' streams overlap
    however much they draw. Resetting one generator costs a tenth of building another.
    """
    keys = np.stack([fold(base, epochs), index.astype(_U64)], axis=1)
    bits = np.random.Philox(key=0)
    generator, state = np.random.Generator(bits), bits.state

    def generator_of(row: int) -> np.random.Generator:
        state["state"]["key"] = keys[row]
        bits.state = state
        return generator

    return generator_of
