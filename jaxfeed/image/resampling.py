"""Resizes and mirrors pixels of shape `(height, width, channels)`."""

import numpy as np

from jaxfeed.image.libraries import library
from jaxfeed.rows.spec import Array

FILTERS = ("area", "bilinear", "bicubic", "lanczos")
INTERPOLATIONS = ("nearest", *FILTERS)


def quickly(pixels: Array, rows: int, columns: int, flip: bool) -> Array:
    """Resizes RGB pixels. To limit aliasing, it halves them until under a factor of 2 is left."""
    cv2, given = library("cv2"), pixels
    while len(pixels) >= 2 * rows or pixels.shape[1] >= 2 * columns:
        # Interpolating halfway averages two pixels, far faster than INTER_AREA does.
        sizes = zip(pixels.shape[1::-1], (columns, rows), strict=True)
        pixels = cv2.resize(pixels, [-(-n // 2) if n >= 2 * target else n for n, target in sizes])
    if pixels.shape[:2] != (rows, columns):
        pixels = cv2.resize(pixels, (columns, rows))
    result: Array = cv2.flip(pixels, 1, None if pixels is given else pixels) if flip else pixels
    return result


def as_pillow_does(pixels: Array, rows: int, columns: int, flip: bool, interpolation: str) -> Array:
    """Resizes each channel on its own, and keeps the dtype."""
    if pixels.shape[:2] == (rows, columns):
        return _mirrored(pixels) if flip else pixels
    if interpolation == "nearest":
        across = _nearest(pixels.shape[1], columns)[:: -1 if flip else 1]
        return pixels.take(_nearest(len(pixels), rows), 0).take(across, 1)

    from jaxfeed.image import kernels

    kind, (height, width) = FILTERS.index(interpolation), pixels.shape[:2]
    if width != columns and height - rows > max(2 * (width - columns), 0):
        # Pillow 13 then goes down before across. The order matters, as each pass rounds and clips.
        pixels = as_pillow_does(pixels, rows, width, False, interpolation)
    if pixels.dtype == np.uint8:
        kernels.resize_bytes(
            pixels, out := np.empty((rows, columns, pixels.shape[2]), np.uint8), kind, flip
        )
        return out
    values = rounded(kernels.resize_axis(np.array(pixels, float, order="C"), columns, kind), pixels)
    values = kernels.resize_axis(values.reshape(1, len(pixels), -1), rows, kind)
    out = rounded(values, pixels).reshape(rows, columns, -1).astype(pixels.dtype)
    return _mirrored(out) if flip else out


def with_alpha(pixels: Array, rows: int, columns: int, flip: bool, interpolation: str) -> Array:
    """Resizes uint8 pixels whose last channel is alpha, so that hidden colours do not bleed."""
    pillow = library("PIL.Image")
    resample = pillow.Resampling["BOX" if interpolation == "area" else interpolation.upper()]
    out = np.array(pillow.fromarray(pixels).resize((columns, rows), resample))
    return _mirrored(out) if flip else out


def _mirrored(pixels: Array) -> Array:
    is_rgb = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    return library("cv2").flip(pixels, 1) if is_rgb else pixels[:, ::-1].copy()


def _nearest(before: int, after: int) -> Array:
    """Adds up the steps, as Pillow does, so that a tie falls on the same side."""
    steps = np.full(after, before / after)
    steps[0] /= 2
    return np.minimum(steps.cumsum().astype(np.intp), before - 1)


def rounded(values: Array, like: Array) -> Array:
    if like.dtype.kind not in "iu":
        return values
    bounds = np.iinfo(like.dtype)
    highest = bounds.max if bounds.bits < 64 else np.nextafter(float(bounds.max), 0)
    return np.clip(np.floor(values + 0.5), bounds.min, highest)
