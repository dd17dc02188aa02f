"""Stateless, keyed random permutations and generators.

Every constant here decides the order of users' data: never change one.
"""

import hashlib
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from jaxfeed.rows.spec import Array

_U64 = np.uint64
GOLDEN = _U64(0x9E3779B97F4A7C15)
MULTIPLIER_1 = _U64(0xBF58476D1CE4E5B9)
MULTIPLIER_2 = _U64(0x94D049BB133111EB)
_HALF_BITS = _U64(32)

# A Feistel network is biased on small ranges, so those are permuted by sorting random keys.
_LARGEST_SORTED = 256
_ROUNDS = 8


def key(*parts: int | str) -> Array:
    """Hashes a purpose and its seeds into a key: a uint64 array with one entry."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.array([int.from_bytes(digest, "little")], _U64)


def fold(keys: Array, numbers: Array) -> Array:
    """Returns an independent key for each number: SplitMix64's output at that position."""
    mixed: Array = keys + (numbers.astype(_U64) + _U64(1)) * GOLDEN
    mixed ^= mixed >> _U64(30)
    mixed *= MULTIPLIER_1
    mixed ^= mixed >> _U64(27)
    mixed *= MULTIPLIER_2
    mixed ^= mixed >> _U64(31)
    return mixed


def fold_epochs(base: Array, epochs: Array) -> Array:
    """Returns a key per row, or a single key if all rows are in one epoch."""
    return fold(base, epochs[:1] if (epochs == epochs[0]).all() else epochs)


def permute(index: Array, size: int, keys: Array) -> Array:
    """Returns the image of each index under a keyed permutation of `range(size)`.

    `keys` has one entry for each index, or one for all. Memory use does not depend on `size`.
    """
    if size <= _LARGEST_SORTED:
        distinct, which = np.unique(keys, return_inverse=True)
        orders = np.argsort(fold(distinct[:, None], np.arange(size)), axis=1, kind="stable")
        return orders[which, index]
    network = _Feistel(size, keys, len(index))
    values = network.apply(index.astype(_U64))
    while (outside := np.flatnonzero(values >= size)).size:  # cycle-walking
        values[outside] = network.apply(values[outside], outside)
    return values.view(np.int64)


def permute_by_epoch(index: Array, size: int, base: Array, epochs: Array) -> Array | None:
    """Returns `permute` with `fold_epochs`, if a large mix has loaded the kernel."""
    kernels = sys.modules.get("jaxfeed.algorithms.order_kernels")
    if not hasattr(kernels, "locate") or not _LARGEST_SORTED < size < 2**63:
        return None
    bits = (size - 1).bit_length() // 2
    return cast(
        Array, cast(Any, kernels).permute(index, epochs, base, size, bits, -(-size >> bits))
    )


class _Feistel:
    """A Feistel network over a range that exceeds `size` by about its square root.

    The excess is small, so few values need cycle-walking. A value has two halves. The low half is a
    run of bits, mixed by xor in even rounds. The high half has any size, and is mixed by modular
    addition in odd rounds.
    """

    def __init__(self, size: int, keys: Array, count: int) -> None:
        self._bits = (size - 1).bit_length() // 2
        self._high_size = _U64(-(-size >> self._bits))
        self._keys = fold(keys, np.arange(_ROUNDS)[:, None])
        # If the halves are small, tables of the round functions give the same values faster.
        self._tables = None
        if len(keys) == 1 and (entries := max(int(self._high_size), 1 << self._bits)) <= count:
            self._tables = _scramble(np.arange(entries, dtype=_U64), self._keys)
            self._reduce(0, self._tables[::2])
            self._reduce(1, self._tables[1::2])

    def apply(self, values: Array, rows: Array | None = None) -> Array:
        """Permutes `values`, which belong to the given rows of the keys, or to all of them."""
        keys = self._keys if rows is None or self._keys.shape[1] == 1 else self._keys[:, rows]
        high, low = values >> _U64(self._bits), values & _U64((1 << self._bits) - 1)
        for number in range(0, _ROUNDS, 2):
            low ^= self._round(number, high, keys)
            high += self._round(number + 1, low, keys)
            # This is `high % high_size`: the difference wraps around if `high` is in range.
            np.minimum(high, high - self._high_size, out=high)
        high <<= _U64(self._bits)
        high |= low
        return high

    def _round(self, number: int, half: Array, keys: Array) -> Array:
        if self._tables is None:
            return self._reduce(number, _scramble(half, keys[number]))
        noise: Array = self._tables[number].take(half.view(np.int64))
        return noise

    def _reduce(self, number: int, noise: Array) -> Array:
        """Scales 64 random bits, in place, to the range of the half that this round changes."""
        if number % 2:
            noise >>= _HALF_BITS
            noise *= self._high_size
        noise >>= _HALF_BITS if number % 2 else _U64(64 - self._bits)
        return noise


def _scramble(half: Array, keys: Array) -> Array:
    noise: Array = half ^ keys
    noise *= MULTIPLIER_1
    noise ^= noise >> _HALF_BITS
    noise *= MULTIPLIER_2
    return noise


def generators(base: Array, epochs: Array, index: Array) -> Callable[[int], np.random.Generator]:
    """Returns a function that gives each row's generator, which is valid until the next call.

    The row's index is part of the Philox key and the counter starts at zero, so no two rows'
    streams overlap, however much they draw. One generator is reset for each row, which costs a
    tenth as much as building a new one.
    """
    keys = np.stack([fold(base, epochs), index.astype(_U64)], axis=1)
    bits = np.random.Philox(key=0)
    generator, state = np.random.Generator(bits), bits.state

    def generator_of(row: int) -> np.random.Generator:
        state["state"]["key"] = keys[row]
        bits.state = state
        return generator

    return generator_of
