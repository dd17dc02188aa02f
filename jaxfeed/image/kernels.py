"""Numba kernels that resize by Pillow's arithmetic. Import this lazily: Numba is slow to load.

A filter is a number: its place in `resampling.FILTERS`.
"""

import math
from typing import Any

import numpy as np

from jaxfeed.image.vectors import LANES, PRECISION, TILE, transpose_tile, weigh
from jaxfeed.rows.intrinsics import memcpy
from jaxfeed.rows.kernels import compiled
from jaxfeed.rows.spec import Array

_AREA, _BILINEAR, _BICUBIC, _LANCZOS = range(4)


@compiled
def _filter_at(kind: int, x: float) -> float:
    if kind == _AREA:
        return 1.0 if -0.5 < x <= 0.5 else 0.0
    x = abs(x)
    if x >= kind:
        return 0.0
    if kind == _BILINEAR:
        return 1 - x
    if kind == _BICUBIC:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5
    x *= math.pi
    return math.sin(x) / x * (math.sin(x / 3) / (x / 3)) if x else 1.0


@compiled
def taps(kind: int, before: int, after: int) -> tuple[Array, Array, Array]:
    """Returns, for each output pixel: its first input pixel, their count, and their weights."""
    scale = before / after
    stretch = max(scale, 1.0)  # widening the filter as the image shrinks is what antialiases
    support, inverse = max(kind, 0.5) * stretch, 1 / stretch
    starts, counts = np.empty(after, np.int64), np.empty(after, np.int64)
    weights = np.zeros((after, 2 * math.ceil(support) + 1))
    for n in range(after):
        centre, total = (n + 0.5) * scale, 0.0
        starts[n] = max(int(centre - support + 0.5), 0)
        counts[n] = min(int(centre + support + 0.5), before) - starts[n]
        for k in range(counts[n]):
            weights[n, k] = _filter_at(kind, (starts[n] + k - centre + 0.5) * inverse)
            total += weights[n, k]
        for k in range(counts[n] if total else 0):
            weights[n, k] /= total
    return starts, counts, weights


@compiled
def _fixed_point(weights: Array) -> Array:
    fixed = np.empty(weights.shape, np.int32)
    for n in range(len(weights)):
        for k in range(weights.shape[1]):
            fixed[n, k] = int(weights[n, k] * (1 << PRECISION) + math.copysign(0.5, weights[n, k]))
    return fixed


@compiled
def _transpose(target: int, target_step: int, source: int, step: int, rows: int, size: int) -> None:
    for column in range(0, size, TILE):
        for row in range(0, rows, TILE):
            at = target + column * target_step + row
            transpose_tile(at, target_step, source + row * step + column, step)


@compiled
def _resize_bytes(
    source: int, step: int, height: int, width: int, out: Array, kind: int, flip: bool, work: Array
) -> None:
    rows, columns, channels = out.shape
    size, out_size = width * channels, columns * channels
    wide, narrow = -(-size // LANES) * LANES, -(-out_size // LANES) * LANES
    strip: Any = (np.int64(work.ctypes.data) + 63) // 64 * 64
    turned = strip + LANES * wide
    weighed = turned + LANES * wide
    middle = weighed + LANES * narrow

    # Across. A strip of rows is transposed, so that one weight serves a whole vector.
    starts, counts, exact = taps(kind, width, columns)
    weights, pixel = _fixed_point(exact), channels * LANES
    for top in range(0, height, LANES):
        if width == columns and not flip:
            for row in range(top, min(top + LANES, height)):
                memcpy(middle + row * narrow, source + row * step, size)
            continue
        for row in range(min(LANES, height - top)):
            memcpy(strip + row * wide, source + (top + row) * step, size)
        _transpose(turned, LANES, strip, wide, LANES, size)
        for n in range(columns):
            to, first = weighed + (columns - 1 - n if flip else n) * pixel, starts[n] * pixel
            own = np.int64(weights.ctypes.data) + n * weights.strides[0]
            for at in range(0, pixel, LANES):
                weigh(to + at, turned + first + at, pixel, own, counts[n])
        _transpose(middle + top * narrow, narrow, weighed, LANES, narrow, LANES)

    # Down.
    starts, counts, exact = taps(kind, height, rows)
    weights = _fixed_point(exact)
    for n in range(rows):
        if height == rows:
            memcpy(np.int64(out.ctypes.data) + n * out_size, middle + n * narrow, out_size)
            continue
        own, first = np.int64(weights.ctypes.data) + n * weights.strides[0], starts[n] * narrow
        for at in range(0, narrow, LANES):
            weigh(weighed + at, middle + first + at, narrow, own, counts[n])
        memcpy(np.int64(out.ctypes.data) + n * out_size, weighed, out_size)


def resize_bytes(pixels: Array, out: Array, kind: int, flip: bool) -> None:
    """Resizes uint8 pixels of shape `(height, width, channels)` into the contiguous `out`."""
    height, width, channels = pixels.shape
    if pixels.strides[1:] != (channels, 1):
        pixels = pixels.copy()
    wide, narrow = width * channels + LANES, out.shape[1] * channels + LANES
    work = np.empty(64 + 2 * LANES * wide + (2 * LANES + height) * narrow, np.uint8)
    _resize_bytes(pixels.ctypes.data, pixels.strides[0], height, width, out, kind, flip, work)


@compiled
def resize_axis(values: Array, size: int, kind: int) -> Array:
    """Resizes the middle axis of three, in float64."""
    starts, counts, weights = taps(kind, values.shape[1], size)
    out = np.zeros((len(values), size, values.shape[2]))
    for outer in range(len(values)):
        for n in range(size):
            for k in range(counts[n]):
                weight, at = weights[n, k], starts[n] + k
                for inner in range(values.shape[2] if weight else 0):
                    out[outer, n, inner] += weight * values[outer, at, inner]
    return out
