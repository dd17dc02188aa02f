"""Compiled twins of the permutation and the mix, which give the same values with far fewer calls.

They serve plans of very many parts. Import this lazily: Numba is slow to load.
"""

import numpy as np

from jaxfeed.algorithms.randomness import GOLDEN, MULTIPLIER_1, MULTIPLIER_2
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

_U64 = np.uint64


@compiled
def _fold(key: np.uint64, number: int) -> np.uint64:
    mixed = key + (_U64(number) + _U64(1)) * GOLDEN
    mixed = (mixed ^ (mixed >> _U64(30))) * MULTIPLIER_1
    mixed = (mixed ^ (mixed >> _U64(27))) * MULTIPLIER_2
    return mixed ^ (mixed >> _U64(31))


@compiled
def _scramble(half: np.uint64, key: np.uint64) -> np.uint64:
    noise = (half ^ key) * MULTIPLIER_1
    return (noise ^ (noise >> _U64(32))) * MULTIPLIER_2


@compiled
def permute(
    index: Array, epochs: Array, base: Array, size: int, bits: int, high_size: int
) -> Array:
    """`randomness.permute` with the keys of `fold_epochs`, for a size that takes the network."""
    out, keys, epoch = np.empty(len(index), np.int64), np.empty(8, _U64), 0
    shift, modulus = _U64(bits), _U64(high_size)
    for row in range(len(index)):
        if row == 0 or epochs[row] != epoch:
            epoch = epochs[row]
            for number in range(8):
                keys[number] = _fold(_fold(base[0], epoch), number)
        value = _U64(index[row])
        while True:
            high, low = value >> shift, value & ((_U64(1) << shift) - _U64(1))
            for number in range(0, 8, 2):
                low ^= _scramble(high, keys[number]) >> (_U64(64) - shift)
                high += ((_scramble(low, keys[number + 1]) >> _U64(32)) * modulus) >> _U64(32)
                high = min(high, high - modulus)
            value = (high << shift) | low
            if value < _U64(size):
                break
        out[row] = value
    return out


@compiled
def _counts(quotas: Array, period: int, position: int, out: Array) -> None:
    periods, left, unassigned = position // period, position % period, period
    for part in range(len(quotas)):
        taken, share = 0, left * quotas[part] + unassigned // 2
        if quotas[part] != 0 and share >= unassigned:
            taken = share // unassigned
        out[part] = periods * quotas[part] + taken
        left, unassigned = left - taken, unassigned - quotas[part]


@compiled
def locate(positions: Array, quotas: Array, block_size: int, key: Array) -> tuple[Array, Array]:
    """`mixing.Phase.locate`. It is quickest if the positions rise."""
    parts, rows = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    before, after, period = np.empty_like(quotas), np.empty_like(quotas), quotas.sum()
    listed, noise = np.empty(block_size, np.int64), np.empty(block_size, _U64)
    part_in, row_in = np.empty(block_size, np.int64), np.empty(block_size, np.int64)
    start = stop = -1
    for number, position in enumerate(positions):
        if not start <= position < stop:
            start = position - position % period % block_size
            if start == stop:
                before, after = after, before
            else:
                _counts(quotas, period, start, before)
            stop = start + min(block_size, period - start % period)
            _counts(quotas, period, stop, after)
            size = 0
            for part in range(len(quotas)):
                for _ in range(after[part] - before[part]):
                    listed[size], noise[size] = part, _fold(key[0], start + size)
                    size += 1
            for entry in range(size):
                slot = 0
                for other in range(size):
                    slot += noise[other] < noise[entry]
                part_in[slot] = listed[entry]
            for slot in range(size):
                row_in[slot] = before[part_in[slot]]
                before[part_in[slot]] += 1
        parts[number], rows[number] = part_in[position - start], row_in[position - start]
    return parts, rows
