"""Changes the colours of uint8 pixels that have one channel or three, as Pillow's namesakes do."""

import numpy as np

from jaxfeed.image.libraries import library
from jaxfeed.rows.spec import Array

_LEVELS = np.arange(256)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def brightness(pixels: Array, factor: float) -> Array:
    return _looked_up(pixels, _LEVELS * factor)


def contrast(pixels: Array, factor: float) -> Array:
    mean = int(library("cv2").mean(_grey(pixels))[0] + 0.5)
    return _looked_up(pixels, mean + (_LEVELS - mean) * factor)


def saturation(pixels: Array, factor: float) -> Array:
    if pixels.shape[2] == 1:
        return pixels
    cv2 = library("cv2")
    return _blended(pixels, cv2.cvtColor(_grey(pixels), cv2.COLOR_GRAY2RGB), factor)


def hue(pixels: Array, turns: float) -> Array:
    if pixels.shape[2] == 1:
        return pixels
    cv2 = library("cv2")
    hsv = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV)  # 8 bits would lose colours
    hsv[..., 0] += 360 * (turns % 1)  # OpenCV wraps it
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))  # type: ignore[no-any-return]


def sharpness(pixels: Array, factor: float) -> Array:
    smooth = pixels.copy()  # the border stays as it is
    smooth[1:-1, 1:-1] = np.atleast_3d(library("cv2").filter2D(pixels, -1, _SMOOTH))[1:-1, 1:-1]
    return _blended(pixels, smooth, factor)


def posterize(pixels: Array, bits: int) -> Array:
    return pixels & np.uint8(256 - (1 << 8 - bits))


def solarize(pixels: Array, threshold: float) -> Array:
    return _looked_up(pixels, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS))


def autocontrast(pixels: Array) -> Array:
    tables = []
    for counts in _histograms(pixels):
        low, high = np.flatnonzero(counts)[[0, -1]]
        tables.append((_LEVELS - low) * 255 // (high - low) if high > low else _LEVELS)
    return _looked_up(pixels, np.stack(tables, 1))


def equalize(pixels: Array) -> Array:
    tables = []
    for counts in _histograms(pixels):
        step = counts[counts > 0][:-1].sum() // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else _LEVELS)
    return _looked_up(pixels, np.stack(tables, 1))


def _histograms(pixels: Array) -> list[Array]:
    count = library("cv2").calcHist
    found = (count([pixels], [n], None, [256], [0, 256]) for n in range(pixels.shape[2]))
    return [counts.ravel().astype(np.int64) for counts in found]


def _grey(pixels: Array) -> Array:
    cv2 = library("cv2")
    return pixels if pixels.shape[2] == 1 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def _looked_up(pixels: Array, table: Array) -> Array:
    """Maps each level through a table of 256 entries, or of 256 for each channel."""
    table = table.clip(0, 255).astype(np.uint8).reshape(256, 1, -1)
    return np.atleast_3d(library("cv2").LUT(pixels, table))


def _blended(pixels: Array, plain: Array, factor: float) -> Array:
    return np.atleast_3d(library("cv2").addWeighted(pixels, factor, plain, 1 - factor, 0))
